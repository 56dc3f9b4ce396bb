"""Cached statistics of the backlog, from which waiting times are estimated.

Counting reads every waiting job that is not in a batch, so each process reuses its last count.
"""

import contextlib
import math
import threading
import time
from collections import defaultdict

import sqlalchemy as sa

from jobs.batches.sub_batches import runnable_sub_batches
from jobs.db.database import Database, read_clock
from jobs.db.tables.fleet import ALIVE, workers
from jobs.db.tables.jobs import ALL_DISPATCHED, ALL_RUNNING, LANE, LOAD, WAITING_SINGLE, jobs
from jobs.model.clock import Clock
from jobs.model.errors import Unavailable
from jobs.model.job import Lane, Priority, Tier
from jobs.policies.wait_estimator import BacklogSpan, Load, WaitEstimator
from jobs.policies.wait_reasons import WaitReasons
from jobs.queue.waits import read_wait_reasons
from jobs.tenants.store import Tenants

# A count of the backlog is reused for at least this long.
FRESH_SECONDS = 0.25
# A slow count is reused for longer, so that counting takes about this share of the time.
MAX_DUTY_CYCLE = 1 / 20

SINGLES = (
    sa.select(*LANE, *LOAD, sa.func.min(jobs.c.place), sa.func.max(jobs.c.place))
    .where(WAITING_SINGLE)
    .group_by(*LANE)
)
ON_BROKER, IN_WORKERS = (
    sa.select(jobs.c.model, jobs.c.tier, *LOAD).where(state).group_by(jobs.c.tier, jobs.c.model)
    for state in (ALL_DISPATCHED, ALL_RUNNING)
)
WORKERS = sa.select(*workers.c["model", "slots", "rate", "recent_rates"]).where(
    ALIVE, workers.c.slots > 0
)


class BacklogStats:
    def __init__(self, database: Database, clock: Clock = time.monotonic) -> None:
        """`clock` is only used to decide when the cached statistics are stale."""
        self._database = database
        self._clock = clock
        self._estimators: dict[str, WaitEstimator] = {}
        self.wait_reasons = WaitReasons()  # These are as old as the latest count.
        self._counted_at, self._count_seconds = -math.inf, 0.0
        self._database_clock_offset = 0.0
        self._counting = threading.Lock()

    def estimator(self, model: str, *, may_be_old: bool = False) -> WaitEstimator:
        """Return the model's wait estimator, and count the backlog again if the count is stale.

        If counting is slow, it runs in the background and the caller gets the previous count. But
        once that count reaches twice its normal lifetime, the caller waits unless `may_be_old`.
        """
        age = self._clock() - self._counted_at
        period = max(FRESH_SECONDS, self._count_seconds / MAX_DUTY_CYCLE)
        if age >= period:
            is_quick, is_too_old = period == FRESH_SECONDS, age > 2 * period and not may_be_old
            if is_quick or is_too_old:
                self._recount()
            elif not self._counting.locked():
                threading.Thread(target=self._try_recount, daemon=True).start()
        estimator = self._estimators.setdefault(model, WaitEstimator(now=0))
        estimator.now = time.monotonic() + self._database_clock_offset
        return estimator

    def add(self, lane: Lane, load: Load) -> None:
        """Add newly accepted work to the cached backlog, so that it counts before a recount."""
        if estimator := self._estimators.get(lane.model):
            estimator.add_load(lane, load)

    def _try_recount(self) -> None:
        with contextlib.suppress(Unavailable):
            self._recount()

    def _recount(self) -> None:
        asked_at = self._clock()
        with self._counting:
            # Another thread may have finished a count while this one waited for the lock.
            if self._counted_at < asked_at:
                start, self._estimators = time.monotonic(), self._count()
                self._counted_at, self._count_seconds = self._clock(), time.monotonic() - start

    def _count(self) -> dict[str, WaitEstimator]:
        quotas = Tenants(self._database).custom_quotas()
        found: dict[str, WaitEstimator] = defaultdict(lambda: WaitEstimator(now=0, quotas=quotas))
        with self._database.read() as connection:
            self._database_clock_offset = read_clock(connection) - time.monotonic()
            for model, priority, tenant, count, tokens, *places in connection.execute(SINGLES):
                lane = Lane(model, Priority(priority), tenant)
                found[model].add_span(lane, BacklogSpan(Load(count, tokens), *places))
            for sub_batch in runnable_sub_batches(connection):
                found[sub_batch.lane.model].add_span(sub_batch.lane, sub_batch.span)
            for model, tier, count, tokens in connection.execute(ON_BROKER):
                found[model].on_broker[Tier(tier)] = Load(count, tokens)
            for model, tier, count, _ in connection.execute(IN_WORKERS):
                found[model].running[Tier(tier)] = count
            self.wait_reasons = read_wait_reasons(connection)
            for model, priority in self.wait_reasons.paused:
                found[model].paused.add(priority)
            fleet = connection.execute(WORKERS).all()
        for model in {worker.model for worker in fleet}:
            estimator, own = found[model], [worker for worker in fleet if worker.model == model]
            estimator.slots = sum(worker.slots for worker in own)
            # A worker with no measured rate yet is assumed to be as fast per slot as the others.
            if measured := [worker for worker in own if worker.rate]:
                per_slot = sum(w.rate for w in measured) / sum(w.slots for w in measured)
                estimator.rate = per_slot * estimator.slots
                estimator.recent_rates = {t: sum(w.recent_rates[t] for w in measured) for t in Tier}
        return dict(found)
