"""Tells a slow load from a hung one, by watching the engine's process for signs of progress.

CPU time is no such sign, because a process that waits for a stuck GPU spins.
"""

import contextlib
import resource
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

SAMPLE_SECONDS = 0.25
# Even a hung process has a few page faults, so they are counted in groups.
FAULTS_PER_SIGN = 256


class LoadProgress:
    """Within a `with` block, a thread calls `report` whenever there has been progress."""

    def __init__(self, report: Callable[[], None], download_folders: Sequence[Path] = ()) -> None:
        self._report, self._download_folders = report, download_folders
        self._steps = 0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def note_step(self) -> None:
        self._steps += 1

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()

    def _watch(self) -> None:
        reported = None
        while not self._stopping.is_set():
            # The folders are watched, and not this process's own download, because the engine of
            # another GPU may be fetching the files while this one waits for its lock.
            downloaded = sum(map(_size_of, self._download_folders))
            if (signs := (self._steps, len(sys.modules), _page_faults(), downloaded)) != reported:
                self._report()
                reported = signs
            self._stopping.wait(SAMPLE_SECONDS)


def _page_faults() -> int:
    """Reading mapped weights, filling memory and running a kernel compiler all cause these."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_minflt + usage.ru_majflt for usage in usages) // FAULTS_PER_SIGN


def _size_of(folder: Path) -> int:
    size = 0
    for file in folder.glob("*"):
        # A file is renamed when its download ends.
        with contextlib.suppress(OSError):
            size += file.stat().st_size
    return size
