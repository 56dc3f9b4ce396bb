"""How long work will wait, from what is ahead of it and the measured rate of a model's fleet."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from jobs.model.job import Lane, Priority, Tier
from jobs.policies.quota import DEFAULT_QUOTA, TenantQuota

LEAST_SHARE = 1 / 16  # of the rate, which higher priorities always leave
CAUTION = 1.2
RISK_FACTOR, RISK_SECONDS = 2, 5
UNMEASURED_RISK_SECONDS = 60


@dataclass(frozen=True, slots=True)
class Load:
    jobs: float = 0
    tokens: float = 0

    def __add__(self, other: "Load") -> "Load":
        return Load(self.jobs + other.jobs, self.tokens + other.tokens)

    def __mul__(self, factor: float) -> "Load":
        return Load(self.jobs * factor, self.tokens * factor)


NOTHING = Load()


class BacklogSpan(NamedTuple):
    """Work that is spread evenly over some places: a lane's single jobs, or a batch."""

    load: Load
    first: float
    last: float
    batch_id: str | None = None
    expires_at: float | None = None

    def before(self, place: float) -> Load:
        if place > self.last:
            return self.load
        if place <= self.first:
            return NOTHING
        return self.load * ((place - self.first) / (self.last - self.first))


@dataclass
class WaitEstimator:
    """Of one model at one moment. Tokens are as estimated, in the rates too."""

    now: float
    slots: int = 0
    rate: float = 0  # tokens a second while busy; 0 until that has been measured
    recent_rates: dict[Tier, float] = field(default_factory=dict)  # what each has really taken
    running: Counter[Tier] = field(default_factory=Counter)
    on_broker: dict[Tier, Load] = field(default_factory=dict)
    quotas: dict[str, TenantQuota] = field(default_factory=dict)
    paused: set[Priority] = field(default_factory=set)
    spans: dict[Lane, list[BacklogSpan]] = field(default_factory=dict)
    waiting: dict[Lane, Load] = field(default_factory=lambda: defaultdict(Load))

    def add(self, lane: Lane, span: BacklogSpan) -> None:
        self.spans.setdefault(lane, []).append(span)
        self.note(lane, span.load)

    def note(self, lane: Lane, load: Load) -> None:
        self.waiting[lane] += load

    def all_of(self, lane: Lane) -> Load:
        return self.waiting.get(lane, NOTHING)

    def is_moving(self, lane: Lane) -> bool:
        """At a rate that is known."""
        return bool(self.rate) and lane.priority not in self.paused

    def rivals(self, lane: Lane, own: Load) -> Load:
        """The work of other lanes that is dispatched by the time that `own` is."""
        jobs = tokens = 0.0
        per_weight = own.tokens / self._quota(lane).weight
        for other, load in list(self.waiting.items()):
            if other.priority < lane.priority and other.priority in self.paused:
                continue
            if other.priority <= lane.priority and other != lane and load.tokens:
                part = 1.0
                if other.priority == lane.priority:
                    part = min(1, per_weight * self._quota(other).weight / load.tokens)
                jobs, tokens = jobs + load.jobs * part, tokens + load.tokens * part
        return Load(jobs, tokens)

    def wait(self, lane: Lane, own: Load) -> float | None:
        """Seconds until a job starts that has `own` before it in its lane."""
        if not self.is_moving(lane):
            return None
        tiers = [tier for tier in Tier if tier <= lane.priority.tier]
        ahead, quota = self._ahead(lane, own), self._quota(lane)
        # Free slots are no help if jobs wait all the same, as they do for pages or for prefill.
        free = min(
            self.slots - sum(self.running[tier] for tier in tiers), math.ceil(self.slots / 4)
        )
        if not self._on_broker(lane).jobs and ahead.jobs < free:
            return 0
        taken_above = sum(self.recent_rates.get(tier, 0) for tier in tiers[:-1])
        left_over = max(self.rate - taken_above, self.rate * LEAST_SHARE)
        seconds = max(ahead.tokens / self.rate, own.tokens / left_over)
        if own.tokens and quota.max_running:
            seconds = max(seconds, own.tokens / self._rate_of(quota.max_running))
        if quota.reserved_slots:
            seconds = min(seconds, own.tokens / self._rate_of(quota.reserved_slots))
        return seconds

    def safe_wait(self, lane: Lane, own: Load) -> float | None:
        """A wait that is seldom passed, though slots come free unevenly."""
        if not (seconds := self.wait(lane, own)):
            return seconds
        return seconds * (CAUTION + 2 / math.sqrt(max(1, self._ahead(lane, own).jobs)))

    def duration(self, tokens: int) -> float | None:
        """Of one job among those that run."""
        return tokens / self._rate_of(1) if self.rate else None

    def risk_horizon(self, lane: Lane) -> float:
        """A deadline before this time may be missed unless its work goes first."""
        seconds = self.wait(lane, self.all_of(lane))
        if seconds is None:
            return self.now + UNMEASURED_RISK_SECONDS
        return self.now + RISK_FACTOR * seconds + RISK_SECONDS

    def _ahead(self, lane: Lane, own: Load) -> Load:
        return self._on_broker(lane) + self.rivals(lane, own) + own

    def _on_broker(self, lane: Lane) -> Load:
        return sum((n for tier, n in self.on_broker.items() if tier <= lane.priority.tier), NOTHING)

    def _rate_of(self, slots: int) -> float:
        return self.rate * slots / max(self.running.total(), slots)

    def _quota(self, lane: Lane) -> TenantQuota:
        return self.quotas.get(lane.tenant, DEFAULT_QUOTA)
