"""Adds ended jobs to the metric totals, and keeps the last minute's rates and latencies."""

import random
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Mapping

from jobs.metrics import series
from jobs.metrics.journal import EndedJob
from jobs.metrics.series import Totals
from jobs.model.job import Json, Priority, Status
from jobs.model.usage import Usage

WINDOW_SECONDS, RATE_SECONDS = 60, 5
# An `Interval` keeps at most this many latencies per queue.
MAX_SAMPLES = 500

QueueKey = tuple[str, Priority]


def add_to_totals(totals: Totals, job: EndedJob, targets: Mapping[Priority, float]) -> None:
    queue = job.model, Priority(job.priority).label
    totals.count(series.ENDED, *queue, job.status)
    if job.is_single and job.status in (Status.COMPLETED, Status.EXPIRED):
        is_met = job.status == Status.COMPLETED and job.seconds <= targets[Priority(job.priority)]
        totals.count(series.AGAINST_TARGET, *queue, "met" if is_met else "missed")
    if job.seconds_queued is not None:
        totals.observe(series.QUEUE_DELAY, *queue, value=job.seconds_queued)
    if job.status != Status.COMPLETED:
        return
    totals.observe(series.DURATION, *queue, value=job.seconds)
    usage = Usage(*job.usage)
    totals.count(series.PROMPT, job.model, by=usage.prompt)
    totals.count(series.CACHED, job.model, by=usage.cached)
    totals.count(series.OUTPUT, job.model, by=usage.answer)
    first_token, per_token = job.token_times or (None, None)
    if first_token is not None:
        totals.observe(series.FIRST_TOKEN, *queue, value=(job.seconds_queued or 0) + first_token)
    if per_token is not None:
        totals.observe(series.PER_TOKEN, *queue, value=per_token)


class Interval:
    """Sums up the jobs that ended between two snapshots, in bounded memory."""

    def __init__(self) -> None:
        self.completed = Counter[QueueKey]()
        self.seconds: dict[QueueKey, list[float]] = defaultdict(list)
        # These are the estimated tokens of the jobs outside batches that were not cancelled.
        self.single_tokens = Counter[QueueKey]()

    def add(self, job: EndedJob) -> None:
        queue = job.model, Priority(job.priority)
        if job.is_single and job.status != Status.CANCELLED:
            self.single_tokens[queue] += job.estimated_tokens
        if job.status != Status.COMPLETED:
            return
        self.completed[queue] += 1
        # Reservoir sampling gives each job the same chance to be among the samples.
        if len(samples := self.seconds[queue]) < MAX_SAMPLES:
            samples.append(job.seconds)
        elif (index := int(random.random() * self.completed[queue])) < MAX_SAMPLES:
            samples[index] = job.seconds


class RecentActivity:
    def __init__(self) -> None:
        self._intervals: deque[tuple[float, Interval]] = deque()
        self._computed: dict[str, deque[tuple[float, float]]] = defaultdict(deque)

    def record(self, now: float, interval: Interval) -> None:
        self._intervals.append((now, interval))
        while self._intervals[0][0] < now - WINDOW_SECONDS:
            self._intervals.popleft()

    def queue_stats(self, queue: QueueKey) -> Json:
        """Return the queue's completions per second and latency percentiles over the last minute.

        The rate is measured from the end of the oldest interval, so it leaves out that one's jobs.
        """
        (start, _), *later = self._intervals
        count = sum(interval.completed[queue] for _, interval in later)
        seconds = [each for _, interval in self._intervals for each in interval.seconds[queue]]
        found: Json = {"drain_rate": count and count / max(later[-1][0] - start, 1e-3)}
        if seconds:  # The samples are doubled, because `quantiles` needs at least two values.
            cuts = statistics.quantiles(seconds * 2, n=20, method="inclusive")
            found |= {"p50_seconds": cuts[9], "p95_seconds": cuts[18]}
        return found

    def tokens_per_second(self, model: str, now: float, computed: float) -> float:
        (readings := self._computed[model]).append((now, computed))
        while len(readings) > 2 and readings[1][0] <= now - RATE_SECONDS:
            readings.popleft()
        then, before = readings[0]
        return (computed - before) / (now - then) if now > then else 0
