"""The dispatcher's queries. Each reads a bounded number of rows, however long the backlog."""

from collections import Counter, defaultdict
from collections.abc import Collection

import sqlalchemy as sa

from jobs.batches.tables import feeds
from jobs.broker import Message, Queue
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

# Built once, since building a query takes longer than running it.
COUNT_DISPATCHED = (
    sa.select(jobs.c.model, jobs.c.priority, sa.func.count())
    .where(DISPATCHED)
    .group_by(jobs.c.priority, jobs.c.model)
)
NEXT_IN_QUEUE = (
    sa.select(jobs.c.id)
    .where(IN_QUEUE, jobs.c.dispatched_at.is_(None))
    .filter_by(model=sa.bindparam("model"), priority=sa.bindparam("priority"))
    .order_by(jobs.c.id)
    .limit(sa.bindparam("limit"))
)
ON_THE_BROKER = (
    sa.select(*jobs.c["model", "priority", "message_id", "id"])
    .where(DISPATCHED)
    .order_by(jobs.c.dispatched_at, jobs.c.id)
)
ORPHANED = RUNNING & jobs.c.worker_id.not_in(sa.select(workers.c.id))
OVERDUE = EXPIRING & (jobs.c.expires_at <= now())
ANY_STRANDED = sa.select(sa.or_(*(sa.exists().where(w) for w in (~ALIVE, ORPHANED, OVERDUE))))


class Backlog:
    def __init__(self, database: Database) -> None:
        self._database = database

    def count_dispatched(self) -> Counter[Queue]:
        with self._database.read() as connection:
            rows = connection.execute(COUNT_DISPATCHED)
            return Counter({Queue(model, Priority(priority)): n for model, priority, n in rows})

    def dispatched(self) -> dict[Queue, list[Message]]:
        """What should be on the broker, in the order in which it went there."""
        found: dict[Queue, dict[str, Message]] = defaultdict(lambda: defaultdict(list))
        with self._database.read() as connection:
            for model, priority, message_id, job_id in connection.execute(ON_THE_BROKER):
                found[Queue(model, Priority(priority))][message_id].append(job_id)
        return {queue: list(messages.values()) for queue, messages in found.items()}

    def dispatch(self, queue: Queue, limit: int) -> list[Message]:
        """Marks the next jobs as being on the broker, each in a message of its own."""
        wanted = {"model": queue.model, "priority": queue.priority.value, "limit": limit}
        with self._database.read() as connection:
            job_ids = connection.scalars(NEXT_IN_QUEUE, wanted).all()
        if job_ids:
            self._change(job_ids, dispatched_at=now(), message_id=jobs.c.id)
        return [[job_id] for job_id in job_ids]

    def models_awaited(self) -> set[str]:
        """Reads an index of the whole backlog, so it is for start-up alone."""
        of_jobs = (sa.select(jobs.c.model).where(state) for state in (IN_QUEUE, RUNNING))
        with self._database.read() as connection:
            return set(connection.scalars(sa.union(*of_jobs, sa.select(feeds.c.model))))

    def forget_dispatch(self, job_ids: Collection[str]) -> None:
        self._change(job_ids, dispatched_at=None)

    def has_stranded(self) -> bool:
        """Whether `requeue_orphans` or `expire` has work. It costs far less than they do."""
        with self._database.read() as connection:
            return bool(connection.scalar(ANY_STRANDED))

    def requeue_orphans(self, *, spare_silent: bool) -> int:
        """Lets the jobs of workers that have left or fallen silent run again."""
        with self._database.write() as connection:
            if not spare_silent:
                connection.execute(workers.delete().where(~ALIVE))
            requeue = requeueing(has_crashed=True).where(_unlocked(ORPHANED))
            return connection.execute(requeue).rowcount

    def expire(self, signals: Signals) -> int:
        with ending_jobs(self._database, signals) as transaction:
            return transaction.end_all(_unlocked(OVERDUE, limit=EXPIRY_GROUP), EXPIRED)

    def _change(self, job_ids: Collection[str], **values: object) -> None:
        update = jobs.update().where(_unlocked(QUEUED & jobs.c.id.in_(job_ids)))
        with self._database.write() as connection:
            connection.execute(update.values(values))


def _unlocked(where: sa.ColumnElement[bool], limit: int | None = None) -> sa.ColumnElement[bool]:
    """Skips rows that others are changing, so the dispatcher can never be part of a deadlock."""
    rows = sa.select(jobs.c.id).where(where).limit(limit).with_for_update(skip_locked=True)
    return jobs.c.id.in_(rows.correlate(None))
