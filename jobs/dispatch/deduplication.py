"""Avoids running identical lines twice, in a batch that uses the response cache.

Duplicates are held back until the first such line ends. If that line succeeds, they are answered
from the cache.
"""

from collections.abc import Collection, Iterable

import sqlalchemy as sa

from jobs.db.bulk import BulkUpdate, distinct_values, in_list
from jobs.db.database import Database
from jobs.db.groups import split_by_bytes
from jobs.db.tables.jobs import (
    BODY_BYTES,
    CACHE_SOURCE,
    DISPATCHED,
    DUPLICATE,
    LOCK_WAITING,
    QUEUED,
    RUNNING,
    jobs,
    skip_locked,
)
from jobs.dispatch.dead_rows import ScanThrottle
from jobs.model.job import Status
from jobs.policies.grouping import Candidate

RELEASED_AT_ONCE = 5000

IN_FLIGHT = sa.select(*jobs.c["id", "batch_id", "model", "fallback", "digest"]).where(
    CACHE_SOURCE, in_list(jobs.c.digest, "digests"), DISPATCHED | RUNNING
)
HOLD_BACK = BulkUpdate(jobs.update(), "twin_id")

_ORIGINAL_IDS = distinct_values(jobs.c.twin_id, DUPLICATE).subquery()
_STATUS = sa.select(jobs.c.status).where(jobs.c.id == _ORIGINAL_IDS.c.value).scalar_subquery()
ORIGINALS = sa.select(_ORIGINAL_IDS.c.value, _STATUS)
DUPLICATES_OF = (
    sa.select(jobs.c.id, BODY_BYTES.label("size"))
    .where(DUPLICATE, in_list(jobs.c.twin_id, "ended"))
    .limit(RELEASED_AT_ONCE)
)
RELEASE = (
    jobs.update()
    .where(skip_locked(in_list(jobs.c.id, "ids") & QUEUED))
    # The duplicates of a failed line lose their cache key (`digest`), so none is held again.
    # Otherwise they would fail one at a time, each holding back the rest.
    .values(digest=sa.case((in_list(jobs.c.twin_id, "failed"), None), else_=jobs.c.digest))
    .values(twin_id=None)
)


class Deduplication:
    def __init__(self, database: Database, throttle: ScanThrottle) -> None:
        self._database = database
        self._throttle = throttle

    def hold_back(self, candidates: Iterable[Candidate]) -> Collection[str]:
        """Make duplicate lines of a batch wait for their original. Return the duplicates' ids."""
        if not (lines := [job for job in candidates if job.digest and job.batch_id]):
            return ()
        with self._database.read() as connection:
            rows = connection.execute(IN_FLIGHT, {"digests": [line.digest for line in lines]})
            # Lines for different models are no duplicates. A spilled line's own is in `fallback`.
            firsts = {
                (r.batch_id, r.fallback or r.model, r.digest): r.id for r in rows if r.batch_id
            }
        pairs = ((n.id, firsts.setdefault((n.batch_id, n.model, n.digest), n.id)) for n in lines)
        if originals := {job_id: first for job_id, first in pairs if job_id != first}:
            with self._database.write() as connection:
                if waiting := connection.scalars(LOCK_WAITING, {"ids": list(originals)}).all():
                    HOLD_BACK.run(connection, [(job_id, originals[job_id]) for job_id in waiting])
        return originals.keys()

    def release(self) -> None:
        """Make held-back duplicate lines dispatchable once their original has ended or is gone."""
        with self._database.read() as connection:
            originals = self._throttle.rows(connection, ORIGINALS)
        failed = [job_id for job_id, status in originals if status == Status.FAILED]
        ended = [job_id for job_id, status in originals if not status or Status(status).has_ended]
        if not ended:
            return
        with self._database.read() as connection:
            duplicates = connection.execute(DUPLICATES_OF, {"ended": ended}).all()
        for group in split_by_bytes(duplicates, lambda line: line.size):
            with self._database.write() as connection:
                connection.execute(RELEASE, {"ids": [line.id for line in group], "failed": failed})
