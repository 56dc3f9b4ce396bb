"""The input of `headrace run`, which is a file or a pipe, and is plain or gzip."""

import contextlib
import hashlib
import os
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from jobs.files.compression import BUFFER_BYTES, expand, is_gzip
from jobs.ingest.parser import BatchLine, read_lines
from jobs.model.errors import ConfigurationError
from jobs.model.limits import Limits

STANDARD_INPUT = Path("-")


@dataclass(frozen=True)
class InputFile:
    """An open input that can be read several times."""

    name: str
    raw: IO[bytes]
    origin: os.stat_result  # This identifies what was opened, of which `raw` may be a copy.

    @property
    def is_gzip(self) -> bool:
        return is_gzip(self.as_given().read(2))

    def as_given(self) -> IO[bytes]:
        self.raw.seek(0)
        return self.raw

    def expanded(self) -> IO[bytes]:
        return expand(self.as_given()) if self.is_gzip else self.as_given()

    def lines(self, limits: Limits) -> Iterator[BatchLine]:
        """Yield the requests of a file that has passed its precheck."""
        return (n for n in read_lines(self.expanded(), limits) if isinstance(n, BatchLine))

    def digest(self) -> str:
        """Hash the lines, so that the result does not depend on how they were compressed."""
        content: Any = self.expanded()
        return hashlib.file_digest(content, "sha256").hexdigest()


@contextlib.contextmanager
def open_input(path: Path, limits: Limits, scratch: Path | None = None) -> Iterator[InputFile]:
    """Open a file, or copy a pipe into a nameless file in `scratch`, which no crash can leave."""
    is_stdin = path == STANDARD_INPUT
    name = "stdin" if is_stdin else str(path)
    with contextlib.ExitStack() as opened:
        try:
            file = opened.enter_context(open(0 if is_stdin else path, "rb", closefd=not is_stdin))
        except OSError as error:
            raise ConfigurationError(f"Cannot read {name}: {error.strerror}") from error
        origin = os.fstat(file.fileno())
        if file.isatty():
            raise ConfigurationError(f"{name} is a terminal; pipe a batch file into it")
        if is_stdin or stat.S_ISFIFO(origin.st_mode):
            try:
                copy = opened.enter_context(tempfile.TemporaryFile(dir=scratch))
            except OSError as error:
                message = f"Cannot keep a copy of {name} in {scratch or 'TMPDIR'}: {error.strerror}"
                raise ConfigurationError(message) from error
            while data := file.read(BUFFER_BYTES):
                copy.write(data)
                _check_size(name, copy.tell(), limits)
            yield InputFile(name, copy, origin)
        elif stat.S_ISREG(origin.st_mode):
            _check_size(name, origin.st_size, limits)
            yield InputFile(name, file, origin)
        else:
            raise ConfigurationError(f"{name} is not a plain file or a pipe")


def _check_size(name: str, size: int, limits: Limits) -> None:
    if size > limits.max_file_bytes:
        raise ConfigurationError(
            f"{name} is larger than {limits.max_file_bytes:,} bytes (--max-file-bytes)"
        )
