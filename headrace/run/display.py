"""What a run shows, all on standard error."""

import sys
import time
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from jobs.model.job import Json

LOG_SECONDS = 30  # between lines, where there is no terminal


class ProgressBar:
    def __init__(self) -> None:
        self._bar = Progress(
            BarColumn(bar_width=24),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            auto_refresh=False,  # drawing would take time from the engine
            transient=True,
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task("", total=None)
        self._first: tuple[float, int] | None = None  # when and where it was last seen not to move
        self._has_moved = False
        self._log_at = time.monotonic() + LOG_SECONDS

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
        text = f"{ended:,} of {total:,} lines, {counts['failed']:,} failed"
        # The rate counts from the first new result, so neither loading nor resuming bends it.
        if self._first is None or (not self._has_moved and ended != self._first[1]):
            self._first, self._has_moved = (now, ended), self._first is not None
        elif ended > self._first[1]:
            rate = (ended - self._first[1]) / (now - self._first[0])
            text += f", {rate:,.1f}/s, {timedelta(seconds=round((total - ended) / rate))} left"
        # Until it has moved, a model's download may be drawing.
        if self._has_moved and not self._bar.disable:
            self._bar.start()
            self._bar.update(
                self._task, total=total, completed=ended, description=text, refresh=True
            )
        elif now >= self._log_at:
            say(text)
            self._log_at = now + LOG_SECONDS


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def say_faults(file: Path, faults: Iterable[Json]) -> None:
    for fault in faults:
        message = "".join(c if c.isprintable() else repr(c)[1:-1] for c in fault["message"])
        say(f"{file}:{fault['line']}: {message}" if fault["line"] else f"{file}: {message}")


def say_summary(batch: Json, output: Path, seconds: float) -> None:
    counts, usage = batch["request_counts"], batch["usage"]
    say(
        f"{counts['completed']:,} of {counts['total']:,} lines succeeded and {counts['failed']:,} "
        f"failed; {usage['input_tokens']:,} tokens in, {usage['output_tokens']:,} out; "
        f"{timedelta(seconds=round(seconds))}. Wrote {output}"
    )
    if counts["failed"]:
        say('Each line that failed has its cause under "error".')
