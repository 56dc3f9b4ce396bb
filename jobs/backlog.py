"""The dispatcher's queries. Each reads a bounded number of rows, however long the backlog."""

from collections import defaultdict

import sqlalchemy as sa

from jobs.broker import Queue
from jobs.claims import requeueing
from jobs.database import Database, now
from jobs.fleet import ALIVE
from jobs.job import Priority
from jobs.states import Move
from jobs.tables import DISPATCHED, EXPIRING, QUEUED, RUNNING, jobs, moving, workers

EXPIRY_GROUP = 1000
EXPIRED = {"code": "expired", "message": "The job did not start within its expires_in."}


class Backlog:
    def __init__(self, database: Database) -> None:
        self._database = database

    def dispatched(self) -> defaultdict[Queue, list[str]]:
        """The ids that should be on the broker, in the order in which they went there."""
        query = sa.select(jobs.c.model, jobs.c.priority, jobs.c.id).where(DISPATCHED)
        found = defaultdict(list)
        with self._database.read() as connection:
            for model, priority, job_id in connection.execute(
                query.order_by(jobs.c.dispatched_at, jobs.c.id)
            ):
                found[Queue(model, Priority(priority))].append(job_id)
        return found

    def next_in(self, queue: Queue, limit: int) -> list[str]:
        query = sa.select(jobs.c.id).where(
            QUEUED,
            jobs.c.model == queue.model,
            jobs.c.priority == queue.priority.value,
            jobs.c.dispatched_at.is_(None),
        )
        with self._database.read() as connection:
            return list(connection.scalars(query.order_by(jobs.c.id).limit(limit)))

    def models_awaited(self) -> set[str]:
        """Reads an index of the whole backlog, so it is for start-up alone."""
        query = sa.union(*(sa.select(jobs.c.model).where(state) for state in (QUEUED, RUNNING)))
        with self._database.read() as connection:
            return set(connection.scalars(query))

    def mark(self, job_ids: list[str], *, dispatched: bool) -> None:
        update = jobs.update().where(_unlocked(QUEUED & jobs.c.id.in_(job_ids)))
        with self._database.write() as connection:
            connection.execute(update.values(dispatched_at=now() if dispatched else None))

    def requeue_orphans(self) -> int:
        """Forget dead workers, and let their jobs run again."""
        orphaned = RUNNING & jobs.c.worker_id.not_in(sa.select(workers.c.id))
        with self._database.write() as connection:
            connection.execute(workers.delete().where(~ALIVE))
            return connection.execute(requeueing().where(_unlocked(orphaned))).rowcount

    def expire(self) -> list[str]:
        overdue = _unlocked(EXPIRING & (jobs.c.expires_at <= now()), limit=EXPIRY_GROUP)
        update = moving(Move.EXPIRE).where(overdue).values(error=EXPIRED)
        with self._database.write() as connection:
            return list(connection.scalars(update.returning(jobs.c.id)))


def _unlocked(where: sa.ColumnElement[bool], limit: int | None = None) -> sa.ColumnElement[bool]:
    """Skips rows that others are changing, so the dispatcher can never be part of a deadlock."""
    rows = sa.select(jobs.c.id).where(where).limit(limit).with_for_update(skip_locked=True)
    return jobs.c.id.in_(rows.correlate(None))
