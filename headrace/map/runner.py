"""The steps of `headrace map`."""

import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gpu_worker.runtime.upstream.source import parse_model
from headrace.client import ServiceClient
from headrace.console import format_weights, one_line
from headrace.inference_options import InferenceOptions
from headrace.map.image_cells import ImageCells
from headrace.map.mapped_table import MappedTable
from headrace.map.options import OutputOptions, TableOptions, TaskOptions
from headrace.map.prompt_runner import PromptRunner
from headrace.map.prompt_store import FILE_NAME, PromptStore, open_store
from headrace.map.report import MAX_SHOWN_ROWS, RowSummary, advice_on, print_rows
from headrace.map.tasks import EmbeddingTask, RowTask
from headrace.options import DEFAULT_EMBEDDER, DEFAULT_MODEL, DEFAULT_VISION_MODEL, RunOptions
from headrace.run.batch_runner import BatchRunner
from headrace.run.display import ProgressBar, format_duration, print_status
from headrace.run.estimate import ItemResult, print_estimate
from headrace.run.exit_status import ExitStatus
from headrace.run.host import RunHost, naming_a_full_disk
from headrace.run.input_file import open_input
from headrace.run.sampling import WorkItem
from headrace.run.state import RunState, atomic_write, check_output, open_state, temporary_state
from headrace.tables.reading import ReadOptions, open_table
from headrace.tables.writing import ExtendedBlocks, check_columns, check_format, write_table
from jobs.model.bodies import BODIES
from jobs.model.errors import ConfigurationError, Refusal
from jobs.model.estimate import ATTACHMENT_TOKENS, text_for_attachment
from jobs.model.limits import Limits


def map_table(
    path: Path,
    wanted: OutputOptions,
    asked: TaskOptions,
    reading: TableOptions,
    target: RunOptions,
    inference: InferenceOptions,
    limits: Limits,
) -> ExitStatus:
    started, task, output = time.monotonic(), _checked_task(asked), wanted.output
    if output:
        check_format(output.name)
    folder = output.resolve().parent if output else Path(tempfile.gettempdir())
    if not folder.is_dir():
        raise ConfigurationError(f"There is no folder {folder} for --output")
    with naming_a_full_disk(folder), contextlib.ExitStack() as opened:
        # A table may be larger than the limit of a batch's file, since it becomes several.
        file = opened.enter_context(open_input(path, Limits(max_file_bytes=sys.maxsize), folder))
        options = ReadOptions(task.names, wanted.limit, reading.sheet, reading.encoding)
        table = opened.enter_context(open_table(file.name, file.expanded(), options, folder))
        for note in table.notes:
            print_status(f"{file.name}: {note}")
        images = ImageCells(path.resolve().parent)
        mapped = MappedTable(
            table, task, asked.column_prefix, images, is_sampled=asked.temperature > 0
        )
        if output:
            check_output(output, file.origin)
            check_columns(output.name, table)
        model = target.only_model or _default_model(task, target)
        target = replace(target, model=[model])
        sources = [] if target.url else [parse_model(model)]
        run = TableRun(mapped, wanted, asked, RunHost(target, sources, inference, limits), started)
        if wanted.estimate:
            return run.estimate()
        if not output:
            return run.run(opened.enter_context(temporary_state()))
        # An unfinished run is resumed only if all of these are the same.
        rows = {
            "input": f"{file.digest()} {reading.sheet} {reading.encoding}",
            "--limit": str(wanted.limit),
        }
        identity = {**rows, "prompt": run.question, **run.host.identity}
        return run.run(opened.enter_context(open_state(output.resolve(), identity)))


def _default_model(task: RowTask, target: RunOptions) -> str:
    """Name the model, so that answers are not reused after a service has changed its default."""
    if not target.url:
        if task.images:
            return DEFAULT_VISION_MODEL
        return DEFAULT_EMBEDDER if isinstance(task, EmbeddingTask) else DEFAULT_MODEL
    catalog = ServiceClient(target.url, target.api_key).catalog()
    if not (model := catalog.default_for(task.endpoint)):
        raise ConfigurationError(
            f"Choose one of the service's models with --model: {catalog.names}"
        )
    return model


def _checked_task(asked: TaskOptions) -> RowTask:
    task = asked.task()
    if not task.names:
        raise ConfigurationError("The template names no column. Write {name} for each that it uses")
    try:
        BODIES[task.endpoint].read(task.body([dict.fromkeys(task.names, "")]))
    except Refusal as refusal:
        raise ConfigurationError(refusal.message) from None
    return task


@dataclass
class TableRun:
    mapped: MappedTable
    wanted: OutputOptions
    asked: TaskOptions
    host: RunHost
    started: float

    @property
    def question(self) -> str:
        """Describe what is asked of a row. A whole answer stays right under another token limit."""
        task = self.mapped.task
        body = task.body([{name: f"\0{number}" for number, name in enumerate(task.names)}])
        return json.dumps({name: value for name, value in body.items() if name != "max_tokens"})

    def run(self, state: RunState) -> ExitStatus:
        output, limit, path = self.wanted.output, self.wanted.limit, state.folder / FILE_NAME
        # The answers that an earlier run has left are kept until a whole table has succeeded.
        state.kept_files = [path] if path.exists() else []
        with self._loaded_store(path, is_resumed=state.is_resumed) as store:
            self._announce(store.counts, state)
            prompts = self._prompt_runner(store)
            if next(store.pending(), None):
                with ProgressBar("rows") as bar:
                    self.host.execute(state, partial(prompts.run, show=bar.show))
            summary, weights = self._write(store, state.folder), store.weights()
            if limit:
                print_rows(self.mapped, store, MAX_SHOWN_ROWS if output else None)
        failed, total = summary.num_failed, summary.num_rows
        if 0 < failed < total:
            state.kept_files = [path]
        elif not (failed or limit):
            state.kept_files = []
        state.remove()
        print_status(
            f"{total - failed:,} of {total:,} rows succeeded and {failed:,} failed; "
            f"{prompts.input_tokens:,} tokens in, {prompts.output_tokens:,} out; "
            f"{format_duration(time.monotonic() - self.started)}."
            + (f" Wrote {output}" if output else "")
        )
        for line in (*summary.details(), *format_weights(weights)):
            print_status(line)
        if failed and output:
            print_status(
                f"Each row that failed has its cause under {self.mapped.added[-1].name!r}. "
                f"The same command tries only those rows again{summary.remedies()}."
            )
        return ExitStatus.SOME_FAILED if failed else ExitStatus.ALL_SUCCEEDED

    def estimate(self) -> ExitStatus:
        with (
            tempfile.TemporaryDirectory() as folder,
            self._loaded_store(Path(folder, FILE_NAME), is_resumed=False) as store,
        ):
            workload = TableWorkload(self.mapped.task, store, self._prompt_runner)
            return print_estimate(workload, self.host, self.started)

    @contextlib.contextmanager
    def _loaded_store(self, path: Path, *, is_resumed: bool) -> Iterator[PromptStore]:
        recipe = json.dumps([self.question, self.host.target.only_model, self.host.target.url])
        with open_store(path, recipe) as store:
            self.mapped.load_into(store, is_resumed=is_resumed)
            for line in advice_on(self.mapped):
                print_status(one_line(line))
            yield store

    def _prompt_runner(self, store: PromptStore) -> PromptRunner:
        task, asked = self.mapped.task, self.asked
        return PromptRunner(
            task, store, self.host.limits, asked.truncate, asked.max_tokens, self.mapped.images.url
        )

    def _announce(self, counts: dict[str, int], state: RunState) -> None:
        output, done, total = self.wanted.output, counts["completed"], counts["total"]
        if done and not state.is_resumed:
            print_status(f"{done:,} of {total:,} rows keep their answers from the last run.")
        if output and output.exists():
            rows = f" with {total:,} rows" if self.wanted.limit else ""
            again = "" if state.is_resumed or done or rows else "Every row will run again. "
            print_status(f"{output} already exists. {again}It will be replaced{rows} at the end.")

    def _write(self, store: PromptStore, scratch: Path) -> RowSummary:
        mapped, output, summary = self.mapped, self.wanted.output, RowSummary()

        def blocks() -> ExtendedBlocks:
            for block, answers in mapped.answered_blocks(store):
                summary.add(answers)
                yield block, mapped.new_values(answers)

        if output:
            with atomic_write(output.resolve(), scratch) as file:
                write_table(output.name, file, mapped.table, mapped.added, blocks())
        else:
            for _, answers in mapped.answered_blocks(store):
                summary.add(answers)
        return summary


@dataclass
class TableWorkload:
    """The distinct prompts of a table, for `--estimate`."""

    task: RowTask
    store: PromptStore
    prompt_runner: Callable[[PromptStore], PromptRunner]
    unit: str = "rows"

    def items(self) -> Iterator[WorkItem]:
        names = self.task.names
        for prompt in self.store.pending():
            cells = dict(zip(names, prompt.cells, strict=True))
            # An image is far more work than its path, and rows that have the same one share it.
            images = (
                text_for_attachment(cells[name].ljust(ATTACHMENT_TOKENS))
                for name in self.task.images
            )
            text = "".join(images) + self.task.text(cells)
            yield WorkItem(text, prompt.cells, prompt.rows)

    def run(self, runner: BatchRunner, items: list[WorkItem]) -> list[ItemResult]:
        with open_store(Path(":memory:"), "") as store:
            entries = [store.entry(item.payload, number) for number, item in enumerate(items)]
            store.load(entries, is_resumed=False)
            self.prompt_runner(store).run(runner, lambda _: None)
            failures = (answer.failure for answer in store.answers(entries))
            return list(map(ItemResult, store.usages(), failures))
