"""Ends jobs, committing each result together with its batch's counters and its webhook events."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from jobs.batches import lifecycle
from jobs.batches.counts import EndedLine, LineCounts
from jobs.batches.output import CANCELLED, render
from jobs.db.bulk import BulkUpdate, in_list
from jobs.db.database import Database, now
from jobs.db.groups import GroupQuery
from jobs.db.records import Condition
from jobs.db.tables.jobs import BODY, BODY_BYTES, has_status, jobs, transition_update
from jobs.messaging.signals import Ended, SignalBus, TasksDue
from jobs.metrics.journal import EndedJob, append_ended, append_totals
from jobs.metrics.series import ENDED, Totals
from jobs.model import responses_api
from jobs.model.attempt import TokenTimes
from jobs.model.cut_off import COMPLETIONS, only_scores, reached_limit
from jobs.model.job import Json, Priority, Status, Transition
from jobs.model.strict_json import to_json
from jobs.model.usage import Usage
from jobs.webhooks.outbox import WebhookEvent, enqueue

log = logging.getLogger(__name__)

STORED_COLUMNS = ("end_number", "result", "error", "line_bytes", "is_cut_off")
STORE = {t: BulkUpdate(transition_update(t), *STORED_COLUMNS) for t in Transition}
_BODIES = sa.select(jobs.c.id, BODY).where(in_list(jobs.c.id, "ids"))
READ_BODIES = GroupQuery(_BODIES, BODY_BYTES, max_rows=1000)


class Ending:
    """The transition that ends a job, and what is stored with it."""

    def __init__(
        self,
        transition: Transition,
        result: Json | None = None,
        error: Json | None = None,
        token_times: TokenTimes | None = None,
    ) -> None:
        self.transition, self.token_times = transition, token_times
        self.result, self.error = result, error
        self.result_text, self.error_text = _text(result), _text(error)
        self.usage = Usage.of(result)


class LockedJob(NamedTuple):
    """A job whose row the current transaction has locked, with the columns that ending it needs."""

    id: str
    attempts: int
    tenant: str
    batch_id: str | None
    custom_id: str
    webhook_url: str | None
    tokens: int
    endpoint: str
    model: str
    priority: int | None  # A line has the priority of its batch.
    weights: str | None
    route: str | None
    seconds_queued: float | None
    seconds: float


def lock_jobs(which: Condition) -> sa.Executable:
    """Return a query that locks the matching jobs, and selects the fields of `LockedJob`."""
    times = jobs.c.started_at - jobs.c.created_at, now() - jobs.c.created_at
    columns = *jobs.c[LockedJob._fields[:-2]], *times
    return sa.select(*columns).where(which).order_by(jobs.c.id).with_for_update(of=jobs)


class FinishTransaction:
    """Ends jobs and batches within one database transaction.

    Jobs are locked before batches, and both in id order, so that two such transactions cannot
    deadlock each other.
    """

    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection
        self.ended_jobs: list[tuple[LockedJob, Ending]] = []
        self.ended_batch_ids: list[str] = []
        self.has_deliveries = False
        self._batch_priorities: dict[str | None, int] = {}
        self._cut_off_ids: set[str] = set()

    def end_matching(self, which: Condition, ending: Ending) -> int:
        """End the matching jobs whose status allows the transition, and return their number."""
        query = lock_jobs(which & has_status(*ending.transition.sources))
        locked = self.connection.execute(query).all()
        self.end([(LockedJob(*row), ending) for row in locked])
        return len(locked)

    def end(self, endings: Sequence[tuple[LockedJob, Ending]]) -> None:
        """End jobs that this transaction has locked, and any batch that they complete."""
        counts: dict[str, LineCounts] = defaultdict(LineCounts)
        values, events = dict[str, tuple[object, ...]](), list[WebhookEvent]()
        self._cut_off_ids |= self._find_cut_off(endings)
        for job, ending in endings:
            status, is_cut_off = ending.transition.target, job.id in self._cut_off_ids
            result, error = ending.result_text, ending.error_text
            if job.batch_id:
                size = len(render(job.id, job.custom_id, status, result, error))
                counts[job.batch_id].add(_ended_line(job, ending, size, is_cut_off=is_cut_off))
                values[job.id] = result, error, size, is_cut_off
            else:
                values[job.id] = result, error, None, is_cut_off
                events += self._events_of(job, ending)
        end_numbers: dict[str, int] = {}
        for batch_id in sorted(counts):
            end_numbers |= counts[batch_id].apply(self.connection, batch_id)
            self._batch_priorities[batch_id] = counts[batch_id].priority
        rows = defaultdict(list)
        for job, ending in endings:
            rows[ending.transition].append((job.id, end_numbers.get(job.id), *values[job.id]))
        for transition in rows:
            STORE[transition].run(self.connection, rows[transition])
        # Lines refused as invalid are left out of the metrics, signals and log here, because they
        # are erased if their whole file proves invalid. `start_batch` counts them later.
        self.ended_jobs += (pair for pair in endings if pair[1].transition != Transition.REFUSE)
        self.enqueue_webhooks(events)
        for batch_id in counts:
            if counts[batch_id].includes_last_line:
                self._finish_batch_if_done(batch_id)

    def start_batch(self, batch: lifecycle.BatchRow) -> None:
        """Start a batch whose file is valid. It ends at once if every line was refused."""
        lifecycle.start(self.connection, batch)
        if batch.failed:
            refused = Totals()
            refused.count(ENDED, "", Priority(batch.priority).label, Status.FAILED, by=batch.failed)
            append_totals(self.connection, refused)
        self._finish_batch_if_done(batch.id)

    def fail_batch(self, batch: lifecycle.BatchRow, errors: list[Json]) -> None:
        self._report_batch(lifecycle.fail(self.connection, batch, errors))

    def enqueue_webhooks(self, events: Sequence[WebhookEvent]) -> None:
        self.has_deliveries |= enqueue(self.connection, events)

    def journal_entries(self) -> Iterator[EndedJob]:
        for job, ending in self.ended_jobs:
            yield EndedJob(
                job.model,
                self._batch_priorities[job.batch_id] if job.priority is None else job.priority,
                ending.transition.target,
                is_single=job.batch_id is None,
                estimated_tokens=job.tokens,
                seconds_queued=job.seconds_queued,
                seconds=job.seconds,
                usage=ending.usage,
                token_times=ending.token_times,
                tenant=job.tenant,
                route=job.route,
                is_cut_off=job.id in self._cut_off_ids,
            )

    def _find_cut_off(self, endings: Sequence[tuple[LockedJob, Ending]]) -> set[str]:
        at_limit = [job for job, ending in endings if reached_limit(ending.result)]
        ids = {job.id for job in at_limit}
        # A completion that only scores is not cut off. Only its request shows that reliably.
        unread = {job.id for job in at_limit if job.endpoint == COMPLETIONS}
        while unread:
            rows, _ = READ_BODIES.read(self.connection, {"ids": list(unread)})
            ids -= {row.id for row in rows if only_scores(COMPLETIONS, row.body)}
            unread -= {row.id for row in rows}
        return ids

    def _finish_batch_if_done(self, batch_id: str) -> None:
        if event := lifecycle.finish_if_done(self.connection, batch_id):
            self._report_batch(event)

    def _report_batch(self, event: WebhookEvent) -> None:
        self.ended_batch_ids.append(event.subject_id)
        self.enqueue_webhooks([event])

    def _events_of(self, job: LockedJob, ending: Ending) -> Iterator[WebhookEvent]:
        status = ending.transition.target
        yield WebhookEvent(job.tenant, f"job.{status}", job.id, job.webhook_url)
        if job.endpoint == responses_api.ENDPOINT:
            query = sa.select(BODY).where(jobs.c.id == job.id)
            if self.connection.execute(query).scalar_one().get("background"):
                kind = f"response.{responses_api.status_of(status, ending.result)}"
                yield WebhookEvent(job.tenant, kind, responses_api.response_id(job.id), None)


@contextlib.contextmanager
def finish_transaction(database: Database, signals: SignalBus) -> Iterator[FinishTransaction]:
    """Open a transaction for ending jobs. Their metrics commit with it; signals and logs follow."""
    with database.write() as connection:
        yield (transaction := FinishTransaction(connection))
        append_ended(connection, list(transaction.journal_entries()))
    if transaction.has_deliveries:
        signals.send(TasksDue())
    if ids := (*(job.id for job, _ in transaction.ended_jobs), *transaction.ended_batch_ids):
        signals.send(Ended(ids))
    for job, ending in transaction.ended_jobs:
        _log(job, ending)


def _ended_line(job: LockedJob, ending: Ending, size: int, *, is_cut_off: bool) -> EndedLine:
    error = None if ending.transition.target == Status.COMPLETED else ending.error or CANCELLED
    return EndedLine(
        job.id,
        job.custom_id,
        job.model,
        job.weights,
        job.tokens,
        size,
        ending.usage,
        error,
        is_cut_off,
    )


def _log(job: LockedJob, ending: Ending) -> None:
    if log.isEnabledFor(level := logging.DEBUG if job.batch_id else logging.INFO):
        # An error's message may quote the user's request, so only its code is logged.
        cause = f" ({ending.error['code']})" if ending.error else ""
        ids, status = {"job_id": job.id, "batch_id": job.batch_id}, ending.transition.target
        log.log(level, "%s %s after %.2f s%s", job.id, status, job.seconds, cause, extra=ids)


def _text(value: Json | None) -> str | None:
    return None if value is None else to_json(value)
