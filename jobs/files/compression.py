"""Recognises, checks and expands a batch file that is compressed with gzip."""

import gzip
import io
import zlib
from collections.abc import Iterator
from functools import partial
from typing import IO, Any, NamedTuple

from jobs.model.errors import Refusal
from jobs.model.limits import Limits

BUFFER_BYTES = 2**18
# Expanding 8 GiB takes half a minute, so a file is also judged by its start. Only long runs of a
# few bytes compress as well as this ratio: lines that share a whole prompt stay below it.
BOMB_RATIO = 250
SAMPLE_BYTES = 2**28


class Expansion(NamedTuple):
    size: int
    min_lines: int


def is_gzip(start: bytes) -> bool:
    return start.startswith(b"\x1f\x8b")


def expand(compressed: IO[bytes]) -> IO[bytes]:
    """Return the content of all of a gzip file's members. Closing it leaves `compressed` open."""
    members: Any = gzip.GzipFile(fileobj=compressed, mode="rb")
    # The outer buffer makes `readline` and `tell` much cheaper than gzip's own.
    return io.BufferedReader(members, BUFFER_BYTES)


def check_gzip(compressed: IO[bytes], compressed_size: int, limits: Limits) -> Expansion:
    """Return what the file expands to. Raise Refusal if it is damaged, or passes a limit.

    This parses nothing, holds one line at a time, and stops at the first limit that is passed.
    """
    size = requests = 0
    try:
        for size, requests in _checked_sizes(expand(compressed), limits):  # noqa: B007
            if size >= SAMPLE_BYTES:
                _check_ratio(size / compressed.tell(), compressed_size, limits)
    except EOFError:
        raise _damaged("is truncated") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise _damaged(f"is corrupt ({error})") from None
    return Expansion(size, requests)


def _checked_sizes(file: IO[bytes], limits: Limits) -> Iterator[tuple[int, int]]:
    """Check each line against the limits, and yield the bytes and requests read so far."""
    max_line_bytes, max_lines = limits.max_request_bytes, limits.max_lines
    read_line = partial(file.readline, max_line_bytes + len(b"\r\n"))
    size = requests = 0
    for number, line in enumerate(iter(read_line, b""), 1):
        size += len(line)
        requests += line.endswith((b"}\n", b"}\r\n"))
        if size > limits.max_file_bytes:
            excess = f"more than {limits.max_file_bytes:,} bytes (--max-file-bytes)"
            raise _too_large("file_too_large", excess)
        if len(line) > max_line_bytes and len(line.rstrip(b"\r\n")) > max_line_bytes:
            excess = f"more than {max_line_bytes:,} bytes on line {number} (--max-request-bytes)"
            raise _too_large("line_too_long", excess)
        if requests > limits.max_batch_requests or number > max_lines:
            excess = f"more than {limits.max_batch_requests:,} lines (--max-batch-requests)"
            raise _too_large("too_many_requests", excess)
        yield size, requests


def _check_ratio(ratio: float, compressed_size: int, limits: Limits) -> None:
    if ratio > BOMB_RATIO and ratio * compressed_size > limits.max_file_bytes:
        excess = (
            f"{ratio:,.0f} times its size so far, and at that rate to more than "
            f"{limits.max_file_bytes:,} bytes (--max-file-bytes)"
        )
        raise _too_large("file_too_large", excess)


def _damaged(how: str) -> Refusal:
    message = f"The gzip file {how}. Copy or compress it again."
    return Refusal(message, code="invalid_gzip", param="file")


def _too_large(code: str, excess: str) -> Refusal:
    return Refusal(f"The gzip file expands to {excess}.", code=code, param="file", status=413)
