"""Decides whether a job is accepted. Once it is, it is never shed."""

import math
import threading
import time
from dataclasses import dataclass

import sqlalchemy as sa

from jobs.census import LOAD, Census
from jobs.database import Database, now
from jobs.errors import Refusal
from jobs.job import Priority
from jobs.limits import Limits
from jobs.monitoring.journal import Notebook
from jobs.monitoring.totals import SHED
from jobs.policies.outlook import Lane, Load
from jobs.policies.terms import Terms
from jobs.submission import NewJob
from jobs.tables import IN_LANE, QUEUED, SINGLE, WAITING_SINGLE, jobs
from jobs.tenants import Tenants

RECOUNT_SECONDS = 1.0  # for this long, what other processes accept goes unseen
FASTEST_SUBMITS = 5000  # a second; far from its limit, a tenant is counted less often
UNMEASURED_RETRY_SECONDS = 10
LOW_SHARE = 0.9  # of a tenant's limit, so that low jobs are the first to be refused

COUNT_WAITING = (
    sa.select(sa.func.count())
    .select_from(jobs)
    .where(jobs.c.tenant == sa.bindparam("tenant"), QUEUED, SINGLE)
)
DUE_SOONER = sa.select(*LOAD).where(
    WAITING_SINGLE, IN_LANE, jobs.c.expires_at <= now() + sa.bindparam("seconds")
)


@dataclass
class Count:
    waiting: int
    stale_at: float
    admitted_since: int = 0

    def is_in_doubt(self, limit: int) -> bool:
        """Jobs that were admitted since may have started, so they alone refuse nobody."""
        has_filled = self.waiting < limit <= self.waiting + self.admitted_since
        return has_filled or time.monotonic() >= self.stale_at


class Admission:
    def __init__(
        self, database: Database, census: Census, limits: Limits, notebook: Notebook
    ) -> None:
        self._notebook = notebook
        self._database = database
        self._census = census
        self._limits = limits
        self._counts: dict[str, Count] = {}
        self._lock = threading.Lock()

    def admit(self, job: NewJob, terms: Terms) -> None:
        try:
            self._check(job, terms)
        except Refusal as refusal:
            with self._notebook.writing() as totals:
                totals.count(SHED, job.lane.model, job.lane.priority.label, refusal.code)
            raise
        self._census.note(job.lane, Load(1, job.estimate.tokens))

    def _check(self, job: NewJob, terms: Terms) -> None:
        if (limit := self._limits.max_queue_seconds) is not None:
            reason = f"and this service takes none that would wait over {limit:g} s"
            self._check_wait(job, limit, "overloaded", f"{reason} (--max-queue-seconds)")
        if seconds := job.submission.expires_in:
            reason = "which is past its expires_in"
            self._check_wait(job, seconds, "deadline_unreachable", reason, jumps=True)
        self._count_in(job)
        Tenants(self._database).charge_request(job.lane.tenant, terms)

    def _check_wait(
        self, job: NewJob, allowed: float, code: str, reason: str, *, jumps: bool = False
    ) -> None:
        """A job that `jumps` goes before those of its lane that have more time."""
        models, seconds_each = job.fallback or ([job.lane.model], 0)
        waits = []
        for number, model in enumerate(models):
            outlook, lane = self._census.outlook(model), job.lane._replace(model=model)
            if number and not outlook.slots:
                continue
            wait = outlook.safe_wait(lane, outlook.all_of(lane))
            if wait and wait > allowed and jumps:
                wait = outlook.safe_wait(lane, self._due_sooner(lane, allowed))
            waits.append(number * seconds_each + (wait or 0))
            if waits[-1] <= allowed:
                return
        message = f"The job would wait about {min(waits):.3g} s to start, {reason}."
        raise Refusal(message, code=code, status=429, retry_after=math.ceil(min(waits) - allowed))

    def _due_sooner(self, lane: Lane, seconds: float) -> Load:
        outlook = self._census.outlook(lane.model)
        with self._database.read() as connection:
            singles = connection.execute(DUE_SOONER, lane.as_parameters() | {"seconds": seconds})
            load = Load(*singles.one())
        batches = (s for s in outlook.stretches.get(lane, []) if s.expires_at)
        return sum((s.load for s in batches if (s.expires_at or 0) <= outlook.now + seconds), load)

    def _count_in(self, job: NewJob) -> None:
        """Holds a tenant's waiting jobs to a limit, without counting them at every submit."""
        tenant, limit = job.lane.tenant, self._limits.max_waiting_jobs
        if job.lane.priority == Priority.LOW:
            limit = max(1, int(limit * LOW_SHARE))
        count = self._counts.get(tenant)
        if count is None or count.is_in_doubt(limit):
            with self._database.read() as connection:
                waiting = connection.execute(COUNT_WAITING, {"tenant": tenant}).scalar_one()
            period = RECOUNT_SECONDS * max(1, (limit * LOW_SHARE - waiting) / FASTEST_SUBMITS)
            count = self._counts[tenant] = Count(waiting, time.monotonic() + period)
        with self._lock:
            if (excess := count.waiting + count.admitted_since + 1 - limit) <= 0:
                count.admitted_since += 1
                return
        outlook, lane = self._census.outlook(job.lane.model), job.lane
        seconds = outlook.wait(lane, Load(excess, excess * job.estimate.tokens))
        raise Refusal(
            f"{limit:,} of your jobs are waiting, the most at which a {lane.priority.label} one is "
            "taken (--max-waiting-jobs). Try later, or send a batch, whose lines do not count.",
            code="too_many_waiting_jobs",
            status=429,
            retry_after=UNMEASURED_RETRY_SECONDS if seconds is None else math.ceil(seconds) or 1,
        )
