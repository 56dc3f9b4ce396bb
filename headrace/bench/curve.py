"""The latency and throughput at each arrival rate, and the number of workers that they imply."""

import math
import statistics
from dataclasses import dataclass
from typing import Self

# An arrival rate counts as sustained if the throughput is at least this fraction of that rate.
SUSTAINED_FRACTION = 0.9


@dataclass(frozen=True, kw_only=True)
class Point:
    """The measurements at one arrival rate. Rates are in jobs a second, and latencies in seconds.

    A percentile is None if the job at that percentile got no answer.
    """

    # This is the rate at which jobs were really sent, which may differ from the rate asked for.
    rate: float
    throughput: float
    tokens_per_second: float
    mean: float | None
    p50: float | None
    p95: float | None
    p99: float | None
    sent: int
    # A job is unanswered if it was refused, failed or timed out.
    unanswered: int

    @classmethod
    def of(cls, sent_at: list[float], latencies: list[float], tokens: int, seconds: float) -> Self:
        """Summarise the jobs sent over `seconds`. An unanswered job has an infinite latency."""
        answered = [latency for latency in latencies if latency < math.inf]
        ends = (at + latency for at, latency in zip(sent_at, latencies, strict=True))
        overruns = [end - seconds for end in ends if end < math.inf]
        took = seconds + _backlog_seconds(answered, overruns)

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
        return (
            self.p95 is not None
            and self.p95 <= slo
            and self.throughput >= SUSTAINED_FRACTION * self.rate
        )


def _backlog_seconds(latencies: list[float], overruns: list[float]) -> float:
    """Estimate the seconds of work that queued up while jobs were being sent.

    `overruns` says how long after sending stopped each job ended. Even with no queue, the last job
    overruns by its own latency, so a baseline latency is subtracted. The baseline is the median of
    the first half of the jobs: roughly the latency a quarter of the way in, once the engine is
    busy. What is left built up over the other three quarters of the time, so it is scaled by 4/3.
    """
    if not latencies:
        return 0
    baseline = statistics.median(latencies[: math.ceil(len(latencies) / 2)])
    return max(0, max(overruns) - baseline) * 4 / 3


def best_point(points: list[Point], slo: float) -> Point | None:
    return max((p for p in points if p.meets(slo)), key=lambda p: p.rate, default=None)


def workers_for(target_rate: float, best: Point, workers: int) -> tuple[int, float, float]:
    """Return the workers needed at `target_rate`, the jobs in flight, and the jobs per worker.

    `best` was measured at the highest rate that `workers` workers sustained within the SLO.
    By Little's law, the number of jobs in flight is the arrival rate times the mean latency.
    """
    in_flight = target_rate * (best.mean or 0)
    per_worker = best.rate * (best.mean or 0) / workers
    return math.ceil(in_flight / per_worker - 1e-9), in_flight, per_worker
