"""What a worker does with jobs: claim them, and finish or return them, always in groups."""

from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

import sqlalchemy as sa

from jobs.bulk import among
from jobs.database import Database, now
from jobs.ending import Ending, ending_jobs, locking
from jobs.job import Json, Priority
from jobs.signals import Signals, Topic
from jobs.states import Move
from jobs.tables import RUNNING, jobs, moving

CLAIM = (
    moving(Move.CLAIM)
    .where(among(jobs.c.id, "ids"), jobs.c.expires_at.is_(None) | (jobs.c.expires_at > now()))
    .values(worker_id=sa.bindparam("worker"), attempts=jobs.c.attempts + 1)
    .values(started_at=now(), dispatched_at=None)
    .returning(*jobs.c["id", "attempts", "tenant", "endpoint", "priority", "body"])
)
LOCK_MINE = locking(
    RUNNING & (jobs.c.worker_id == sa.bindparam("worker")) & among(jobs.c.id, "ids")
)


class Attempt(NamedTuple):
    """One run of a job. Only the latest may store a result."""

    job_id: str
    number: int


@dataclass(frozen=True, slots=True)
class Claim:
    attempt: Attempt
    tenant: str
    endpoint: str
    priority: Priority
    body: Json


@dataclass(frozen=True, slots=True)
class Outcome:
    attempt: Attempt
    result: Json | None = None
    error: Json | None = None

    @property
    def ending(self) -> Ending:
        return Ending(Move.FAIL if self.error else Move.COMPLETE, self.result, self.error)


class Claims:
    def __init__(self, database: Database, signals: Signals, worker_id: str) -> None:
        self._database = database
        self._signals = signals
        self._worker_id = worker_id
        self._mine = RUNNING & (jobs.c.worker_id == worker_id)

    def claim(self, job_ids: list[str]) -> list[Claim]:
        """Ids that are repeated, cancelled, expired or already taken drop out here."""
        with self._database.write() as connection:
            rows = connection.execute(CLAIM, {"ids": job_ids, "worker": self._worker_id}).all()
        self._signals.send(Topic.BACKLOG)
        return [
            Claim(Attempt(job_id, number), tenant, endpoint, Priority(priority), body)
            for job_id, number, tenant, endpoint, priority, body in sorted(rows, key=itemgetter(0))
        ]

    def finish(self, outcomes: list[Outcome]) -> None:
        """The outcome of an attempt that is no longer this worker's is dropped."""
        endings = {outcome.attempt: outcome.ending for outcome in outcomes}
        job_ids = [attempt.job_id for attempt in endings]
        with ending_jobs(self._database, self._signals) as transaction:
            mine = transaction.lock(LOCK_MINE, ids=job_ids, worker=self._worker_id)
            latest = ((job, endings.get(Attempt(job.id, job.attempts))) for job in mine)
            transaction.end([(job, ending) for job, ending in latest if ending])

    def held(self) -> set[Attempt]:
        with self._database.read() as connection:
            rows = connection.execute(sa.select(jobs.c.id, jobs.c.attempts).where(self._mine))
            return {Attempt(*row) for row in rows}

    def requeue(self, job_ids: list[str]) -> None:
        with self._database.write() as connection:
            connection.execute(requeueing().where(self._mine, jobs.c.id.in_(job_ids)))
        self._signals.send(Topic.BACKLOG)


def requeueing() -> sa.Update:
    """A job that has started once has met its `expires_in`, so it cannot expire afterwards."""
    return moving(Move.REQUEUE).values(worker_id=None, started_at=None, expires_at=None)
