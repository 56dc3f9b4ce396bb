"""Measures how fast a worker drains the backlog, with exponentially decaying averages."""

from collections.abc import Mapping

from jobs.model.job import Tier
from jobs.queue.fleet import Throughput

HALF_LIFE_SECONDS = 10.0
HALF_LIFE_JOBS = 200


class ThroughputMeter:
    """Measures a worker's tokens per second, as a moving average over the engine's steps.

    Counting finished jobs instead would be noisy, because jobs finish in bursts. The backlog is
    measured in the tokens that jobs were estimated to need, so the rate is scaled to match, by the
    ratio of estimated to used tokens among recently finished jobs.
    """

    def __init__(self) -> None:
        self._busy_seconds = self._seconds = self._tokens = 0.0
        self._by_tier = dict.fromkeys(Tier, 0.0)
        self._estimated = self._used = 0.0

    def note_step(self, seconds: float, tokens: Mapping[Tier, int]) -> None:
        decay = 0.5 ** (seconds / HALF_LIFE_SECONDS)
        self._busy_seconds = self._busy_seconds * decay + seconds
        self._tokens = self._tokens * decay + sum(tokens.values())
        self._advance_time(seconds, tokens)

    def note_idle(self, seconds: float) -> None:
        self._advance_time(seconds, {})

    def note_finished(self, estimated: int, used: int) -> None:
        decay = 0.5 ** (1 / HALF_LIFE_JOBS)
        self._estimated, self._used = self._estimated * decay + estimated, self._used * decay + used

    @property
    def throughput(self) -> Throughput | None:
        if not (self._used and self._busy_seconds):
            return None
        scale = self._estimated / self._used
        recent = [scale * self._by_tier[tier] / self._seconds for tier in Tier]
        return Throughput(scale * self._tokens / self._busy_seconds, recent)

    def _advance_time(self, seconds: float, tokens: Mapping[Tier, int]) -> None:
        decay = 0.5 ** (seconds / HALF_LIFE_SECONDS)
        self._seconds = self._seconds * decay + seconds
        self._by_tier = {t: old * decay + tokens.get(t, 0) for t, old in self._by_tier.items()}
