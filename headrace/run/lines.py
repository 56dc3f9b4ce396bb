"""Writes a request as a line of a batch, and reads what became of it from the results."""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from jobs.model.job import Json

COMPACT = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False)
CUT_OFF = "cut_off"
MISMATCH = "schema_mismatch"
# Upstream servers have no common code for a prompt that does not fit, so their words are matched.
TOO_LONG = re.compile(
    r"context.(length|size|window)|maximum model length|(request|input)\D{0,4}too.(large|long)"
)


@dataclass
class RequestFailure(Exception):
    """Why a request, or a row of a table, has no usable answer."""

    code: str
    message: str

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"

    @classmethod
    def cut_off(cls, tokens: int) -> Self:
        return cls(CUT_OFF, f"The answer reached its limit after {tokens:,} tokens.")

    @property
    def is_cut_off(self) -> bool:
        return self.code == CUT_OFF

    @property
    def is_too_long(self) -> bool:
        return self.code != MISMATCH and bool(TOO_LONG.search(str(self)))


class ResultLine(NamedTuple):
    custom_id: Any
    result: Json | None
    failure: RequestFailure | None

    @classmethod
    def parse(cls, text: bytes) -> Self:
        line = json.loads(text.decode())
        if error := line["error"]:
            return cls(line["custom_id"], None, RequestFailure(error["code"], error["message"]))
        return cls(line["custom_id"], {**line["response"]["body"]}, None)


def request_line(custom_id: str, body: Json) -> bytes:
    """Return a line of a batch file. `custom_id` is JSON text."""
    return b'{"custom_id":%b,"body":%b}\n' % (custom_id.encode(), compact_json(body))


def compact_json(value: object) -> bytes:
    """Escape only half of a surrogate pair. Escaping more could push a line past its limit."""
    return COMPACT.encode(value).encode(errors="backslashreplace")
