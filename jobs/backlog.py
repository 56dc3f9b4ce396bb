"""The dispatcher's queries. Each reads a bounded number of rows, however long the backlog."""

from collections import defaultdict

import sqlalchemy as sa

from jobs.batches.tables import feeds
from jobs.broker import Queue
from jobs.claims import requeueing
from jobs.database import Database, now
from jobs.ending import Ending, ending_jobs
from jobs.fleet import ALIVE
from jobs.job import Priority
from jobs.signals import Signals
from jobs.states import Move
from jobs.tables import DISPATCHED, EXPIRING, IN_QUEUE, QUEUED, RUNNING, jobs, workers

EXPIRY_GROUP = 1000
EXPIRED = Ending(
    Move.EXPIRE,
    error={"code": "expired", "message": "The job did not start within its expires_in."},
)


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

    def dispatch(self, queue: Queue, limit: int) -> list[str]:
        """Marks the next jobs as being on the broker."""
        next_in_queue = sa.select(jobs.c.id).where(
            IN_QUEUE,
            jobs.c.model == queue.model,
            jobs.c.priority == queue.priority.value,
            jobs.c.dispatched_at.is_(None),
        )
        with self._database.read() as connection:
            job_ids = list(connection.scalars(next_in_queue.order_by(jobs.c.id).limit(limit)))
        if job_ids:
            self.mark(job_ids, dispatched=True)
        return job_ids

    def models_awaited(self) -> set[str]:
        """Reads an index of the whole backlog, so it is for start-up alone."""
        of_jobs = (sa.select(jobs.c.model).where(state) for state in (IN_QUEUE, RUNNING))
        with self._database.read() as connection:
            return set(connection.scalars(sa.union(*of_jobs, sa.select(feeds.c.model))))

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

    def expire(self, signals: Signals) -> int:
        overdue = _unlocked(EXPIRING & (jobs.c.expires_at <= now()), limit=EXPIRY_GROUP)
        with ending_jobs(self._database, signals) as transaction:
            return transaction.end_all(overdue, EXPIRED)


def _unlocked(where: sa.ColumnElement[bool], limit: int | None = None) -> sa.ColumnElement[bool]:
    """Skips rows that others are changing, so the dispatcher can never be part of a deadlock."""
    rows = sa.select(jobs.c.id).where(where).limit(limit).with_for_update(skip_locked=True)
    return jobs.c.id.in_(rows.correlate(None))
