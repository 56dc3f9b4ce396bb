"""The folder beside the output that lets the same command resume."""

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


class Bookmark:
    def __init__(self, output: Path, task: dict[str, str | None]) -> None:
        """`task` is all that must be the same for a run to be the same one."""
        self.folder = output.with_name(f"{output.name}.headrace")
        self._file = self.folder / "run.json"
        self.folder.mkdir(mode=0o700, exist_ok=True)
        try:  # the lock lasts as long as the process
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

    def key(self) -> str:
        """The Idempotency-Key of its upload and its batch, on disk before either is sent."""
        self._save()
        return str(self._state["key"])

    @property
    def batch_id(self) -> str | None:
        return str(self._state["batch_id"] or "") or None

    @batch_id.setter
    def batch_id(self, batch_id: str) -> None:
        self._state["batch_id"] = batch_id
        self._save()

    def remove(self) -> None:
        self._file.unlink(missing_ok=True)  # first, so that what a kill leaves is not resumed
        shutil.rmtree(self.folder)

    def _save(self) -> None:
        with replacing(self._file, self.folder) as file:
            file.write(json.dumps(self._state).encode())


@contextlib.contextmanager
def replacing(target: Path, scratch: Path) -> Iterator[IO[bytes]]:
    """The target is never seen half written."""
    draft = scratch / "draft"
    with draft.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    draft.replace(target)
