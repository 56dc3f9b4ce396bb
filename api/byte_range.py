"""Reads the `Range` header of a download, as RFC 9110 defines it."""

import re

ONE_RANGE = re.compile(r"bytes=\s*([0-9]{0,100})-([0-9]{0,100})", re.IGNORECASE)


class UnsatisfiableRange(Exception):
    """The range is well formed, but has none of the file's bytes."""


def requested_span(header: str, size: int) -> range | None:
    """Return the positions that the header asks for, or None if the whole file should be sent.

    A server may ignore the header, and does so here if it is malformed or has several ranges.
    """
    if not (match := ONE_RANGE.fullmatch(header)) or not any(match.groups()):
        return None
    first, last = (int(digits) if digits else None for digits in match.groups())
    if first is None:
        span = range(max(0, size - int(match[2])), size)
    elif last is None or last >= first:
        span = range(size)[first : None if last is None else last + 1]
    else:
        return None
    if not span:
        raise UnsatisfiableRange
    return span
