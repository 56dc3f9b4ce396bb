"""The progress bar and the messages of `run` and `map`, which all go to standard error."""

import sys
import time
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from headrace.console import format_counts, format_problems, format_weights, num_cut_off, one_line
from jobs.model.job import Json

# While no progress bar is drawn, as without a terminal, a line of progress is printed this often.
LOG_INTERVAL_SECONDS = 30


class ProgressBar:
    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._bar = Progress(
            BarColumn(bar_width=24),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            # Redrawing in the background would take CPU time from the engine.
            auto_refresh=False,
            transient=True,
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task("", total=None)
        # The rate is measured from this time and this count of ended lines.
        self._baseline: tuple[float, int] | None = None
        self._has_advanced = False
        self._log_at = time.monotonic() + LOG_INTERVAL_SECONDS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, counts: Json) -> None:
        now = time.monotonic()
        total, ended = counts["total"], counts["completed"] + counts["failed"]
        if not total:
            return
        text = f"{ended:,} of {total:,} {self._unit}, {counts['failed']:,} failed"
        # The rate starts at the first new result, so model loading and resuming do not skew it.
        if self._baseline is None:
            self._baseline = (now, ended)
        elif not self._has_advanced and ended != self._baseline[1]:
            self._baseline, self._has_advanced = (now, ended), True
        elif ended > self._baseline[1]:
            rate = (ended - self._baseline[1]) / (now - self._baseline[0])
            text += f", {rate:,.1f}/s, {format_duration((total - ended) / rate)} left"
        # Draw the bar only after the first new result. Until then a model download may draw a bar.
        if self._has_advanced and not self._bar.disable:
            self._bar.start()
            self._bar.update(
                self._task, total=total, completed=ended, description=text, refresh=True
            )
        elif now >= self._log_at:
            print_status(text)
            self._log_at = now + LOG_INTERVAL_SECONDS


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def print_status(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def print_errors(file: str, errors: Iterable[Json]) -> None:
    for error in errors:
        message = one_line(error["message"])
        print_status(
            f"{file}:{error['line']}: {message}" if error["line"] else f"{file}: {message}"
        )


def print_summary(batch: Json, output: Path, seconds: float, *, is_retry: bool) -> None:
    counts, usage, cut_off = batch["request_counts"], batch["usage"], num_cut_off(batch)
    caveat = f", with {cut_off:,} of the answers cut off" if cut_off else ""
    lines = f"{counts['completed']:,} of {counts['total']:,} lines succeeded"
    lines += f" and {counts['failed']:,} failed"
    if batch["status"] != "completed":
        lines = f"The batch is {batch['status']}: {format_counts(batch)}"
    print_status(
        f"{lines}{caveat}; {usage['input_tokens']:,} tokens in, "
        f"{usage['output_tokens']:,} out; {format_duration(seconds)}. Wrote {output}"
    )
    for line in format_problems(batch):
        print_status(f"  {line}")
    for line in format_weights(batch.get("fingerprints", [])):
        print_status(line)
    if counts["failed"]:
        kept = ", unless it had a cut-off answer, which it keeps" if is_retry else ""
        print_status(f'Each line that failed has its cause under "error"{kept}.')
    if cut_off:
        print_status(
            "To run the cut-off lines again with a larger limit, repeat the command with "
            "--retry-max-tokens N."
        )
