"""Adds ended jobs to the metric totals, and keeps the last minute's rates and latencies."""

import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence

from jobs.metrics import series
from jobs.metrics.journal import EndedJob
from jobs.metrics.series import Totals
from jobs.model.job import Json, Priority, Status
from jobs.model.usage import Usage

WINDOW_SECONDS, RATE_SECONDS = 60, 5
# Each call of `RecentActivity.record` keeps at most this many latencies per queue.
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


class RecentActivity:
    def __init__(self) -> None:
        self._completed: deque[tuple[float, Counter[QueueKey], dict[QueueKey, list[float]]]] = (
            deque()
        )
        self._computed: dict[str, deque[tuple[float, float]]] = defaultdict(deque)

    def record(self, now: float, ended: Sequence[EndedJob]) -> None:
        seconds: dict[QueueKey, list[float]] = defaultdict(list)
        for job in ended:
            if job.status == Status.COMPLETED:
                seconds[job.model, Priority(job.priority)].append(job.seconds)
        counts = Counter({queue: len(each) for queue, each in seconds.items()})
        sampled = {queue: each[:: len(each) // MAX_SAMPLES + 1] for queue, each in seconds.items()}
        self._completed.append((now, counts, sampled))
        while self._completed[0][0] < now - WINDOW_SECONDS:
            self._completed.popleft()

    def queue_stats(self, queue: QueueKey) -> Json:
        """Return the queue's completions per second and latency percentiles over the last minute.

        The rate is measured from the time of the oldest entry in `_completed`. That entry's jobs
        ended before then, so the rate leaves them out.
        """
        (start, *_), *later = self._completed
        count = sum(counts[queue] for _, counts, _ in later)
        seconds = [each for _, _, sampled in self._completed for each in sampled.get(queue, ())]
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
