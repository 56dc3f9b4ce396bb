"""The /metrics route, for Prometheus. Every API process reports the whole service's metrics."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, product

from fastapi import APIRouter, Depends, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from api.dependencies import ServiceDep, require_admin
from api.routes.queues import list_queues
from jobs.metrics.series import ALL, MODEL, QUEUE, Series, Totals
from jobs.model.job import Priority, Status
from jobs.monitoring.snapshot import Snapshot, read_totals

router = APIRouter(tags=["Operating"], dependencies=[Depends(require_admin)])

# Each row holds a gauge's name, the snapshot field that the gauge reports, and its help text.
QUEUE_GAUGES = (
    ("queue_depth", "depth", "The number of waiting jobs and batch lines."),
    ("queue_tokens", "tokens", "The estimated tokens of the waiting jobs and batch lines."),
    ("queue_oldest_seconds", "oldest_seconds", "The age of the oldest waiting job."),
    ("queue_paused", "paused", "1 while the queue is paused."),
    ("jobs_in_flight", "running", "Jobs that workers hold."),
    (
        "latency_target_seconds",
        "target_seconds",
        "The target time from submit to result, for single jobs.",
    ),
)
MODEL_GAUGES = (
    ("workers", "workers", "The number of workers that hold a lease."),
    ("desired_workers", "desired_workers", "The workers that the load needs, for an autoscaler."),
    ("kv_cache_use_ratio", "kv_use", "The share of KV cache pages that running jobs hold."),
    ("worker_tokens_per_second", "worker_rate", "A busy worker's rate, in estimated tokens."),
)
# Counters and histograms are exported with each of these label values even while they are 0.
# Otherwise a series would first appear at 1, and Prometheus would miss that first increase.
LABEL_VALUES = {
    "priority": [priority.label for priority in Priority],
    "status": [status.value for status in Status if status.has_ended],
    "code": ["deadline_unreachable", "overloaded", "rate_limit_exceeded", "too_many_waiting_jobs"],
    "target": ["met", "missed"],
    "outcome": ["delivered", "failed"],
}


@router.get("/metrics", response_class=Response)
def get_metrics(service: ServiceDep) -> Response:
    """Return the metrics in Prometheus's text format. This needs an admin key if any key exists."""
    # The disk is asked directly, because no snapshot can be stored while it is full.
    space, totals = service.database.space, read_totals(service.database)
    scrape = MetricsCollector(list_queues(service), totals, space.has_room(), space.free_bytes())
    return Response(generate_latest(scrape), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@dataclass
class MetricsCollector:
    """One Prometheus scrape: gauges from `snapshot`, counters and histograms from `totals`."""

    snapshot: Snapshot
    totals: Totals
    has_room: bool = True
    free_bytes: int | None = None

    def collect(self) -> Iterator[Metric]:
        snapshot = self.snapshot
        yield GaugeMetricFamily(
            "headrace_survey_timestamp_seconds",
            "When these metrics were collected.",
            snapshot.as_of or 0,
        )
        yield from self._disk_gauges()
        for gauges, labels, subjects in (
            (QUEUE_GAUGES, QUEUE, snapshot.data),
            (MODEL_GAUGES, MODEL, snapshot.models),
        ):
            for name, field, help_text in gauges:
                gauge = GaugeMetricFamily(f"headrace_{name}", help_text, labels=labels)
                for each in subjects:
                    gauge.add_metric(
                        [getattr(each, label) for label in labels], getattr(each, field)
                    )
                yield gauge
        for series in ALL:
            yield self._histogram(series) if series.buckets else self._counter(series)

    def _disk_gauges(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "headrace_disk_full", "1 while new work is refused for lack of room.", not self.has_room
        )
        yield GaugeMetricFamily(
            "headrace_disk_free_bytes", "The bytes that SQLite can still store.", self.free_bytes
        )

    def _counter(self, series: Series) -> Metric:
        counter = CounterMetricFamily(f"headrace_{series.name}", series.help, labels=series.labels)
        for labels in self._labels(series):
            counter.add_metric(labels, self.totals.of(series, *labels))
        return counter

    def _histogram(self, series: Series) -> Metric:
        histogram = HistogramMetricFamily(
            f"headrace_{series.name}", series.help, labels=series.labels
        )
        bounds = [*(str(float(bound)) for bound in series.buckets), "+Inf"]
        for labels in self._labels(series):
            counts = accumulate(
                self.totals.of(series, *labels, bucket=n) for n in range(len(bounds))
            )
            histogram.add_metric(
                labels, list(zip(bounds, counts, strict=True)), self.totals.of(series, *labels)
            )
        return histogram

    def _labels(self, series: Series) -> list[tuple[str, ...]]:
        values = LABEL_VALUES | {"model": [each.model for each in self.snapshot.models]}
        expected = product(*(values[label] for label in series.labels))
        return sorted({*expected, *self.totals.labels_of(series)})
