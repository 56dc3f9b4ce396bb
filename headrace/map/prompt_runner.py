"""Runs a store's pending prompts, in as many batches as they need, and stores the results.

A prompt that can be mended stays pending for a later batch. If a request holds several rows and
fails, they are tried in smaller groups. With `--truncate`, a row that is too long is shortened.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any

from headrace.client import TooLargeError
from headrace.console import num_cut_off
from headrace.map.prompt_store import PromptStore, StoredPrompt
from headrace.map.tasks import EmbeddingTask, RowTask
from headrace.run.batch_runner import BatchInput, BatchLostError, BatchRunner
from headrace.run.display import print_status
from headrace.run.lines import RequestFailure, ResultLine, request_line
from jobs.model.batch import BatchStatus
from jobs.model.errors import ConfigurationError
from jobs.model.job import Json
from jobs.model.limits import Limits
from jobs.model.usage import Usage

# A request takes no more rows once it has this much text.
MAX_GROUP_CHARACTERS = 2**16
# The rows of a request that has failed are tried in groups that are this many times smaller.
SPLIT_FACTOR = 8
# Each truncation keeps this share of a row's longest cell, down to the least that is worth reading.
KEPT_SHARE, MIN_CHARACTERS = 0.75, 16


@dataclass
class PromptRunner:
    task: RowTask
    store: PromptStore
    limits: Limits
    truncates: bool
    max_tokens: int | None
    image_url: Callable[[str], str] = str

    def __post_init__(self) -> None:
        self._names = self.task.names
        self.input_tokens = self.output_tokens = 0
        self._context_length: int | None = None

    def run(self, runner: BatchRunner, show: Callable[[Json], None]) -> None:
        """Return once no prompt is pending, or someone has cancelled a batch."""
        extras = self._extra_fields(runner)
        runner.state.has_results |= self.store.counts["completed"] > 0
        while next(self.store.pending(), None):
            with tempfile.TemporaryFile(dir=runner.state.folder) as file:
                lines, rows = self._write_batch(file, extras)
                if not lines:
                    continue
                batch = self._run_batch(
                    runner, file, partial(_show_rows, show, dict(self.store.counts), rows)
                )
            runner.state.forget_batch()
            if batch and batch["status"] == BatchStatus.FAILED:
                self._lower_request_limit(batch["errors"]["data"][0], lines)
            elif batch and batch["status"] != BatchStatus.COMPLETED:
                return

    def _extra_fields(self, runner: BatchRunner) -> Json:
        """Headrace's own engine can truncate a text to embed at exactly the model's length."""
        if not (self.truncates and isinstance(self.task, EmbeddingTask)):
            return {}
        return {} if runner.model in runner.client.catalog().upstream else {"truncate": True}

    def _write_batch(self, file: IO[bytes], extras: Json) -> tuple[int, int]:
        """Write as many pending prompts as a batch takes. Count its lines, and the rows in them."""
        limits, unsent, rows, lines = self.limits, list[ResultLine](), 0, 0
        most = min(limits.max_request_bytes, limits.max_file_bytes)
        for group in self._groups():
            # The id names the try and the prompts, so a resumed run stores each result just once.
            custom_id = " ".join(map(str, [group[0].tries, *(prompt.id for prompt in group)]))
            try:
                body = self.task.body(list(map(self._cells, group)), self.image_url) | extras
                if len(line := request_line(f'"{custom_id}"', body)) > most:
                    message = f"The request has over {most:,} bytes (--max-request-bytes)."
                    raise RequestFailure("request_too_large", message)
            except RequestFailure as failure:
                unsent.append(ResultLine(custom_id, None, failure.with_traceback(None)))
                continue
            if (
                lines == limits.max_batch_requests
                or file.tell() + len(line) > limits.max_file_bytes
            ):
                break
            file.write(line)
            rows, lines = rows + sum(prompt.rows for prompt in group), lines + 1
        with self.store.transaction():
            for result in unsent:
                self._store_result(result)
        return lines, rows

    def _groups(self) -> Iterator[list[StoredPrompt]]:
        group, size = list[StoredPrompt](), 0
        for prompt in self.store.pending():
            most = self.task.rows_per_request // SPLIT_FACTOR**prompt.tries
            size += (length := sum(map(len, prompt.cells)))
            is_full = len(group) >= most or size > MAX_GROUP_CHARACTERS
            if group and (is_full or prompt.tries != group[0].tries):
                yield group
                group, size = [], length
            group.append(prompt)
        if group:
            yield group

    def _cells(self, prompt: StoredPrompt) -> dict[str, str]:
        cells, images = zip(self._names, prompt.cells, strict=True), self.task.images
        return {name: c if name in images else c[: prompt.max_characters] for name, c in cells}

    def _run_batch(
        self, runner: BatchRunner, file: IO[bytes], show: Callable[[Json], None]
    ) -> Json | None:
        """Return the ended batch, or None if its prompts are to be sent again."""

        def collect(batch: Json) -> None:
            if self.truncates and num_cut_off(batch) and not self._context_length:
                self._context_length = runner.client.context_length(str(runner.model))
            with self.store.transaction():
                for line in runner.result_lines(batch):
                    self._store_result(ResultLine.parse(line))
                self.store.add_weights(batch.get("fingerprints", []))
            self.input_tokens += batch["usage"]["input_tokens"]
            self.output_tokens += batch["usage"]["output_tokens"]

        size = file.tell()
        try:
            return runner.run(BatchInput("map.jsonl", file, self.task.endpoint), show, collect)
        except TooLargeError:
            self.limits = replace(self.limits, max_file_bytes=size // 2)
        except BatchLostError:
            print_status("The service no longer has this run's last batch, which will run again.")
        return None

    def _lower_request_limit(self, error: Json, lines: int) -> None:
        if error["code"] != "too_many_requests":
            advice = " Give this command the same limit." * (error["code"] == "line_too_long")
            raise ConfigurationError(f"The service refuses the rows: {error['message']}{advice}")
        self.limits = replace(self.limits, max_batch_requests=max(lines // 2, 1))

    def _store_result(self, line: ResultLine) -> None:
        tries, *ids = map(int, line.custom_id.split())
        usage = Usage.of(line.result)
        if len(ids) > 1:
            usage = Usage(*(count // len(ids) for count in usage))
        try:
            for prompt_id, values in zip(ids, self._read(line, len(ids)), strict=True):
                self.store.succeed(prompt_id, tries, values, usage)
        except RequestFailure as failure:
            # None is pending if the run was killed after it had stored this batch.
            for prompt in filter(None, (self.store.find_pending(each, tries) for each in ids)):
                self._store_failure(prompt, failure, usage, is_alone=len(ids) == 1)

    def _read(self, line: ResultLine, num_rows: int) -> list[list[Any]]:
        if line.failure:
            raise line.failure
        with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
            if len(answers := self.task.read(line.result or {})) == num_rows:
                return answers
        raise RequestFailure("invalid_result", "The result does not have the expected form.")

    def _store_failure(
        self, prompt: StoredPrompt, failure: RequestFailure, usage: Usage, *, is_alone: bool
    ) -> None:
        texts = (cell for name, cell in self._cells(prompt).items() if name not in self.task.images)
        shorter = int(KEPT_SHARE * max(map(len, texts), default=0))
        if not is_alone:
            self.store.try_again(prompt, prompt.max_characters)
        elif self.truncates and shorter >= MIN_CHARACTERS and self._lacks_room(failure, usage):
            self.store.try_again(prompt, shorter)
        else:
            self.store.fail(prompt, failure, usage)

    def _lacks_room(self, failure: RequestFailure, usage: Usage) -> bool:
        """Say whether the prompt did not fit the context, or left too little of it to answer."""
        if not (failure.is_cut_off and (context := self._context_length)):
            return failure.is_too_long
        # The answer gets its --max-tokens, or else a quarter of the context, and at most half.
        room = min(self.max_tokens or context // 4, context // 2)
        return usage.total >= context and usage.answer < room


def _show_rows(show: Callable[[Json], None], before: Json, rows: int, lines: Json) -> None:
    """Turn the counts of a batch's lines, which answer this many rows, into the table's."""
    rows_per_line = rows / max(lines["total"], 1)
    show(before | {n: before[n] + int(lines[n] * rows_per_line) for n in ("completed", "failed")})
