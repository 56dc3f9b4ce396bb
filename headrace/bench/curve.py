"""What the measurements at each rate come to."""

import math
import statistics
from dataclasses import dataclass
from typing import Self

KEEPS_UP = 0.9  # of the rate that was sent. Below it, the queue would grow for ever


@dataclass(frozen=True, kw_only=True)
class Point:
    """Rates are jobs a second, and latencies seconds. A percentile is None if it never ended."""

    rate: float  # at which jobs were really sent
    throughput: float
    tokens_per_second: float
    mean: float | None
    p50: float | None
    p95: float | None
    p99: float | None
    sent: int
    unanswered: int  # refused, failed, or given up on

    @classmethod
    def of(cls, sent_at: list[float], latencies: list[float], tokens: int, seconds: float) -> Self:
        """The latency of a job that got no answer is infinite."""
        answered = [latency for latency in latencies if latency < math.inf]
        ends = (at + latency for at, latency in zip(sent_at, latencies, strict=True))
        took = seconds + _fell_behind(answered, [end - seconds for end in ends if end < math.inf])

        def percentile(share: float) -> float | None:
            latency = sorted(latencies)[math.ceil(share * len(latencies)) - 1]
            return latency if latency < math.inf else None

        return cls(
            rate=len(sent_at) / seconds,
            throughput=len(answered) / took,
            tokens_per_second=tokens / took,
            mean=statistics.fmean(answered) if answered else None,
            p50=percentile(0.5),
            p95=percentile(0.95),
            p99=percentile(0.99),
            sent=len(sent_at),
            unanswered=len(latencies) - len(answered),
        )

    def meets(self, slo: float) -> bool:
        return self.p95 is not None and self.p95 <= slo and self.throughput >= KEEPS_UP * self.rate


def _fell_behind(latencies: list[float], ends: list[float]) -> float:
    """The seconds of work that queued up during a run. Its `ends` count from when it stopped.

    Even with no queue, the last answer comes a job's time late. That time is taken a quarter of the
    way in, once the engine's batch has filled, so the other three quarters show the growth.
    """
    if not latencies:
        return 0
    usual = statistics.median(latencies[: math.ceil(len(latencies) / 2)])
    return max(0, max(ends) - usual) * 4 / 3


def best_point(points: list[Point], slo: float) -> Point | None:
    return max((p for p in points if p.meets(slo)), key=lambda p: p.rate, default=None)


def workers_for(target_rate: float, best: Point, workers: int) -> tuple[int, float, float]:
    """By Little's law, jobs in flight are the rate times the mean latency.

    Returns the workers, the jobs in flight at the target rate, and those that one worker holds.
    """
    in_flight, each = target_rate * (best.mean or 0), best.rate * (best.mean or 0) / workers
    return math.ceil(in_flight / each - 1e-9), in_flight, each
