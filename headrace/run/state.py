"""The state folder, kept beside the output file, from which an interrupted run resumes."""

import contextlib
import fcntl
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from jobs.model.errors import ConfigurationError


class RunState:
    def __init__(self, folder: Path, task: dict[str, str | None]) -> None:
        """Load the state of an unfinished run if there is one, which may have another task."""
        self.folder, self._file = folder, folder / "run.json"
        self.is_resumed = self._file.exists()
        self.has_results = False  # This is set once a request has succeeded in this process.
        # `remove` leaves these files, which hold what a later run can use.
        self.kept_files: list[Path] = []
        if self.is_resumed:
            self._state = json.loads(self._file.read_bytes())
        else:
            self._state = {"task": task, "key": secrets.token_hex(16), "batch_id": None}
        self.changed = [name for name in task if self._state["task"].get(name) != task[name]]

    def idempotency_key(self) -> str:
        """Return the idempotency key for the upload and the batch, saved so a retry reuses it."""
        self._save()
        return str(self._state["key"])

    @property
    def batch_id(self) -> str | None:
        return str(self._state["batch_id"] or "") or None

    @batch_id.setter
    def batch_id(self, batch_id: str) -> None:
        self._state["batch_id"] = batch_id
        self._save()

    @property
    def file_id(self) -> str | None:
        return str(self._state.get("file_id") or "") or None

    @file_id.setter
    def file_id(self, file_id: str) -> None:
        self._state["file_id"] = file_id
        self._save()

    def forget_batch(self) -> None:
        """Make way for the run's next batch."""
        self._state |= {"key": secrets.token_hex(16), "file_id": None, "batch_id": None}
        self._save()

    def remove(self) -> None:
        # The state file goes first, so that a folder left half deleted by a kill is not resumed.
        self._file.unlink(missing_ok=True)
        if self.kept_files:
            for file in set(filter(Path.is_file, self.folder.iterdir())) - set(self.kept_files):
                file.unlink()
        else:
            shutil.rmtree(self.folder)

    def _save(self) -> None:
        with atomic_write(self._file, self.folder) as file:
            file.write(json.dumps(self._state).encode())


@contextlib.contextmanager
def open_state(output: Path, task: dict[str, str | None]) -> Iterator[RunState]:
    """Lock an output's state folder, and yield its state.

    `task` holds the input's digest and the options that identify the run. An unfinished run with a
    different `task` is an error.
    """
    folder = output.with_name(f"{output.name}.headrace")
    folder.mkdir(mode=0o700, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigurationError(f"Another run is writing to {output}") from None
        if (state := RunState(folder, task)).changed:
            raise ConfigurationError(
                f"An unfinished run with another {' and '.join(state.changed)} writes to {output}; "
                f"choose another --output, or delete {folder} to drop that run"
            )
        yield state
    finally:
        os.close(lock)


@contextlib.contextmanager
def temporary_state() -> Iterator[RunState]:
    """Yield the state of a run that writes no output, and so cannot be resumed."""
    with tempfile.TemporaryDirectory() as folder:
        yield RunState(Path(folder), {})


def check_output(output: Path, source: os.stat_result) -> None:
    if output.exists() and (not output.is_file() or os.path.samestat(output.stat(), source)):
        raise ConfigurationError("--output should be a plain file, and not the input")


@contextlib.contextmanager
def atomic_write(target: Path, scratch: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file in `scratch`, which replaces `target` once it is fully written."""
    temporary = scratch / "draft"
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        # A draft that has filled the disk would otherwise keep it full.
        temporary.unlink(missing_ok=True)
