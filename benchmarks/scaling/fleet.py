"""A fleet that follows a scaler. It works in order of arrival, and is paid for while it starts."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.scaling.traffic import HOUR, TICK_SECONDS, WORKER_RATE, Arrivals
from jobs.model.job import Priority
from jobs.policies.scaling import Autoscaler, Demand, ScalingConfig, ScalingInput

TERMS = ScalingConfig(max_workers=32, cold_start_seconds=120)
TARGET = TERMS.targets[Priority.NORMAL]

Rule = Callable[[ScalingInput], int]


class Result(NamedTuple):
    in_time: float  # jobs
    worker_hours: float


@dataclass(slots=True)
class Cohort:
    arrived_at: float
    tokens: float
    jobs_per_token: float


def replay(arrivals: Arrivals, rule: Rule) -> Result:
    """It goes on until the last worker has left, or for an hour after the last arrival."""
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
            in_time += done * cohort.jobs_per_token * (now - cohort.arrived_at <= TARGET)
            if cohort.tokens == 0:
                queue.popleft()
        if tick < len(arrivals.jobs) and (count := arrivals.jobs[tick]):
            queue.append(Cohort(now, arrivals.tokens[tick], count / arrivals.tokens[tick]))
            jobs, tokens = jobs + count, tokens + arrivals.tokens[tick]
        jobs, tokens = (jobs, tokens - finished) if queue else (0, 0)
        # As the observer sees it: a sum, and the ages of the oldest and the newest.
        due = [queue[end].arrived_at + TARGET - now for end in (0, -1) if queue]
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
        ready_at = (ready_at + [now + TERMS.cold_start_seconds] * desired)[:desired]
        paid += desired * TICK_SECONDS
    return Result(in_time, paid / HOUR)


def our_rule() -> Rule:
    scaler = Autoscaler()
    return lambda situation: scaler.decide(situation, TERMS)


def threshold_rule(jobs_per_worker: float) -> Rule:
    """As an autoscaler does on a queue's length, and as slow to scale down as ours."""
    wishes = deque[int](maxlen=int(TERMS.scale_down_seconds / TICK_SECONDS))

    def rule(situation: ScalingInput) -> int:
        wishes.append(min(math.ceil(situation.jobs / jobs_per_worker), TERMS.max_workers))
        return max(wishes)

    return rule


def everything_always(_: ScalingInput) -> int:
    return TERMS.max_workers
