"""Parses users' JSON, and refuses values that `json` allows but the service cannot handle."""

import json
import math
import re
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from jobs.model.errors import Refusal
from jobs.model.job import Json

LONE_SURROGATE = re.compile("[\ud800-\udfff]")
STRING = re.compile(rb'"[^"]*"?')
# This table turns opening brackets into +1 and closing brackets into -1, as signed bytes. Their
# running sum is the nesting depth.
BRACKETS_AS_STEPS = bytes.maketrans(b"[{]}", b"\1\1\xff\xff")
NOT_STRUCTURE = bytes(set(range(256)) - set(b'[{]}"'))

Path = tuple[str | int, ...]


_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)


def to_json(value: object) -> str:
    return _ENCODER.encode(value)


class TooDeep(Refusal):
    def __init__(self, max_depth: int) -> None:
        super().__init__(
            f"The request is nested more than {max_depth} deep (--max-json-depth).",
            code="request_too_deep",
        )


def read_object(raw: bytes, max_depth: int) -> Json:
    if raw.count(b"[") + raw.count(b"{") > max_depth and nesting_depth(raw) > max_depth:
        raise TooDeep(max_depth)
    try:
        value = json.loads(raw)
    except RecursionError:
        raise TooDeep(max_depth) from None
    except ValueError as error:
        raise Refusal(f"The request is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(value, dict):
        raise Refusal("The request must be a JSON object.", code="invalid_json")
    check(value, (), max_depth)
    return value


def nesting_depth(raw: bytes) -> int:
    """Return the depth to which the JSON text is nested.

    The text is not parsed, because parsed values can take 25 times as much memory as their text.
    """
    unescaped = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(BRACKETS_AS_STEPS, NOT_STRUCTURE).replace(b'""', b"")
    return max(accumulate(memoryview(STRING.sub(b"", marks)).cast("b")), default=0)


def field_name(path: Path) -> str:
    """Format the path of a field as OpenAI does, for example `messages[0].content`."""
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in path)
    return name.removeprefix(".").encode(errors="backslashreplace").decode()


def check(container: Json | list[Any], path: Path, max_depth: int) -> None:
    """Refuse lone surrogates, non-finite numbers and nesting deeper than `max_depth`."""
    if len(path) >= max_depth:
        raise TooDeep(max_depth)
    items: Iterable[tuple[str | int, Any]]
    if isinstance(container, dict):
        items = container.items()
        # Keys may hold lone surrogates too, so they are checked like values.
        if not "".join(container).isascii():
            items = [*zip(container, container, strict=True), *items]
    else:
        items = enumerate(container)
    for key, value in items:
        if isinstance(value, str):
            if not value.isascii() and LONE_SURROGATE.search(value):
                raise _invalid((*path, key), "holds half of a surrogate pair, which is not text")
        elif isinstance(value, (dict, list)):
            check(value, (*path, key), max_depth)
        elif isinstance(value, float) and not math.isfinite(value):
            raise _invalid((*path, key), "is not a finite number")


def _invalid(path: Path, fault: str) -> Refusal:
    return Refusal(f"{field_name(path)} {fault}.", code="invalid_value", param=field_name(path))
