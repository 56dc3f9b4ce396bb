"""Synthetic traffic for the autoscaling simulation: Poisson arrivals with log-normal job sizes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

TICK_SECONDS = 5
HOUR = 3600
MEAN_TOKENS, SPREAD = 600, 0.8
WORKER_RATE = 1200  # A worker computes this many tokens, or two average jobs, per second.


class Arrivals(NamedTuple):
    jobs: list[int]
    tokens: list[float]


class Traffic(NamedTuple):
    seconds: int
    rate: Callable[[float], float]  # This function maps a time to the jobs arriving per second.

    def draw(self, seed: int) -> Arrivals:
        generator = np.random.default_rng(seed)
        times = range(0, self.seconds, TICK_SECONDS)
        jobs = generator.poisson([self.rate(at) * TICK_SECONDS for at in times]).tolist()
        shares = (float(generator.lognormal(-(SPREAD**2) / 2, SPREAD, n).sum()) for n in jobs)
        return Arrivals(jobs, [MEAN_TOKENS * share for share in shares])


TRAFFIC = {
    # One job arrives per second, except for five minutes at twenty times that rate.
    "burst": Traffic(2 * HOUR, lambda at: 20 if 1800 <= at < 2100 else 1),
    "ramp": Traffic(2 * HOUR, lambda at: 30 * at / (2 * HOUR)),
    # The rate follows a daily cycle, with no jobs for about six hours around midnight.
    "day": Traffic(
        24 * HOUR, lambda at: max(0, 10 - 14 * float(np.cos(at / (24 * HOUR) * 2 * np.pi)))
    ),
}
