"""Holds each tenant's waiting jobs to a limit, without counting them at every submit."""

import threading
import time
from dataclasses import dataclass

import sqlalchemy as sa

from jobs.database import Database
from jobs.errors import Refusal
from jobs.tables import QUEUED, SINGLE, jobs

RECOUNT_SECONDS = 1.0  # for this long, what other processes accept goes unseen
RETRY_SECONDS = 10

COUNT_WAITING = (
    sa.select(sa.func.count())
    .select_from(jobs)
    .where(jobs.c.tenant == sa.bindparam("tenant"), QUEUED, SINGLE)
)


@dataclass
class Count:
    waiting: int
    stale_at: float
    admitted_since: int = 0


class Admission:
    def __init__(self, database: Database, limit: int) -> None:
        self._database = database
        self._limit = limit
        self._counts: dict[str, Count] = {}
        self._lock = threading.Lock()

    def admit(self, tenant: str) -> None:
        count = self._counts.get(tenant)
        if count is None or self._is_in_doubt(count):
            with self._database.read() as connection:
                waiting = connection.execute(COUNT_WAITING, {"tenant": tenant}).scalar_one()
            count = self._counts[tenant] = Count(waiting, time.monotonic() + RECOUNT_SECONDS)
        with self._lock:
            if count.waiting + count.admitted_since >= self._limit:
                raise Refusal(
                    f"{self._limit:,} of your jobs are waiting (--max-waiting-jobs). "
                    "Try again later, or send a batch, whose lines do not count.",
                    code="too_many_waiting_jobs",
                    status=429,
                    retry_after=RETRY_SECONDS,
                )
            count.admitted_since += 1

    def _is_in_doubt(self, count: Count) -> bool:
        """Jobs that were admitted since may have started, so they alone refuse nobody."""
        has_filled = count.waiting < self._limit <= count.waiting + count.admitted_since
        return has_filled or time.monotonic() >= count.stale_at
