"""Adds ended jobs to the metric totals, and keeps the last minute's rates and latencies."""

import random
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping

from jobs.metrics import series
from jobs.metrics.journal import EndedJob
from jobs.metrics.series import Totals
from jobs.model.job import Json, Priority, Status
from jobs.model.usage import Usage

WINDOW_SECONDS, RATE_SECONDS = 60, 5
# An `Interval` keeps at most this many latencies per queue.
MAX_SAMPLES = 500

QueueKey = tuple[str, Priority]


def add_to_totals(
    totals: Totals, ended: Iterable[EndedJob], targets: Mapping[Priority, float]
) -> None:
    # Jobs with the same labels are added together, which is several times as fast as one by one.
    by_labels = defaultdict(list)
    for job in ended:
        by_labels[job.model, job.priority, job.status].append(job)
    for (model, priority, status), jobs in by_labels.items():
        queue, target = (model, Priority(priority).label), targets[Priority(priority)]
        totals.count(series.ENDED, *queue, status, by=len(jobs))
        totals.observe_all(series.QUEUE_DELAY, *queue, values=(j.seconds_queued for j in jobs))
        if status in (Status.COMPLETED, Status.EXPIRED):
            for job in (job for job in jobs if job.is_single):
                is_met = status == Status.COMPLETED and job.seconds <= target
                totals.count(series.AGAINST_TARGET, *queue, "met" if is_met else "missed")
        if status == Status.COMPLETED:
            _add_completed(totals, queue, jobs)


def _add_completed(totals: Totals, queue: tuple[str, str], jobs: list[EndedJob]) -> None:
    usage = Usage.sum_of(job.usage for job in jobs)
    totals.count(series.PROMPT, queue[0], by=usage.prompt)
    totals.count(series.CACHED, queue[0], by=usage.cached)
    totals.count(series.OUTPUT, queue[0], by=usage.answer)
    totals.observe_all(series.DURATION, *queue, values=(job.seconds for job in jobs))
    timed = [(job.seconds_queued or 0, job.token_times) for job in jobs if job.token_times]
    first_tokens = (queued + first for queued, (first, _) in timed if first is not None)
    totals.observe_all(series.FIRST_TOKEN, *queue, values=first_tokens)
    totals.observe_all(series.PER_TOKEN, *queue, values=(each for _, (_, each) in timed))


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
