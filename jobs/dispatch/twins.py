"""Lets identical lines of a batch run once. The others wait, and are answered from the cache."""

from collections.abc import Collection, Iterable

import sqlalchemy as sa

from jobs.bulk import BulkUpdate, among, distinct_values
from jobs.database import Database
from jobs.dispatch.backlog import LOCK_WAITING, unlocked
from jobs.policies.messages import Candidate
from jobs.states import Status
from jobs.tables import CACHE_SOURCE, DISPATCHED, PARKED, RUNNING, jobs

WAKE_GROUP = 5000

IN_FLIGHT = sa.select(jobs.c.batch_id, jobs.c.digest, jobs.c.id).where(
    CACHE_SOURCE, among(jobs.c.digest, "digests"), DISPATCHED | RUNNING
)
PARK = BulkUpdate(jobs.update(), "twin_id")

_AWAITED = distinct_values(jobs.c.twin_id, PARKED).subquery()
_ITS_STATUS = sa.select(jobs.c.status).where(jobs.c.id == _AWAITED.c.value).scalar_subquery()
AWAITED = sa.select(_AWAITED.c.value, _ITS_STATUS)


class Twins:
    def __init__(self, database: Database) -> None:
        self._database = database

    def park(self, candidates: Iterable[Candidate]) -> Collection[str]:
        """Returns the ids of the lines that now wait for an identical one."""
        if not (lines := [job for job in candidates if job.digest and job.batch_id]):
            return ()
        with self._database.read() as connection:
            rows = connection.execute(IN_FLIGHT, {"digests": [line.digest for line in lines]})
            firsts = {(batch_id, digest): job_id for batch_id, digest, job_id in rows}
        pairs = ((job.id, firsts.setdefault((job.batch_id, job.digest), job.id)) for job in lines)
        if parked := {job_id: twin_id for job_id, twin_id in pairs if job_id != twin_id}:
            with self._database.write() as connection:
                waiting = connection.scalars(LOCK_WAITING, {"ids": list(parked)}).all()
                if waiting:
                    PARK.run(connection, [(job_id, parked[job_id]) for job_id in waiting])
        return parked.keys()

    def wake(self) -> None:
        with self._database.read() as connection:
            twins = connection.execute(AWAITED).all()
        failed = [twin_id for twin_id, status in twins if status == Status.FAILED]
        if over := [twin_id for twin_id, status in twins if not status or Status(status).has_ended]:
            wake = jobs.update().where(unlocked(PARKED & among(jobs.c.twin_id, "over"), WAKE_GROUP))
            # A request that has failed once would fail for each in turn, so all go their own way.
            digest = sa.case((among(jobs.c.twin_id, "failed"), None), else_=jobs.c.digest)
            with self._database.write() as connection:
                update = wake.values(twin_id=None, digest=digest)
                connection.execute(update, {"over": over, "failed": failed})
