"""Defines the counters and histograms, which Prometheus sees as `headrace_NAME`."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

SECONDS_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600, 14_400, 86_400)
PER_TOKEN_BUCKETS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5)
SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
QUEUE, MODEL = ("model", "priority"), ("model",)

SUM = -1  # In a `Totals` key, this bucket number marks a counter's value or a histogram's sum.


class Series(NamedTuple):
    name: str
    help: str
    labels: tuple[str, ...]
    buckets: tuple[float, ...] = ()  # Only a histogram has buckets.


ALL = (
    ENDED := Series("jobs_ended", "Jobs and batch lines that have ended.", (*QUEUE, "status")),
    SHED := Series("jobs_shed", "Jobs refused with a 429.", (*QUEUE, "code")),
    AGAINST_TARGET := Series(
        "jobs_against_target",
        "Single jobs that met or missed their latency target.",
        (*QUEUE, "target"),
    ),
    PROMPT := Series("prompt_tokens", "Prompt tokens of completed jobs.", MODEL),
    CACHED := Series("cached_tokens", "Prompt tokens that were found in a cache.", MODEL),
    OUTPUT := Series("output_tokens", "Output tokens of completed jobs.", MODEL),
    COMPUTED := Series("engine_tokens", "Prompt and output tokens that engines computed.", MODEL),
    PREEMPTIONS := Series("preemptions", "Sequences that lost their KV pages.", MODEL),
    WEBHOOK_ATTEMPTS := Series(
        "webhook_tries", "Attempts to deliver a webhook event.", ("outcome",)
    ),
    QUEUE_DELAY := Series(
        "queue_delay_seconds", "Time from submit to the last start.", QUEUE, SECONDS_BUCKETS
    ),
    FIRST_TOKEN := Series(
        "time_to_first_token_seconds",
        "Time from submit to the first token.",
        QUEUE,
        SECONDS_BUCKETS,
    ),
    PER_TOKEN := Series(
        "time_per_output_token_seconds",
        "A job's mean time between tokens.",
        QUEUE,
        PER_TOKEN_BUCKETS,
    ),
    DURATION := Series(
        "job_duration_seconds", "Time from submit to result.", QUEUE, SECONDS_BUCKETS
    ),
    BATCH_SIZE := Series("step_sequences", "The batch size of each step.", MODEL, SIZE_BUCKETS),
    COLD_START := Series(
        "cold_start_seconds", "Time from loading a model to serving it.", MODEL, SECONDS_BUCKETS
    ),
    WEBHOOK_LAG := Series(
        "webhook_lag_seconds", "Time from an event to its delivery.", (), SECONDS_BUCKETS
    ),
)


class Totals:
    """The accumulated values of counters and histograms.

    Each key holds the series' name, a bucket number or SUM, and then the values of the labels.
    """

    def __init__(self, rows: Iterable[list[Any]] = ()) -> None:
        self.values = Counter[tuple[Any, ...]]()
        self.merge(rows)

    def count(self, series: Series, *labels: str, by: Any = 1) -> None:
        self.values[series.name, SUM, *labels] += by

    def observe(self, series: Series, *labels: str, value: float) -> None:
        self.count(series, *labels, by=max(value, 0))
        self.values[series.name, bisect_left(series.buckets, value), *labels] += 1

    def observe_all(self, series: Series, *labels: str, values: Iterable[float | None]) -> None:
        """Observe each of the values that is not None."""
        if known := [max(value, 0) for value in values if value is not None]:
            self.count(series, *labels, by=sum(known))
            for bucket, count in Counter(bisect_left(series.buckets, v) for v in known).items():
                self.values[series.name, bucket, *labels] += count

    def of(self, series: Series, *labels: str, bucket: int = SUM) -> float:
        return self.values[series.name, bucket, *labels]

    def labels_of(self, series: Series) -> list[tuple[str, ...]]:
        return sorted(key[2:] for key in self.values if key[:2] == (series.name, SUM))

    def merge(self, rows: Iterable[list[Any]]) -> None:
        for *key, value in rows:
            self.values[tuple(key)] += value

    def rows(self) -> list[list[Any]]:
        return [[*key, value] for key, value in self.values.items()]
