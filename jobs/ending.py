"""The one way in which jobs end. A result, its batch's counts and its webhook commit together."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from jobs import responses
from jobs.batches.feeds import deduct
from jobs.batches.tables import PRIORITY
from jobs.batches.tally import Tally, finish_if_done
from jobs.bulk import BulkUpdate
from jobs.database import Database, now
from jobs.job import Json
from jobs.monitoring.journal import Ended, TokenTimes, note_ended
from jobs.records import Condition
from jobs.signals import Signals, Topic
from jobs.states import Move
from jobs.tables import has_status, jobs, moving, to_json
from jobs.usage import Usage
from jobs.webhooks.outbox import Event, enqueue

log = logging.getLogger(__name__)

STORE = {move: BulkUpdate(moving(move), "end_number", "result", "error") for move in Move}


@dataclass(frozen=True, slots=True)
class Ending:
    move: Move
    result: Json | None = None
    error: Json | None = None
    pace: TokenTimes | None = None


class LockedJob(NamedTuple):
    id: str
    attempts: int
    tenant: str
    batch_id: str | None
    custom_id: str
    webhook_url: str | None
    tokens: int
    endpoint: str
    model: str
    priority: int
    seconds_queued: float | None
    seconds: float


def locking(which: Condition) -> sa.Executable:
    times = jobs.c.started_at - jobs.c.created_at, now() - jobs.c.created_at
    columns = *jobs.c[LockedJob._fields[:-3]], PRIORITY, *times
    return sa.select(*columns).where(which).order_by(jobs.c.id).with_for_update(of=jobs)


class Transaction:
    """Locks jobs before batches, and each in the order of their ids, so two never deadlock."""

    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection
        self.ended_ids: list[str] = []  # of batches too
        self.endings: list[tuple[LockedJob, Ending]] = []
        self.has_events = False

    def end_all(self, which: Condition, ending: Ending) -> int:
        """Ends those that the move applies to, and returns their number."""
        locked = self.connection.execute(locking(which & has_status(*ending.move.sources))).all()
        self.end([(LockedJob(*row), ending) for row in locked])
        return len(locked)

    def end(self, endings: Sequence[tuple[LockedJob, Ending]]) -> None:
        tallies: dict[str, Tally] = defaultdict(Tally)
        sizes: dict[tuple[str, str], list[int]] = defaultdict(list)  # by feed
        texts, events = {}, []
        for job, ending in endings:
            status = ending.move.target
            texts[job.id] = result, error = _text(ending.result), _text(ending.error)
            if job.batch_id:
                usage = Usage.of(ending.result)
                tallies[job.batch_id].add(job.id, job.custom_id, status, result, error, usage)
                sizes[job.batch_id, job.model].append(job.tokens)
            else:
                events.append(Event(job.tenant, f"job.{status}", job.id, job.webhook_url))
                if self._is_background_response(job):
                    kind = f"response.{responses.status_of(status, ending.result)}"
                    events.append(Event(job.tenant, kind, responses.response_id(job.id), None))
        end_numbers: dict[str, int] = {}
        for batch_id in sorted(tallies):
            end_numbers |= tallies[batch_id].commit_to(self.connection, batch_id)
        for feed, ended in sizes.items():
            deduct(self.connection, *feed, ended)
        for move in {ending.move for _, ending in endings}:
            rows = [
                (j.id, end_numbers.get(j.id), *texts[j.id]) for j, e in endings if e.move is move
            ]
            STORE[move].run(self.connection, rows)
        self.ended_ids += texts
        self.endings += endings
        self.announce(events)
        for batch_id, tally in tallies.items():
            if tally.was_last:
                self.finish_batch(batch_id)

    def finish_batch(self, batch_id: str) -> None:
        if event := finish_if_done(self.connection, batch_id):
            self.ended_ids.append(batch_id)
            self.announce([event])

    def announce(self, events: Sequence[Event]) -> None:
        self.has_events |= enqueue(self.connection, events)

    def _is_background_response(self, job: LockedJob) -> bool:
        if job.endpoint != responses.ENDPOINT:
            return False
        body = self.connection.execute(sa.select(jobs.c.body).filter_by(id=job.id)).scalar_one()
        return bool(body.get("background"))


@contextlib.contextmanager
def ending_jobs(database: Database, signals: Signals) -> Iterator[Transaction]:
    with database.write() as connection:
        yield (transaction := Transaction(connection))
        note_ended(connection, [_for_the_journal(*each) for each in transaction.endings])
    if transaction.has_events:
        signals.send(Topic.DUE)
    if transaction.ended_ids:
        signals.send(Topic.ENDED, transaction.ended_ids)
    for job, ending in transaction.endings:
        _log(job, ending)


def _for_the_journal(job: LockedJob, ending: Ending) -> Ended:
    return Ended(
        *(job.model, job.priority, ending.move.target, job.batch_id is None, job.tokens),
        *(job.seconds_queued, job.seconds, Usage.of(ending.result), ending.pace),
    )


def _log(job: LockedJob, ending: Ending) -> None:
    """An error's message may quote the request, so only its code is logged."""
    if log.isEnabledFor(level := logging.DEBUG if job.batch_id else logging.INFO):
        cause = f" ({ending.error['code']})" if ending.error else ""
        ids = {"job_id": job.id, "batch_id": job.batch_id}
        log.log(
            level, "%s %s after %.2f s%s", job.id, ending.move.target, job.seconds, cause, extra=ids
        )


def _text(value: Json | None) -> str | None:
    return None if value is None else to_json(value)
