"""The steps of `headrace bench`: choose the arrival rates, measure each rate, print a report."""

import math
import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar

from typer import Option

from headrace.bench.curve import Point, best_point, workers_for
from headrace.bench.plot import plot
from headrace.console import format_table, print_result
from headrace.option_groups import with_option_groups
from headrace.remote import ModelOption, RemoteOptions, model_name
from jobs.model.errors import ConfigurationError
from jobs.model.job import Json

if TYPE_CHECKING:
    from headrace.client import ServiceClient

RATE_GROWTH_FACTOR = 1.4
MAX_JOBS_PER_RATE = 100_000
MIN_TIMEOUT_SECONDS = 60
COLUMNS = ("rate", "throughput", "tokens_per_second", "p50", "p95", "p99", "sent", "unanswered")


@dataclass(frozen=True)
class BenchOptions:
    title: ClassVar[str] = "Measurement"

    slo: Annotated[
        float, Option(min=0.001, max=86_400, help="The p95 latency to stay within, in seconds.")
    ] = 10
    target_rate: Annotated[
        float | None,
        Option(
            min=0.001, max=10**9, help="Estimate the workers needed for this many jobs a second."
        ),
    ] = None
    workers: Annotated[
        int | None,
        Option(
            min=1, help="The workers that serve the model now.", show_default="asked of the service"
        ),
    ] = None
    rate: Annotated[
        list[float] | None,
        Option(
            min=0.001,
            help="An arrival rate to measure, in jobs a second. Repeatable.",
            show_default="rising until the SLO is missed",
        ),
    ] = None
    seconds: Annotated[
        float, Option(min=0.1, max=86_400, help="How long to send jobs at each rate.")
    ] = 30
    prompt_words: Annotated[
        int, Option(min=1, max=10**6, help="The words in each job's prompt.")
    ] = 100
    max_tokens: Annotated[int, Option(min=1, help="The exact number of tokens in each answer.")] = (
        50
    )
    plot: Annotated[Path, Option(help="The SVG to write.")] = Path("bench.svg")

    def __post_init__(self) -> None:
        numbers = [self.slo, self.seconds, self.target_rate or 0, *(self.rate or ())]
        if any(map(math.isnan, numbers)):
            raise ConfigurationError("A rate or a time should be a number")
        if max(self.rate or [0]) * self.seconds > MAX_JOBS_PER_RATE:
            raise ConfigurationError(
                f"--rate times --seconds should be at most {MAX_JOBS_PER_RATE:,} jobs"
            )
        if self.plot.is_dir() or not self.plot.parent.is_dir():
            raise ConfigurationError(
                f"--plot should be a file in a folder that exists, not {self.plot}"
            )


@with_option_groups
def bench(options: BenchOptions, remote: RemoteOptions, model: ModelOption = None) -> None:
    """Measure a running service's throughput and latency at rising rates of arrival.

    \b
    Example:
      headrace bench --slo 10 --target-rate 50
    """
    from headrace.bench.load import LoadGenerator

    client, name = remote.client(), model_name(model)
    workers = options.workers or (_count_workers(client, name) if options.target_rate else 1)
    timeout = max(MIN_TIMEOUT_SECONDS, 3 * options.slo)
    load = LoadGenerator(client, name, options.prompt_words, options.max_tokens, timeout)
    idle_latency = load.time_one_job()
    rising = (RATE_GROWTH_FACTOR**step / idle_latency for step in count())
    rates: Iterable[float] = sorted(options.rate) if options.rate else rising
    points: list[Point] = []
    try:
        for rate in rates:
            print(f"Sending {rate:.3g} jobs a second for {options.seconds:g} s", file=sys.stderr)
            points.append(point := load.measure(rate, options.seconds))
            is_next_too_large = point.sent * RATE_GROWTH_FACTOR > MAX_JOBS_PER_RATE
            if not options.rate and (is_next_too_large or not point.meets(options.slo)):
                break
    finally:
        # Report the rates measured so far, even if the last rate brought the service down.
        if points:
            print_result(*_report(points, options, workers), as_json=remote.json)
            _save_plot(points, options)


def _save_plot(points: list[Point], options: BenchOptions) -> None:
    try:
        options.plot.write_text(plot(points, options.slo))
    except OSError as error:
        raise ConfigurationError(f"Cannot write {options.plot}: {error.strerror}") from error
    print(f"The plot is in {options.plot}", file=sys.stderr)


def _count_workers(client: "ServiceClient", model: str | None) -> int:
    try:
        live = client.get("/v1/workers")["data"]
    except ConfigurationError as error:
        raise ConfigurationError(f"{error} Or give --workers.") from error
    return max(1, sum(model in (None, worker["model"]) for worker in live))


def _report(points: list[Point], options: BenchOptions, workers: int) -> tuple[Json, str]:
    best, rows = best_point(points, options.slo), list(map(asdict, points))
    report: Json = {"points": rows, "slo": options.slo, "best_rate": None, "workers_needed": None}
    lines = [format_table(rows, COLUMNS), ""]
    if best is None:
        lines.append(f"No rate was sustained with p95 within {options.slo:g} s.")
    else:
        report["best_rate"] = best.rate
        lines.append(
            f"The highest sustained rate with p95 within {options.slo:g} s: "
            f"{best.rate:.3g} jobs a second."
        )
    if best and options.target_rate:
        report["workers_needed"], in_flight, per_worker = workers_for(
            options.target_rate, best, workers
        )
        lines.append(
            f"At {options.target_rate:g} a second, {in_flight:,.1f} jobs are in flight, "
            f"and a worker holds {per_worker:,.1f}. Workers needed: {report['workers_needed']}."
        )
    return report, "\n".join(lines)
