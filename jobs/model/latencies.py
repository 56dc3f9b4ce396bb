"""A histogram of latencies that is small enough to store, however many jobs it covers."""

import math
from itertools import accumulate

from pydantic import BaseModel

# The edges of neighbouring buckets differ by a factor of e to this power, which is about 5%.
LOG_WIDTH = 0.05
MIN_SECONDS = 0.001


class Latencies(BaseModel):
    counts: dict[int, int] = {}  # The key times LOG_WIDTH is the logarithm of the seconds.

    def add(self, seconds: float) -> None:
        bucket = round(math.log(max(seconds, MIN_SECONDS)) / LOG_WIDTH)
        self.counts[bucket] = self.counts.get(bucket, 0) + 1

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    def quantile(self, share: float) -> float | None:
        buckets, rank = sorted(self.counts), share * self.total
        so_far = accumulate(self.counts[bucket] for bucket in buckets)
        reached = (bucket for bucket, count in zip(buckets, so_far, strict=True) if count >= rank)
        return next((math.exp(bucket * LOG_WIDTH) for bucket in reached), None)

    def log_mean(self) -> tuple[float, float]:
        """Return the mean logarithm and that mean's variance. It needs two latencies or more."""
        logs, total = [(b * LOG_WIDTH, count) for b, count in self.counts.items()], self.total
        mean = sum(log * count for log, count in logs) / total
        squares = sum((log - mean) ** 2 * count for log, count in logs)
        return mean, squares / (total - 1) / total
