"""The dispatcher's queries. Each reads a bounded number of rows, however long the backlog."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sa

from jobs.batches.tables import feeds
from jobs.broker import Message, Queue
from jobs.bulk import BulkUpdate, among
from jobs.claims import requeueing
from jobs.database import Database, now
from jobs.ending import Ending, ending_jobs
from jobs.fleet import ALIVE
from jobs.job import Tier
from jobs.signals import Signals
from jobs.states import Move
from jobs.tables import (
    DISPATCHED,
    EXPIRING,
    QUEUED,
    RUNNING,
    WAITING,
    WAITING_SINGLE,
    jobs,
    workers,
)

EXPIRY_GROUP = 1000
EXPIRED = Ending(
    Move.EXPIRE,
    error={"code": "expired", "message": "The job did not start within its expires_in."},
)

# Built once, since building a query takes longer than running it.
_FLIGHT = jobs.c["tier", "model", "tenant", "batch_id"]
COUNT_DISPATCHED, COUNT_RUNNING = (
    sa.select(*_FLIGHT, sa.literal(state is RUNNING), sa.func.count())
    .where(state)
    .group_by(*_FLIGHT)
    for state in (DISPATCHED, RUNNING)
)
COUNT_BOTH = sa.union_all(COUNT_DISPATCHED, COUNT_RUNNING)  # at one moment, so none slips between
LOCK_WAITING = (
    sa.select(jobs.c.id).where(among(jobs.c.id, "ids"), WAITING).with_for_update(skip_locked=True)
)
DISPATCH = BulkUpdate(jobs.update().values(dispatched_at=now()), "tier", "message_id")
ON_THE_BROKER = (
    sa.select(*jobs.c["model", "tier", "message_id", "id"])
    .where(DISPATCHED)
    .order_by(jobs.c.dispatched_at, jobs.c.id)
)
ORPHANED = RUNNING & jobs.c.worker_id.not_in(sa.select(workers.c.id))
OVERDUE = EXPIRING & (jobs.c.expires_at <= now())
ANY_STRANDED = sa.select(sa.or_(*(sa.exists().where(w) for w in (~ALIVE, ORPHANED, OVERDUE))))


class Flight(NamedTuple):
    """Jobs that are on the broker, or running."""

    tier: Tier
    model: str
    tenant: str
    batch_id: str | None
    is_running: bool
    jobs: int


class Backlog:
    def __init__(self, database: Database) -> None:
        self._database = database

    def in_flight(self, *, with_running: bool) -> list[Flight]:
        with self._database.read() as connection:
            rows = connection.execute(COUNT_BOTH if with_running else COUNT_DISPATCHED)
            return [Flight(Tier(tier), *rest) for tier, *rest in rows]

    def dispatched(self) -> dict[Queue, list[Message]]:
        """What should be on the broker, in the order in which it went there."""
        found: dict[Queue, dict[str, Message]] = defaultdict(lambda: defaultdict(list))
        with self._database.read() as connection:
            for model, tier, message_id, job_id in connection.execute(ON_THE_BROKER):
                found[Queue(model, Tier(tier))][message_id].append(job_id)
        return {queue: list(messages.values()) for queue, messages in found.items()}

    def dispatch(self, tier: Tier, messages: list[Message]) -> list[Message]:
        """Marks the jobs as being on the broker, but for those that have just changed."""
        with self._database.write() as connection:
            job_ids = [job_id for message in messages for job_id in message]
            waiting = set(connection.scalars(LOCK_WAITING, {"ids": job_ids}))
            kept = [ids for message in messages if (ids := [i for i in message if i in waiting])]
            if kept:
                DISPATCH.run(connection, [(i, tier.value, ids[0]) for ids in kept for i in ids])
        return kept

    def recall(self, flight: Flight) -> None:
        """Their messages stay on the broker, but a job with no tier cannot be claimed."""
        which = sa.and_(DISPATCHED, *(column == getattr(flight, column.name) for column in _FLIGHT))
        self._change(which, dispatched_at=None, tier=None)

    def models_awaited(self) -> set[str]:
        """Reads an index of the whole backlog, so it is for start-up alone."""
        states = WAITING_SINGLE, DISPATCHED, RUNNING
        of_jobs = (sa.select(jobs.c.model).where(state) for state in states)
        with self._database.read() as connection:
            return set(connection.scalars(sa.union(*of_jobs, sa.select(feeds.c.model))))

    def forget_dispatch(self, job_ids: Collection[str]) -> None:
        self._change(QUEUED & jobs.c.id.in_(job_ids), dispatched_at=None)

    def has_stranded(self) -> bool:
        """Whether `requeue_orphans` or `expire` has work. It costs far less than they do."""
        with self._database.read() as connection:
            return bool(connection.scalar(ANY_STRANDED))

    def requeue_orphans(self, *, spare_silent: bool) -> int:
        """Lets the jobs of workers that have left or fallen silent run again."""
        with self._database.write() as connection:
            if not spare_silent:
                connection.execute(workers.delete().where(~ALIVE))
            requeue = requeueing(has_crashed=True).where(unlocked(ORPHANED))
            return connection.execute(requeue).rowcount

    def expire(self, signals: Signals) -> int:
        with ending_jobs(self._database, signals) as transaction:
            return transaction.end_all(unlocked(OVERDUE, limit=EXPIRY_GROUP), EXPIRED)

    def _change(self, which: sa.ColumnElement[bool], **values: object) -> None:
        update = jobs.update().where(unlocked(which))
        with self._database.write() as connection:
            connection.execute(update.values(values))


def unlocked(where: sa.ColumnElement[bool], limit: int | None = None) -> sa.ColumnElement[bool]:
    """Skips rows that others are changing, so the dispatcher can never be part of a deadlock."""
    rows = sa.select(jobs.c.id).where(where).limit(limit).with_for_update(skip_locked=True)
    return jobs.c.id.in_(rows.correlate(None))
