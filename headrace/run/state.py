"""The state folder, kept beside the output file, from which an interrupted run resumes."""

import contextlib
import fcntl
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from jobs.model.errors import ConfigurationError


class RunState:
    def __init__(self, output: Path, task: dict[str, str | None]) -> None:
        """Lock the output's state folder, and load the state of an unfinished run if there is one.

        `task` holds the input's digest and the options that identify the run. An unfinished run
        with a different `task` is an error.
        """
        self.folder = output.with_name(f"{output.name}.headrace")
        self._file = self.folder / "run.json"
        self.folder.mkdir(mode=0o700, exist_ok=True)
        try:
            # The descriptor is never closed, so the lock is held until the process exits.
            fcntl.flock(os.open(self.folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigurationError(f"Another run is writing to {output}") from None
        self.is_resumed = self._file.exists()
        if self.is_resumed:
            self._state = json.loads(self._file.read_bytes())
        else:
            self._state = {"task": task, "key": secrets.token_hex(16), "batch_id": None}
        if changed := [name for name in task if self._state["task"].get(name) != task[name]]:
            raise ConfigurationError(
                f"An unfinished run with another {' and '.join(changed)} writes to {output}; "
                f"choose another --output, or delete {self.folder} to drop that run"
            )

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

    def remove(self) -> None:
        # The state file goes first, so that a folder left half deleted by a kill is not resumed.
        self._file.unlink(missing_ok=True)
        shutil.rmtree(self.folder)

    def _save(self) -> None:
        with atomic_write(self._file, self.folder) as file:
            file.write(json.dumps(self._state).encode())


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
