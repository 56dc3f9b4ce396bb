"""The counters and histograms, and sums of them. Prometheus knows each as `headrace_NAME`."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600, 14_400, 86_400)
MILLISECONDS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5)
SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
QUEUE, MODEL = ("model", "priority"), ("model",)

SUM = -1  # in place of a bucket's number


class Series(NamedTuple):
    name: str
    help: str
    labels: tuple[str, ...]
    buckets: tuple[float, ...] = ()  # if it is a histogram


ALL = (
    ENDED := Series("jobs_ended", "Jobs and batch lines that have ended.", (*QUEUE, "status")),
    SHED := Series("jobs_shed", "Jobs refused with a 429.", (*QUEUE, "code")),
    JUDGED := Series(
        "jobs_against_target", "Single jobs, by their latency target.", (*QUEUE, "target")
    ),
    PROMPT := Series("prompt_tokens", "Of completed jobs.", MODEL),
    CACHED := Series("cached_tokens", "Prompt tokens that were found in a cache.", MODEL),
    OUTPUT := Series("output_tokens", "Of completed jobs.", MODEL),
    COMPUTED := Series("engine_tokens", "Computed by engines, of prompts and answers.", MODEL),
    PREEMPTIONS := Series("preemptions", "Sequences that lost their KV pages.", MODEL),
    TRIES := Series("webhook_tries", "Tries at delivering an event.", ("outcome",)),
    QUEUE_DELAY := Series("queue_delay_seconds", "From submit to the last start.", QUEUE, SECONDS),
    FIRST_TOKEN := Series("time_to_first_token_seconds", "From submit.", QUEUE, SECONDS),
    PER_TOKEN := Series("time_per_output_token_seconds", "A job's mean.", QUEUE, MILLISECONDS),
    DURATION := Series("job_duration_seconds", "From submit to result.", QUEUE, SECONDS),
    BATCH_SIZE := Series("step_sequences", "The batch size of each step.", MODEL, SIZES),
    COLD_START := Series(
        "cold_start_seconds", "From loading a model to serving it.", MODEL, SECONDS
    ),
    WEBHOOK_LAG := Series("webhook_lag_seconds", "From an event to its delivery.", (), SECONDS),
)


class Totals:
    """A key is a series' name, a bucket's number or SUM, and the values of its labels."""

    def __init__(self, rows: Iterable[list[Any]] = ()) -> None:
        self.values = Counter[tuple[Any, ...]]()
        self.merge(rows)

    def count(self, series: Series, *labels: str, by: Any = 1) -> None:
        self.values[series.name, SUM, *labels] += by

    def observe(self, series: Series, *labels: str, value: float) -> None:
        self.count(series, *labels, by=max(value, 0))
        self.values[series.name, bisect_left(series.buckets, value), *labels] += 1

    def of(self, series: Series, *labels: str, bucket: int = SUM) -> float:
        return self.values[series.name, bucket, *labels]

    def labels_of(self, series: Series) -> list[tuple[str, ...]]:
        return sorted(key[2:] for key in self.values if key[:2] == (series.name, SUM))

    def merge(self, rows: Iterable[list[Any]]) -> None:
        for *key, value in rows:
            self.values[tuple(key)] += value

    def rows(self) -> list[list[Any]]:
        return [[*key, value] for key, value in self.values.items()]
