"""Admission control handles overload by refusing new jobs, never by dropping accepted jobs."""

import math
import threading
import time
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from jobs.db.database import Database, now
from jobs.db.tables.jobs import IN_LANE, LOAD, QUEUED, SINGLE, WAITING_SINGLE, jobs
from jobs.metrics.journal import MetricsBuffer
from jobs.metrics.series import SHED
from jobs.model.clock import Clock
from jobs.model.errors import Refusal
from jobs.model.estimate import Estimate
from jobs.model.job import Lane, Priority
from jobs.model.limits import Limits
from jobs.policies.fallback import Fallback
from jobs.policies.quota import TenantQuota
from jobs.policies.wait_estimator import Load
from jobs.queue.backlog_stats import BacklogStats
from jobs.tenants.store import Tenants

# A count of a tenant's waiting jobs is reused for this long, unless this process admits enough jobs
# to reach the limit. Jobs that other API processes accept in the meantime are not seen.
RECOUNT_SECONDS = 1.0
# Far below a tenant's limit, its count is reused for longer: for as long as the tenant would need
# to get near the limit if it submitted at this rate.
MAX_SUBMITS_PER_SECOND = 5000
# A refusal for too many waiting jobs suggests this delay if no wait can be estimated: the workers'
# throughput is unknown, or the queue is paused.
DEFAULT_RETRY_SECONDS = 10
# Low-priority jobs are refused first, once a tenant has used this share of `--max-waiting-jobs`.
LOW_SHARE = 0.9

COUNT_WAITING = (
    sa.select(sa.func.count())
    .select_from(jobs)
    .where(jobs.c.tenant == sa.bindparam("tenant"), QUEUED, SINGLE)
)
DUE_SOONER = sa.select(*LOAD).where(
    WAITING_SINGLE, IN_LANE, jobs.c.expires_at <= now() + sa.bindparam("seconds")
)


class NewJob(NamedTuple):
    """A job that has not been stored yet, with its model and priority resolved."""

    lane: Lane
    quota: TenantQuota
    estimate: Estimate
    expires_in: float | None
    fallback: Fallback | None
    route: str | None = None


@dataclass
class WaitingCount:
    """A cached count of one tenant's waiting jobs."""

    waiting: int
    stale_at: float
    admitted_since: int = 0

    def needs_recount(self, limit: int, now: float) -> bool:
        # If the jobs admitted since the last count reach the limit, count again before refusing a
        # job, because some of them may have started already.
        has_filled = self.waiting < limit <= self.waiting + self.admitted_since
        return has_filled or now >= self.stale_at


class Admission:
    def __init__(
        self,
        database: Database,
        stats: BacklogStats,
        limits: Limits,
        metrics: MetricsBuffer,
        clock: Clock = time.monotonic,
    ) -> None:
        self._database = database
        self._stats = stats
        self._limits = limits
        self._metrics = metrics
        self._clock = clock
        self._counts: dict[str, WaitingCount] = {}
        self._lock = threading.Lock()

    def admit(self, job: NewJob) -> None:
        """Count the job towards the backlog, or raise a Refusal with status 429, or DiskFull."""
        self._database.space.require_room()
        try:
            self._check(job)
        except Refusal as refusal:
            with self._metrics.writing() as totals:
                totals.count(SHED, job.lane.model, job.lane.priority.label, refusal.code)
            raise
        self._stats.add(job.lane, Load(1, job.estimate.tokens))

    def _check(self, job: NewJob) -> None:
        if (limit := self._limits.max_queue_seconds) is not None:
            reason = f"and this service takes none that would wait over {limit:g} s"
            self._check_wait(job, limit, "overloaded", f"{reason} (--max-queue-seconds)")
        if seconds := job.expires_in:
            reason = "which is past its expires_in"
            self._check_wait(job, seconds, "deadline_unreachable", reason, is_deadline=True)
        self._check_waiting_count(job)
        Tenants(self._database).charge_request(job.lane.tenant, job.quota)

    def _check_wait(
        self, job: NewJob, allowed: float, code: str, reason: str, *, is_deadline: bool = False
    ) -> None:
        """Refuse the job if it is expected to wait over `allowed` seconds, even with fallback.

        A wait that cannot be estimated counts as 0. With `is_deadline`, the job is assumed to
        overtake the jobs of its own tenant, model and priority that have no earlier deadline.
        """
        models, seconds_each = job.fallback or ([job.lane.model], 0)
        waits = []
        for number, model in enumerate(models):
            estimator, lane = self._stats.estimator(model), job.lane._replace(model=model)
            if number and not estimator.slots:
                continue
            wait = estimator.conservative_wait(lane, estimator.waiting_in(lane))
            if wait and wait > allowed and is_deadline:
                wait = estimator.conservative_wait(lane, self._due_sooner(lane, allowed))
            waits.append(number * seconds_each + (wait or 0))
            if waits[-1] <= allowed:
                return
        message = f"The job would wait about {min(waits):.3g} s to start, {reason}."
        raise Refusal(message, code=code, status=429, retry_after=math.ceil(min(waits) - allowed))

    def _due_sooner(self, lane: Lane, seconds: float) -> Load:
        """Return the waiting jobs and batch lines in `lane` that expire within `seconds`."""
        estimator = self._stats.estimator(lane.model)
        with self._database.read() as connection:
            singles = connection.execute(DUE_SOONER, lane.as_parameters() | {"seconds": seconds})
            load = Load(*singles.one())
        spans, limit = estimator.spans.get(lane, []), estimator.now + seconds
        return sum((s.load for s in spans if s.expires_at and s.expires_at <= limit), load)

    def _check_waiting_count(self, job: NewJob) -> None:
        """Enforce `--max-waiting-jobs` without counting the tenant's jobs at every submit."""
        lane, limit = job.lane, self._limits.max_waiting_jobs
        if lane.priority == Priority.LOW:
            limit = max(1, int(limit * LOW_SHARE))
        count = self._counts.get(lane.tenant)
        if count is None or count.needs_recount(limit, self._clock()):
            with self._database.read() as connection:
                waiting = connection.execute(COUNT_WAITING, {"tenant": lane.tenant}).scalar_one()
            period = RECOUNT_SECONDS * max(
                1, (limit * LOW_SHARE - waiting) / MAX_SUBMITS_PER_SECOND
            )
            count = self._counts[lane.tenant] = WaitingCount(waiting, self._clock() + period)
        with self._lock:
            if (excess := count.waiting + count.admitted_since + 1 - limit) <= 0:
                count.admitted_since += 1
                return
        estimator = self._stats.estimator(lane.model)
        seconds = estimator.wait(lane, Load(excess, excess * job.estimate.tokens))
        raise Refusal(
            f"{limit:,} of your jobs are waiting, the most at which a {lane.priority.label} one is "
            "taken (--max-waiting-jobs). Try later, or send a batch, whose lines do not count.",
            code="too_many_waiting_jobs",
            status=429,
            retry_after=DEFAULT_RETRY_SECONDS if seconds is None else math.ceil(seconds) or 1,
        )
