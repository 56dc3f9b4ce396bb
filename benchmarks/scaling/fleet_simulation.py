"""Simulates a fleet of workers that is resized by a scaling rule.

Jobs run in order of arrival. A worker is paid for from its launch, including its cold start.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.scaling.traffic import HOUR, TICK_SECONDS, WORKER_RATE, Arrivals
from jobs.model.job import Priority
from jobs.policies.scaling import Autoscaler, Demand, ScalingConfig, ScalingInput

CONFIG = ScalingConfig(max_workers=32, cold_start_seconds=120)
TARGET_SECONDS = CONFIG.targets[Priority.NORMAL]

Rule = Callable[[ScalingInput], int]


class SimulationResult(NamedTuple):
    jobs_in_time: float
    worker_hours: float


@dataclass(slots=True)
class Cohort:
    arrived_at: float
    tokens: float
    jobs_per_token: float


def replay(arrivals: Arrivals, rule: Rule) -> SimulationResult:
    """Simulate the arrivals under `rule`, and one more hour for the fleet to drain and shrink."""
    queue, ready_at = deque[Cohort](), list[float]()
    in_time = paid = jobs = tokens = 0.0
    for tick in range(len(arrivals.jobs) + HOUR // TICK_SECONDS):
        now = tick * TICK_SECONDS
        workers = sum(at <= now for at in ready_at)
        capacity, finished = float(workers * WORKER_RATE * TICK_SECONDS), 0.0
        while queue and finished < capacity:
            cohort = queue[0]
            done = min(cohort.tokens, capacity - finished)
            cohort.tokens, finished = cohort.tokens - done, finished + done
            jobs -= done * cohort.jobs_per_token
            in_time += done * cohort.jobs_per_token * (now - cohort.arrived_at <= TARGET_SECONDS)
            if cohort.tokens == 0:
                queue.popleft()
        if tick < len(arrivals.jobs) and (count := arrivals.jobs[tick]):
            queue.append(Cohort(now, arrivals.tokens[tick], count / arrivals.tokens[tick]))
            jobs, tokens = jobs + count, tokens + arrivals.tokens[tick]
        jobs, tokens = (jobs, tokens - finished) if queue else (0, 0)
        # `due` holds the seconds left until the oldest and the newest queued job miss the latency
        # target. The real service gives its autoscaler the same figures.
        due = [queue[end].arrived_at + TARGET_SECONDS - now for end in (0, -1) if queue]
        desired = rule(
            ScalingInput(
                now=now,
                workers=workers,
                rate=WORKER_RATE if workers else 0,
                jobs=jobs,
                demands=[Demand(tokens, *due)] if due else [],
                unfinished={Priority.NORMAL: tokens},
                finished={Priority.NORMAL: finished},
            )
        )
        ready_at = (ready_at + [now + CONFIG.cold_start_seconds] * desired)[:desired]
        paid += desired * TICK_SECONDS
    return SimulationResult(in_time, paid / HOUR)


def headrace_rule() -> Rule:
    scaler = Autoscaler()
    return lambda state: scaler.decide(state, CONFIG)


def threshold_rule(jobs_per_worker: float) -> Rule:
    """Return a rule that scales on queue length, with the same scale-down delay as Headrace."""
    recommendations = deque[int](maxlen=int(CONFIG.scale_down_seconds / TICK_SECONDS))

    def rule(state: ScalingInput) -> int:
        recommendations.append(min(math.ceil(state.jobs / jobs_per_worker), CONFIG.max_workers))
        return max(recommendations)

    return rule


def full_fleet_rule(_: ScalingInput) -> int:
    return CONFIG.max_workers
