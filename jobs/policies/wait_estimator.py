"""Estimates how long work will wait, from the work ahead of it and the fleet's measured rate."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from jobs.model.job import Lane, Priority, Tier
from jobs.policies.quota import DEFAULT_QUOTA, TenantQuota

# Higher priorities are assumed to leave a job's priority at least this share of the fleet's rate.
MIN_RATE_SHARE = 1 / 16
SAFETY_FACTOR = 1.2
# A deadline is at risk within RISK_FACTOR times the expected wait, plus RISK_SECONDS.
RISK_FACTOR, RISK_SECONDS = 2, 5
UNMEASURED_RISK_SECONDS = 60  # This applies instead while no wait can be estimated.


@dataclass(frozen=True, slots=True)
class Load:
    jobs: float = 0
    tokens: float = 0

    def __add__(self, other: "Load") -> "Load":
        return Load(self.jobs + other.jobs, self.tokens + other.tokens)

    def __mul__(self, factor: float) -> "Load":
        return Load(self.jobs * factor, self.tokens * factor)


NO_LOAD = Load()


class BacklogSpan(NamedTuple):
    """Work that is assumed to be spread evenly over the queue's sort keys from `first` to `last`.

    A span holds either a tenant's waiting non-batch jobs for one model and priority, or one batch's
    unfinished lines for one model.
    """

    load: Load
    first: float
    last: float
    batch_id: str | None = None
    expires_at: float | None = None

    def before(self, place: float) -> Load:
        if place > self.last:
            return self.load
        if place <= self.first:
            return NO_LOAD
        return self.load * ((place - self.first) / (self.last - self.first))


class SoloRun(NamedTuple):
    """When one model could start on some work, and how long it would need for all of that work."""

    starts_in: float
    seconds: float


def seconds_together(runs: Iterable[SoloRun]) -> float:
    """Return the seconds until work ends that each model joins as soon as it can."""
    end, speed, missed = math.inf, 0.0, 0.0
    for starts_in, seconds in sorted(runs):
        if starts_in < end:
            # `speed` is the share of the work that is done per second. `missed` is the share that
            # the models would have done by their starts, had they all started now.
            speed, missed = speed + 1 / seconds, missed + starts_in / seconds
            end = (1 + missed) / speed
    return end


@dataclass
class WaitEstimator:
    """Estimates waits from one model's backlog at one moment. Tokens and rates are estimated."""

    now: float
    slots: int = 0
    # This is the busy fleet's tokens per second, or 0 until that has been measured.
    rate: float = 0
    # These are the tokens per second that each tier (priority level) has recently used.
    recent_rates: dict[Tier, float] = field(default_factory=dict)
    running: Counter[Tier] = field(default_factory=Counter)
    on_broker: dict[Tier, Load] = field(default_factory=dict)
    quotas: dict[str, TenantQuota] = field(default_factory=dict)
    paused: set[Priority] = field(default_factory=set)
    spans: dict[Lane, list[BacklogSpan]] = field(default_factory=dict)
    waiting: dict[Lane, Load] = field(default_factory=lambda: defaultdict(Load))

    def add_span(self, lane: Lane, span: BacklogSpan) -> None:
        self.spans.setdefault(lane, []).append(span)
        self.add_load(lane, span.load)

    def add_load(self, lane: Lane, load: Load) -> None:
        self.waiting[lane] += load

    def waiting_in(self, lane: Lane) -> Load:
        return self.waiting.get(lane, NO_LOAD)

    def is_draining(self, lane: Lane) -> bool:
        """Say whether the fleet's rate is known and the lane's priority is not paused."""
        return bool(self.rate) and lane.priority not in self.paused

    def competing_load(self, lane: Lane, own: Load) -> Load:
        """Return the other work that is dispatched while `lane` gets through its work `own`.

        That is all unpaused work of a higher priority, and other tenants' fair share at the same
        priority.
        """
        jobs = tokens = 0.0
        per_weight = own.tokens / self._quota(lane).weight
        for other, load in list(self.waiting.items()):
            if other.priority < lane.priority and other.priority in self.paused:
                continue
            if other.priority <= lane.priority and other != lane and load.tokens:
                share = 1.0
                if other.priority == lane.priority:
                    share = min(1, per_weight * self._quota(other).weight / load.tokens)
                jobs, tokens = jobs + load.jobs * share, tokens + load.tokens * share
        return Load(jobs, tokens)

    def wait(self, lane: Lane, own: Load) -> float | None:
        """Return the seconds until a job starts, if `own` is the work before it in its lane.

        A lane is one tenant's jobs for one model at one priority. Return None if that priority is
        paused or the fleet's rate is unknown.
        """
        if not self.is_draining(lane):
            return None
        tiers = [tier for tier in Tier if tier <= lane.priority.tier]
        ahead, quota = self._ahead(lane, own), self._quota(lane)
        # Free slots alone do not prove that a job starts at once: jobs also wait for KV cache pages
        # and for prefill. So a wait of 0 also needs the broker to hold no job at least as urgent.
        free = min(
            self.slots - sum(self.running[tier] for tier in tiers), math.ceil(self.slots / 4)
        )
        if not self._on_broker(lane).jobs and ahead.jobs < free:
            return 0
        taken_above = sum(self.recent_rates.get(tier, 0) for tier in tiers[:-1])
        left_over = max(self.rate - taken_above, self.rate * MIN_RATE_SHARE)
        seconds = max(ahead.tokens / self.rate, own.tokens / left_over)
        if own.tokens and quota.max_running:
            seconds = max(seconds, own.tokens / self._rate_of(quota.max_running))
        if quota.reserved_slots:
            seconds = min(seconds, own.tokens / self._rate_of(quota.reserved_slots))
        return seconds

    def conservative_wait(self, lane: Lane, own: Load) -> float | None:
        """Return the wait with a safety margin, because slots do not come free at an even pace."""
        if not (seconds := self.wait(lane, own)):
            return seconds
        return seconds * (SAFETY_FACTOR + 2 / math.sqrt(max(1, self._ahead(lane, own).jobs)))

    def duration(self, tokens: int) -> float | None:
        """Estimate a job's running time in seconds, or return None if no rate has been measured."""
        return tokens / self._rate_of(1) if self.rate else None

    def risk_horizon(self, lane: Lane, own: Load | None = None) -> float:
        """Return a time such that the lane's jobs with an earlier deadline risk missing it.

        `own` is the work that the lane must get through. By default that is its whole backlog.
        """
        seconds = self.wait(lane, self.waiting_in(lane) if own is None else own)
        if seconds is None:
            return self.now + UNMEASURED_RISK_SECONDS
        return self.now + RISK_FACTOR * seconds + RISK_SECONDS

    def _ahead(self, lane: Lane, own: Load) -> Load:
        return self._on_broker(lane) + self.competing_load(lane, own) + own

    def _on_broker(self, lane: Lane) -> Load:
        return sum((n for tier, n in self.on_broker.items() if tier <= lane.priority.tier), NO_LOAD)

    def _rate_of(self, slots: int) -> float:
        return self.rate * slots / max(self.running.total(), slots)

    def _quota(self, lane: Lane) -> TenantQuota:
        return self.quotas.get(lane.tenant, DEFAULT_QUOTA)
