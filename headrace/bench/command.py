"""The command: choose the rates, measure each, and say what follows."""

import math
import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from headrace.bench.curve import Point, best_point, workers_for
from headrace.bench.plot import plot
from headrace.option_groups import with_option_groups
from headrace.options import Remote
from headrace.printing import show, table
from headrace.remote import Model, name_of
from jobs.model.errors import ConfigurationError
from jobs.model.job import Json

if TYPE_CHECKING:
    from headrace.client import ServiceClient

GROWTH, MOST_JOBS = 1.4, 100_000
LEAST_PATIENCE_SECONDS = 60
COLUMNS = ("rate", "throughput", "tokens_per_second", "p50", "p95", "p99", "sent", "unanswered")


@dataclass(frozen=True)
class BenchPlan:
    slo: Annotated[
        float, Option(min=0.001, max=86_400, help="Seconds, for the 95th percentile.")
    ] = 10
    target_rate: Annotated[
        float | None,
        Option(min=0.001, max=10**9, help="Jobs a second to work out the workers for."),
    ] = None
    workers: Annotated[
        int | None,
        Option(min=1, help="That serve the model now.", show_default="asked of the service"),
    ] = None
    rate: Annotated[
        list[float] | None,
        Option(
            min=0.001,
            help="Jobs a second. Repeatable.",
            show_default="rising until the SLO is missed",
        ),
    ] = None
    seconds: Annotated[float, Option(min=0.1, max=86_400, help="At each rate.")] = 30
    prompt_words: Annotated[int, Option(min=1, max=10**6, help="Of each job.")] = 100
    max_tokens: Annotated[int, Option(min=1, help="Of each answer, which never ends sooner.")] = 50
    plot: Annotated[Path, Option(help="The SVG to write.")] = Path("bench.svg")

    def __post_init__(self) -> None:
        if any(
            map(math.isnan, [self.slo, self.seconds, self.target_rate or 0, *(self.rate or ())])
        ):
            raise ConfigurationError("A rate or a time should be a number")
        if max(self.rate or [0]) * self.seconds > MOST_JOBS:
            raise ConfigurationError(f"--rate times --seconds should be at most {MOST_JOBS:,} jobs")
        if self.plot.is_dir() or not self.plot.parent.is_dir():
            raise ConfigurationError(
                f"--plot should be a file in a folder that exists, not {self.plot}"
            )


@with_option_groups
def bench(remote: Remote, plan: BenchPlan, model: Model = None) -> None:
    """Measure a running service's throughput and latency at rising rates of arrival."""
    from headrace.bench.load import LoadGenerator

    client, name = remote.client(), name_of(model)
    workers = plan.workers or (_count_workers(client, name) if plan.target_rate else 1)
    patience = max(LEAST_PATIENCE_SECONDS, 3 * plan.slo)
    load, points = LoadGenerator(client, name, plan.prompt_words, plan.max_tokens, patience), []
    alone = load.time_one()
    rising = (GROWTH**step / alone for step in count())
    rates: Iterable[float] = sorted(plan.rate) if plan.rate else rising
    try:
        for rate in rates:
            print(f"Sending {rate:.3g} jobs a second for {plan.seconds:g} s", file=sys.stderr)
            points.append(point := load.measure(rate, plan.seconds))
            if not plan.rate and (not point.meets(plan.slo) or point.sent * GROWTH > MOST_JOBS):
                break
    finally:  # the last rate may have brought the service down
        if points:
            show(*_report(points, plan, workers), as_json=remote.json)
            _save_plot(points, plan)


def _save_plot(points: list[Point], plan: BenchPlan) -> None:
    try:
        plan.plot.write_text(plot(points, plan.slo))
    except OSError as error:
        raise ConfigurationError(f"Cannot write {plan.plot}: {error.strerror}") from error
    print(f"The plot is in {plan.plot}", file=sys.stderr)


def _count_workers(client: "ServiceClient", model: str | None) -> int:
    try:
        live = client.get("/v1/workers")["data"]
    except ConfigurationError as error:
        raise ConfigurationError(f"{error} Or give --workers.") from error
    return max(1, sum(model in (None, worker["model"]) for worker in live))


def _report(points: list[Point], plan: BenchPlan, workers: int) -> tuple[Json, str]:
    best, rows = best_point(points, plan.slo), list(map(asdict, points))
    found: Json = {"points": rows, "slo": plan.slo, "best_rate": None, "workers_needed": None}
    lines = [table(rows, COLUMNS), ""]
    if best is None:
        lines.append(f"No rate was sustained with p95 within {plan.slo:g} s.")
    else:
        found["best_rate"] = best.rate
        lines.append(
            f"The highest sustained rate with p95 within {plan.slo:g} s: "
            f"{best.rate:.3g} jobs a second."
        )
    if best and plan.target_rate:
        found["workers_needed"], in_flight, each = workers_for(plan.target_rate, best, workers)
        lines.append(
            f"At {plan.target_rate:g} a second, {in_flight:,.1f} jobs are in flight, and a worker "
            f"holds {each:,.1f}. Workers needed: {found['workers_needed']}."
        )
    return found, "\n".join(lines)
