"""Divides a route's jobs among its models, and judges whether a canary is clearly worse.

The guard looks again every few seconds, so a test at the usual 95% would soon raise a false alarm.
It therefore demands both a wide confidence interval and a difference large enough to matter.
"""

import math
import random
from collections.abc import Container, Mapping

from pydantic import BaseModel

from jobs.model.latencies import Latencies

STANDARD_ERRORS = 3.5
MIN_JOBS = 20
TOLERATED_SLOWDOWN = 1.25
# A canary's shares of failed and of cut-off jobs may exceed the baseline's by this much.
TOLERATED_FAILURES, TOLERATED_CUT_OFFS = 0.01, 0.05


class Sample(BaseModel):
    """Some ended jobs of one model. A latency is a job's running time, without its wait."""

    completed: int = 0
    failed: int = 0
    cut_off: int = 0
    latencies: Latencies = Latencies()
    seconds: float = 0  # This is the sum of the latencies, in which `output_tokens` were written.
    output_tokens: int = 0


class VersionStats(BaseModel):
    """The jobs that a route has sent to one of its models."""

    all_jobs: Sample = Sample()
    # Only these are a fair sample of the traffic, because a batch's lines all go to one model.
    single_jobs: Sample = Sample()


def draw(shares: Mapping[str, float], available: Container[str]) -> str | None:
    """Choose one of the available models at random, in proportion to its share."""
    models = [model for model in shares if model in available]
    return random.choices(models, [shares[model] for model in models])[0] if models else None


def why_worse(canary: Sample, baseline: Sample, *, has_more_load: bool) -> str | None:
    """Say how the canary is clearly worse than the baseline, or return None if it is not.

    A batching engine takes longer over each job when it has more of them. So with `has_more_load`,
    the canary's latency proves nothing.
    """
    failures = [(each.failed, each.completed + each.failed) for each in (canary, baseline)]
    if rates := _clearly_higher(failures[0], failures[1], TOLERATED_FAILURES):
        own, other = rates
        return f"{own:.1%} of its jobs failed, against {other:.1%} of the baseline's."
    cut_offs = [(each.cut_off, each.completed) for each in (canary, baseline)]
    if rates := _clearly_higher(cut_offs[0], cut_offs[1], TOLERATED_CUT_OFFS):
        own, other = rates
        return f"{own:.1%} of its answers were cut off, against {other:.1%} of the baseline's."
    if not has_more_load and (ratio := _clear_slowdown(canary.latencies, baseline.latencies)):
        return f"Its jobs ran {ratio:.1f} times as long as the baseline's."
    return None


def _clearly_higher(
    canary: tuple[int, int], baseline: tuple[int, int], tolerance: float
) -> tuple[float, float] | None:
    """Compare two counts of (bad jobs, all jobs). Return their rates if the canary's is worse."""
    if min(canary[1], baseline[1]) < MIN_JOBS:
        return None
    (lowest, _), (_, highest) = _wilson_interval(*canary), _wilson_interval(*baseline)
    if lowest <= highest + tolerance:
        return None
    return canary[0] / canary[1], baseline[0] / baseline[1]


def _wilson_interval(bad: int, total: int) -> tuple[float, float]:
    z = STANDARD_ERRORS
    centre, spread = bad + z**2 / 2, z * math.sqrt(bad * (total - bad) / total + z**2 / 4)
    return (centre - spread) / (total + z**2), (centre + spread) / (total + z**2)


def _clear_slowdown(canary: Latencies, baseline: Latencies) -> float | None:
    """Compare geometric means, which a few very long jobs hardly move."""
    if min(canary.total, baseline.total) < MIN_JOBS:
        return None
    (own, own_variance), (other, other_variance) = canary.log_mean(), baseline.log_mean()
    at_least = own - other - STANDARD_ERRORS * math.sqrt(own_variance + other_variance)
    return math.exp(own - other) if at_least > math.log(TOLERATED_SLOWDOWN) else None
