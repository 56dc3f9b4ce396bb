"""`--estimate` runs a sample of the work, and says what the whole would take.

A batch's time has two parts. One grows with the tokens that are computed. The other is a fixed cost
for each step of the engine, which a full engine shares among all its slots. A sample has too few
answers to share it so, and its longest answer is therefore run again alone to measure that cost.
"""

import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from headrace.console import one_line
from headrace.run.batch_runner import BatchInput, BatchRunner
from headrace.run.display import format_duration, print_status
from headrace.run.exit_status import ExitStatus
from headrace.run.host import RunHost
from headrace.run.input_file import InputFile
from headrace.run.lines import RequestFailure, ResultLine, request_line
from headrace.run.sampling import WorkItem, WorkSample, draw_sample
from headrace.run.state import temporary_state
from jobs.model.bodies import PASS_THROUGH_BODIES
from jobs.model.cut_off import only_scores, reached_limit
from jobs.model.errors import ConfigurationError, Refusal
from jobs.model.job import Json
from jobs.model.limits import Limits
from jobs.model.usage import Usage

# A sample of fewer items than this is called rough.
ROUGH_SAMPLE = 40
# Only an admin can see a service's slots. Without them, it is taken to have as many as a CPU has.
ASSUMED_SLOTS = 128
# However slow the probe was, at least this share of the sample's time is put down to its tokens.
MIN_GROWING_SHARE = 0.2


class ItemResult(NamedTuple):
    usage: Usage
    failure: RequestFailure | None


class Workload(Protocol):
    unit: str  # This is what the user calls the items: lines or rows.

    def items(self) -> Iterable[WorkItem]: ...

    def run(self, runner: BatchRunner, items: list[WorkItem]) -> list[ItemResult]: ...


@dataclass
class FileWorkload:
    """The lines of a batch file."""

    file: InputFile
    endpoint: str
    limits: Limits
    unit: str = "lines"

    def items(self) -> Iterator[WorkItem]:
        for line in self.file.lines(self.limits):
            try:
                prompts = PASS_THROUGH_BODIES[self.endpoint].read(line.body).prompts
            except Refusal:
                prompts = []
            yield WorkItem("".join(prompts), line.body)

    def run(self, runner: BatchRunner, items: list[WorkItem]) -> list[ItemResult]:
        results: list[ItemResult] = []

        def collect(batch: Json) -> None:
            lines = map(ResultLine.parse, runner.result_lines(batch))
            results[:] = map(self._result, items, lines)

        with tempfile.TemporaryFile(dir=runner.state.folder) as file:
            file.writelines(request_line(str(n), item.payload) for n, item in enumerate(items))
            batch = runner.run(BatchInput("sample", file, self.endpoint), lambda _: None, collect)
        runner.state.forget_batch()
        if batch["errors"]:
            raise ConfigurationError(batch["errors"]["data"][0]["message"])
        return results

    def _result(self, item: WorkItem, line: ResultLine) -> ItemResult:
        usage = Usage.of(line.result)
        is_cut_off = reached_limit(line.result) and not only_scores(self.endpoint, item.payload)
        return ItemResult(
            usage, RequestFailure.cut_off(usage.answer) if is_cut_off else line.failure
        )


class SampleRun(NamedTuple):
    results: list[ItemResult]
    seconds: float
    num_batches: int

    @property
    def computed_tokens(self) -> int:
        return sum(usage.total - usage.cached for usage, _ in self.results)


@dataclass(frozen=True)
class WorkEstimate:
    sample: WorkSample
    warm_up: SampleRun
    timed: SampleRun
    probe: SampleRun  # This is the item with the longest answer, alone and with a cached prompt.
    slots: int
    start_seconds: float

    @property
    def tried(self) -> list[tuple[WorkItem, ItemResult]]:
        items = self.sample.warm_up + self.sample.timed
        return list(zip(items, self.warm_up.results + self.timed.results, strict=True))

    @property
    def scale(self) -> float:
        return self.sample.num_items / len(self.tried)

    @property
    def usage(self) -> Usage:
        totals = map(sum, zip(*(result.usage for _, result in self.tried), strict=True))
        return Usage(*(round(total * self.scale) for total in totals))

    @property
    def seconds(self) -> float:
        timed, probe = self.timed, self.probe
        if not timed.computed_tokens:
            return self.start_seconds
        answers = [usage.answer for usage, _ in timed.results]
        step_seconds = probe.seconds / max(answers) if any(answers) else 0

        def fixed_seconds(items: int) -> float:
            """Return the cost of the steps that this many items take, whatever is in the steps."""
            queued_tokens = max(0, items - self.slots) * sum(answers) / len(answers)
            return step_seconds * queued_tokens / self.slots + probe.seconds * timed.num_batches

        growing = timed.seconds - fixed_seconds(len(answers))
        per_token = max(growing, MIN_GROWING_SHARE * timed.seconds) / timed.computed_tokens
        whole = per_token * self._computed_tokens() + fixed_seconds(self.sample.num_items)
        return self.start_seconds + whole

    def _computed_tokens(self) -> float:
        """Return the tokens that the whole work would compute, rather than find in the cache."""
        computed: float = self.warm_up.computed_tokens + self.timed.computed_tokens
        if (usage := self.usage).cached:
            read = [item for item, result in self.tried if result.usage.prompt]
            per_character = usage.prompt / self.scale / sum(len(item.text) + 1 for item in read)
            computed -= per_character * self.sample.surplus_characters(read)
        return max(computed * self.scale, usage.answer + self.sample.num_items)


def print_estimate(workload: Workload, host: RunHost, started: float) -> ExitStatus:
    prepared = time.monotonic() - started
    sample = draw_sample(workload.items)
    print_status(f"Running a sample of {len(sample.warm_up) + len(sample.timed):,} {workload.unit}")
    with temporary_state() as state:
        work = partial(_measure, workload, sample, time.monotonic() - prepared)
        estimate = host.execute(state, work)
    print("\n".join(_describe(estimate, workload.unit)))
    has_answers = any(result.usage.total for _, result in estimate.tried)
    return ExitStatus.ALL_SUCCEEDED if has_answers else ExitStatus.SOME_FAILED


def _measure(
    workload: Workload, sample: WorkSample, started: float, runner: BatchRunner
) -> WorkEstimate:
    def run(items: list[WorkItem]) -> SampleRun:
        start, before = time.monotonic(), runner.num_batches
        results = workload.run(runner, items) if items else []
        return SampleRun(results, time.monotonic() - start, runner.num_batches - before)

    warm_up = run(sample.warm_up)
    start_seconds = time.monotonic() - started
    timed = run(sample.timed)
    answered = [
        pair for pair in zip(sample.timed, timed.results, strict=True) if pair[1].usage.total
    ]
    answered.sort(key=lambda pair: (-pair[1].usage.answer, pair[1].usage.prompt))
    probe = run([item for item, _ in answered[:1]])
    return WorkEstimate(sample, warm_up, timed, probe, _count_slots(runner), start_seconds)


def _count_slots(runner: BatchRunner) -> int:
    try:
        workers = runner.client.get("/v1/workers")["data"]
    except ConfigurationError:
        return ASSUMED_SLOTS
    return sum(w["slots"] for w in workers if runner.model in (None, w["model"])) or ASSUMED_SLOTS


def _describe(estimate: WorkEstimate, unit: str) -> Iterator[str]:
    sample, tried, usage = estimate.sample, estimate.tried, estimate.usage
    distinct = f" ({sample.num_items:,} distinct)" * (sample.num_items < sample.num_rows)
    rough = ", which is too few for more than a rough guess" * (
        len(tried) < min(ROUGH_SAMPLE, sample.num_items)
    )
    yield f"Estimate for {sample.num_rows:,} {unit}{distinct}, from {len(tried):,} of them{rough}:"
    start = format_duration(estimate.start_seconds)
    yield f"  Time:     {format_duration(estimate.seconds)}, of which {start} is to start"
    yield f"  Tokens:   {usage.prompt:,} in, {usage.answer:,} out"
    failed = [(item.rows, result.failure) for item, result in tried if result.failure]

    def share(row_counts: Iterable[int]) -> str:
        return f"{sum(row_counts) / sum(item.rows for item, _ in tried):.1%} of the {unit}"

    yield f"  Too long: {share(rows for rows, failure in failed if failure.is_too_long)}"
    yield f"  Cut off:  {share(rows for rows, failure in failed if failure.is_cut_off)}"
    if others := [(rows, f) for rows, f in failed if not (f.is_too_long or f.is_cut_off)]:
        example = one_line(str(others[0][1]))
        yield f"  Failed:   {share(rows for rows, _ in others)}, such as with {example}"
