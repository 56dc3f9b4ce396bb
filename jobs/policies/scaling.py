"""The autoscaler finds the fewest workers that finish all of a model's work in time.

A backlog that is not due soon is spread over the time left, on fewer workers. A new worker is
useless until it has started, so the work that will arrive during its cold start is counted too.
"""

import math
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from jobs.model.job import Priority

DEADLINE_MARGIN = 0.9  # Work is planned to finish within this share of the time until it is due.
# Work that is overdue or due very soon is planned to finish this long after a cold start.
CATCH_UP_SECONDS = 60
# Workers are sized to this utilisation for work that cannot wait for a cold start.
TARGET_UTILISATION = 0.8
# The arrival rate is averaged over LEVEL_SECONDS, and its trend over TREND_SECONDS.
LEVEL_SECONDS, TREND_SECONDS = 60, 900
RATE_SECONDS = 60
# A worker is not kept for arriving work that would use less than this share of it.
NEGLIGIBLE_LOAD = 0.1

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
    """Return the total tokens that are due by each time at which a demand begins or ends.

    Times before `soonest` count as `soonest`.
    """
    times = sorted({max(seconds, soonest) for d in demands for seconds in (d.first, d.last)})
    whole, partly = [0.0] * len(times), [0.0] * len(times)
    for tokens, first, last in demands:
        whole[end := bisect_left(times, last)] += tokens
        for index in range(bisect_left(times, first), end):
            partly[index] += tokens * (times[index] - first) / (last - first)
    return {at: a + b for at, a, b in zip(times, accumulate(whole), partly, strict=True)}


@dataclass(frozen=True, kw_only=True)
class ScalingInput:
    """The state of one model's queues and workers. All token counts and rates are estimated."""

    now: float
    workers: int
    rate: float  # This is one busy worker's tokens per second, or 0 if no worker has measured it.
    jobs: float  # This counts the waiting and running jobs of the queues that are not paused.
    demands: Sequence[Demand]
    # These are the tokens of unfinished non-batch jobs. Batches are left out, because a batch says
    # nothing about the rate of arrivals.
    unfinished: Mapping[Priority, float]
    # These are the tokens of non-batch jobs that ended since the last decision, unless cancelled.
    finished: Mapping[Priority, float]
    paused: Collection[Priority] = ()


def _by_priority() -> list[float]:
    return [0.0] * len(Priority)


@dataclass
class Autoscaler:
    """Decides how many workers one model needs. Its fields are stored as JSON between decisions."""

    at: float | None = None
    desired: int = 0
    rate: float = 0
    unfinished: list[float] = field(default_factory=_by_priority)
    # For each priority, these hold a fast and a slow average of the tokens that arrive per second.
    arrivals: list[float] = field(default_factory=_by_priority)
    earlier_arrivals: list[float] = field(default_factory=_by_priority)
    # These are recent (time, workers needed) pairs, with rising times and falling counts. The first
    # pair is therefore the peak within the scale-down delay.
    wishes: list[tuple[float, int]] = field(default_factory=list)

    def decide(self, state: ScalingInput, config: ScalingConfig) -> int:
        self._update_averages(state)
        since = state.now - config.scale_down_seconds
        self.wishes = [(at, count) for at, count in self.wishes if at > since]
        if self.rate:
            needed = min(self._workers_for_deadlines(state, config), state.jobs)
            needed = max(needed, self._workers_for_short_targets(state, config))
        else:
            needed = min(state.workers, state.jobs)
        recommended = min(max(math.ceil(needed - 1e-6), state.jobs > 0), config.max_workers)
        self.wishes = [(at, count) for at, count in self.wishes if count > recommended]
        self.wishes.append((state.now, int(recommended)))
        # Workers that the current rate of arrivals would keep busy are not removed. Otherwise they
        # would soon have to be started again.
        arriving = sum(self.arrivals[p] for p in Priority if p not in state.paused)
        kept_busy = math.ceil(arriving / self.rate - NEGLIGIBLE_LOAD) if self.rate else 0
        busy = min(self.desired, kept_busy)
        self.desired = max(
            config.min_workers, min(max(self.wishes[0][1], busy), config.max_workers)
        )
        return self.desired

    def _update_averages(self, state: ScalingInput) -> None:
        seconds = 0 if self.at is None else state.now - self.at
        for priority in Priority:
            unfinished = state.unfinished.get(priority, 0)
            if seconds > 0:
                new = unfinished - self.unfinished[priority] + state.finished.get(priority, 0)
                level = _moving_average(
                    self.arrivals[priority], new / seconds, seconds / LEVEL_SECONDS
                )
                # Cancelled jobs count as negative arrivals, and could take the average below zero.
                level = max(0, level)
                earlier = _moving_average(
                    self.earlier_arrivals[priority], level, seconds / TREND_SECONDS
                )
                self.arrivals[priority], self.earlier_arrivals[priority] = level, earlier
            self.unfinished[priority] = unfinished
        # A lightly loaded worker measures fewer tokens per second than it could do. So `self.rate`
        # may rise at any time, but only falls while the workers have overdue work or a big backlog.
        if state.rate > self.rate:
            self.rate = state.rate
        elif state.rate and _is_behind(state):
            self.rate = _moving_average(self.rate, state.rate, seconds / RATE_SECONDS)
        self.at = state.now

    def _predicted_arrivals(self, priority: Priority, cold_start: float) -> float:
        """Predict the tokens that will arrive per second, one cold start from now.

        The trend is extended by another LEVEL_SECONDS, because the average lags by that much.
        """
        level = self.arrivals[priority]
        trend = max(0, level - self.earlier_arrivals[priority]) / TREND_SECONDS
        return max(0, level + trend * (cold_start + LEVEL_SECONDS))

    def _workers_for_deadlines(self, state: ScalingInput, config: ScalingConfig) -> int:
        cold, demands = config.cold_start_seconds, list(state.demands)
        for priority, target in config.targets.items():
            if priority not in state.paused:
                arriving = self._predicted_arrivals(priority, cold) * cold
                demands.append(Demand(arriving, target, target + cold))
        due = tokens_due(demands, soonest=(cold + CATCH_UP_SECONDS) / DEADLINE_MARGIN)
        work = {at * DEADLINE_MARGIN: tokens / self.rate for at, tokens in due.items()}

        def is_enough(workers: int) -> bool:
            return all(
                self._worker_seconds(workers, within, state, config) >= needed
                for within, needed in work.items()
            )

        return bisect_left(range(config.max_workers), True, key=is_enough)

    def _worker_seconds(
        self, workers: int, within: float, state: ScalingInput, config: ScalingConfig
    ) -> float:
        """Return the worker-seconds that this many workers provide in the next `within` seconds.

        The scale-down delay may keep more than `workers` running for a while. Their time is counted
        too, so that no other worker is kept for work that they will do.
        """
        held = [(at + config.scale_down_seconds - state.now, count) for at, count in self.wishes]
        total = start = 0.0
        for until, count in [*held, (within, 0)]:
            end, count = min(until, within), max(count, workers)
            starting = max(0, min(end, config.cold_start_seconds) - start)
            total += count * (end - start) - max(0, count - state.workers) * starting
            start = end
        return total

    def _workers_for_short_targets(self, state: ScalingInput, config: ScalingConfig) -> float:
        """Return the workers to keep ready for priorities that cannot wait for a cold start."""
        cold = config.cold_start_seconds
        urgent = (p for p, target in config.targets.items() if target * DEADLINE_MARGIN <= cold)
        tokens = sum(self._predicted_arrivals(p, cold) for p in urgent if p not in state.paused)
        needed = tokens / self.rate / TARGET_UTILISATION
        # A need for at most one worker counts as none, so that an idle model can scale to zero.
        # `decide` asks for one worker anyway as soon as there is a job.
        return needed if needed > 1 else 0


def _is_behind(state: ScalingInput) -> bool:
    backlog = sum(demand.tokens for demand in state.demands)
    is_late = any(demand.first < 0 for demand in state.demands)
    return is_late or backlog > RATE_SECONDS * state.rate * state.workers


def _moving_average(old: float, new: float, time_constants: float) -> float:
    return new + (old - new) * math.exp(-time_constants)
