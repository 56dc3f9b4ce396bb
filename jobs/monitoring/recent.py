"""Turns ended jobs into totals, and remembers the last minute of them."""

import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence

from jobs.metrics import series
from jobs.metrics.journal import EndedJob
from jobs.metrics.series import Totals
from jobs.model.job import Json, Priority, Status

WINDOW_SECONDS, RATE_SECONDS = 60, 5
SAMPLES = 500  # of a queue's latencies in one survey

Queue = tuple[str, Priority]


def add_to_totals(totals: Totals, job: EndedJob, targets: Mapping[Priority, float]) -> None:
    queue = job.model, Priority(job.priority).label
    totals.count(series.ENDED, *queue, job.status)
    if job.is_single and job.status in (Status.COMPLETED, Status.EXPIRED):
        is_met = job.status == Status.COMPLETED and job.seconds <= targets[Priority(job.priority)]
        totals.count(series.JUDGED, *queue, "met" if is_met else "missed")
    if job.seconds_queued is not None:
        totals.observe(series.QUEUE_DELAY, *queue, value=job.seconds_queued)
    if job.status != Status.COMPLETED:
        return
    totals.observe(series.DURATION, *queue, value=job.seconds)
    for counter, tokens in zip(
        (series.PROMPT, series.CACHED, series.OUTPUT), job.usage, strict=True
    ):
        totals.count(counter, job.model, by=tokens)
    first_token, per_token = job.token_times or (None, None)
    if first_token is not None:
        totals.observe(series.FIRST_TOKEN, *queue, value=(job.seconds_queued or 0) + first_token)
    if per_token is not None:
        totals.observe(series.PER_TOKEN, *queue, value=per_token)


class RecentActivity:
    def __init__(self) -> None:
        self._completed: deque[tuple[float, Counter[Queue], dict[Queue, list[float]]]] = deque()
        self._computed: dict[str, deque[tuple[float, float]]] = defaultdict(deque)

    def note(self, now: float, ended: Sequence[EndedJob]) -> None:
        seconds: dict[Queue, list[float]] = defaultdict(list)
        for job in ended:
            if job.status == Status.COMPLETED:
                seconds[job.model, Priority(job.priority)].append(job.seconds)
        counts = Counter({queue: len(each) for queue, each in seconds.items()})
        sampled = {queue: each[:: len(each) // SAMPLES + 1] for queue, each in seconds.items()}
        self._completed.append((now, counts, sampled))
        while self._completed[0][0] < now - WINDOW_SECONDS:
            self._completed.popleft()

    def of_queue(self, queue: Queue) -> Json:
        """The oldest survey only marks when the count begins."""
        (start, *_), *later = self._completed
        count = sum(counts[queue] for _, counts, _ in later)
        seconds = [each for _, _, sampled in self._completed for each in sampled.get(queue, ())]
        found: Json = {"drain_rate": count and count / max(later[-1][0] - start, 1e-3)}
        if seconds:  # twice over, since quantiles wants more than one
            cuts = statistics.quantiles(seconds * 2, n=20, method="inclusive")
            found |= {"p50_seconds": cuts[9], "p95_seconds": cuts[18]}
        return found

    def tokens_per_second(self, model: str, now: float, computed: float) -> float:
        (readings := self._computed[model]).append((now, computed))
        while len(readings) > 2 and readings[1][0] <= now - RATE_SECONDS:
            readings.popleft()
        then, before = readings[0]
        return (computed - before) / (now - then) if now > then else 0
