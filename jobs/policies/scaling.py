"""How many workers a model needs: the fewest that get all its work done in time.

Work that can wait is left to wait, so workers are seldom idle. But a new one is of no use until it
has started, so what will arrive until then counts too.
"""

import math
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from jobs.model.job import Priority

MARGIN = 0.9  # work is planned to take this share of the time that it has
CATCH_UP_SECONDS = 60  # for work that is due before a new worker could start
BUSIEST = 0.8  # workers are kept so busy by work that cannot wait for a new one
LEVEL_SECONDS, TREND_SECONDS = 60, 900  # over which arrivals, and their change, are averaged
RATE_SECONDS = 60
NEGLIGIBLE = 0.1  # of a worker

TARGETS = {Priority.HIGH: 30.0, Priority.NORMAL: 300.0, Priority.LOW: 3600.0}


@dataclass(frozen=True, kw_only=True)
class ScalingConfig:
    min_workers: int = 0
    max_workers: int = 8
    cold_start_seconds: float = 120
    scale_down_seconds: float = 300
    targets: Mapping[Priority, float] = field(default_factory=TARGETS.copy)


class Demand(NamedTuple):
    """Tokens that fall due evenly from `first` to `last`, in seconds from now."""

    tokens: float
    first: float
    last: float


def tokens_due(demands: Sequence[Demand], soonest: float) -> dict[float, float]:
    """By each time at which a demand begins or ends, from `soonest` on."""
    times = sorted({max(seconds, soonest) for d in demands for seconds in (d.first, d.last)})
    whole, partly = [0.0] * len(times), [0.0] * len(times)
    for tokens, first, last in demands:
        whole[end := bisect_left(times, last)] += tokens
        for index in range(bisect_left(times, first), end):
            partly[index] += tokens * (times[index] - first) / (last - first)
    return {at: a + b for at, a, b in zip(times, accumulate(whole), partly, strict=True)}


@dataclass(frozen=True, kw_only=True)
class ScalingInput:
    """Tokens are as estimated, in the rate too."""

    now: float
    workers: int
    rate: float  # of one of them while it is busy; 0 if none has measured it
    jobs: float  # that wait or run
    demands: Sequence[Demand]
    unfinished: Mapping[Priority, float]  # the tokens of single jobs: a batch makes no trend
    finished: Mapping[Priority, float]  # likewise, since the last decision; not the cancelled
    paused: Collection[Priority] = ()


def _by_priority() -> list[float]:
    return [0.0] * len(Priority)


@dataclass
class Autoscaler:
    """What is remembered of one model. It is stored as JSON."""

    at: float | None = None
    desired: int = 0
    rate: float = 0
    unfinished: list[float] = field(default_factory=_by_priority)
    arrivals: list[float] = field(default_factory=_by_priority)  # tokens a second
    earlier_arrivals: list[float] = field(default_factory=_by_priority)
    wishes: list[tuple[float, int]] = field(default_factory=list)  # ever later, and ever fewer

    def decide(self, state: ScalingInput, config: ScalingConfig) -> int:
        self._learn(state)
        since = state.now - config.scale_down_seconds
        self.wishes = [(at, count) for at, count in self.wishes if at > since]
        if self.rate:
            needed = min(self._for_deadlines(state, config), state.jobs)
            needed = max(needed, self._for_the_impatient(state, config))
        else:
            needed = min(state.workers, state.jobs)
        wish = min(max(math.ceil(needed - 1e-6), state.jobs > 0), config.max_workers)
        self.wishes = [(at, count) for at, count in self.wishes if count > wish]
        self.wishes.append((state.now, int(wish)))
        # One that the arrivals would keep busy stays, or its cold start would soon be paid again.
        arriving = sum(self.arrivals[p] for p in Priority if p not in state.paused)
        busy = min(self.desired, math.ceil(arriving / self.rate - NEGLIGIBLE)) if self.rate else 0
        self.desired = max(
            config.min_workers, min(max(self.wishes[0][1], busy), config.max_workers)
        )
        return self.desired

    def _learn(self, state: ScalingInput) -> None:
        seconds = 0 if self.at is None else state.now - self.at
        for priority in Priority:
            unfinished = state.unfinished.get(priority, 0)
            if seconds > 0:
                new = unfinished - self.unfinished[priority] + state.finished.get(priority, 0)
                level = _towards(self.arrivals[priority], new / seconds, seconds / LEVEL_SECONDS)
                level = max(0, level)  # a cancel takes back an arrival, which may have faded
                earlier = _towards(self.earlier_arrivals[priority], level, seconds / TREND_SECONDS)
                self.arrivals[priority], self.earlier_arrivals[priority] = level, earlier
            self.unfinished[priority] = unfinished
        # A worker with little to do measures less than it could. One that is behind does not.
        if state.rate > self.rate:
            self.rate = state.rate
        elif state.rate and _is_behind(state):
            self.rate = _towards(self.rate, state.rate, seconds / RATE_SECONDS)
        self.at = state.now

    def _expected(self, priority: Priority, cold_start: float) -> float:
        """Tokens a second, one cold start from now. The average itself lags by LEVEL_SECONDS."""
        level = self.arrivals[priority]
        trend = max(0, level - self.earlier_arrivals[priority]) / TREND_SECONDS
        return max(0, level + trend * (cold_start + LEVEL_SECONDS))

    def _for_deadlines(self, state: ScalingInput, config: ScalingConfig) -> int:
        cold, demands = config.cold_start_seconds, list(state.demands)
        for priority, target in config.targets.items():
            if priority not in state.paused:
                demands.append(Demand(self._expected(priority, cold) * cold, target, target + cold))
        due = tokens_due(demands, soonest=(cold + CATCH_UP_SECONDS) / MARGIN)
        work = {at * MARGIN: tokens / self.rate for at, tokens in due.items()}

        def is_enough(workers: int) -> bool:
            return all(
                self._worker_seconds(workers, within, state, config) >= needed
                for within, needed in work.items()
            )

        return bisect_left(range(config.max_workers), True, key=is_enough)

    def _worker_seconds(
        self, workers: int, within: float, state: ScalingInput, config: ScalingConfig
    ) -> float:
        """Those who are held for earlier wishes count too, so the work they do keeps nobody on."""
        held = [(at + config.scale_down_seconds - state.now, count) for at, count in self.wishes]
        total = start = 0.0
        for until, count in [*held, (within, 0)]:
            end, count = min(until, within), max(count, workers)
            starting = max(0, min(end, config.cold_start_seconds) - start)
            total += count * (end - start) - max(0, count - state.workers) * starting
            start = end
        return total

    def _for_the_impatient(self, state: ScalingInput, config: ScalingConfig) -> float:
        """Work whose target is too short to wait for a worker must find one ready."""
        cold = config.cold_start_seconds
        impatient = (p for p, target in config.targets.items() if target * MARGIN <= cold)
        tokens = sum(self._expected(p, cold) for p in impatient if p not in state.paused)
        needed = tokens / self.rate / BUSIEST
        return needed if needed > 1 else 0  # the first worker is kept by the jobs themselves


def _is_behind(state: ScalingInput) -> bool:
    backlog = sum(demand.tokens for demand in state.demands)
    is_late = any(demand.first < 0 for demand in state.demands)
    return is_late or backlog > RATE_SECONDS * state.rate * state.workers


def _towards(old: float, new: float, steps: float) -> float:
    return new + (old - new) * math.exp(-steps)
