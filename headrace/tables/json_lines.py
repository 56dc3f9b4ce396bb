"""Reads JSON Lines. A table's columns are all the keys that any of its lines has."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any

from headrace.tables.table import Table, spool
from jobs.model.errors import ConfigurationError
from jobs.model.job import Json

FORMAT_HINT = "JSON Lines has one whole object on each line, and no array around them"


@dataclass
class JsonBlock:
    # A line's text is kept, so that it can be written again with its numbers spelt as they were.
    lines: list[tuple[str, Json]]
    names: list[str]

    def __len__(self) -> int:
        return len(self.lines)

    def column(self, index: int) -> list[Any]:
        name = self.names[index]
        return [row.get(name) for _, row in self.lines]


def read_json_lines(file: IO[str], limit: int | None, scratch: IO[bytes]) -> Table:
    keys: Json = {}

    def lines() -> Iterator[tuple[str, Json]]:
        for number, line in enumerate(file, 1):
            if text := line.strip():
                keys.update(row := _parse(number, text))
                yield text, row

    count, read = spool(islice(lines(), limit), lambda line: len(line[0]), scratch)
    names = list(keys)
    return Table(names, count, lambda: (JsonBlock(block, names) for block in read()))


def _parse(number: int, text: str) -> Json:
    try:
        row = json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"is not JSON: {error.msg.removesuffix(' at')} at column {error.pos + 1}"
    except (ValueError, RecursionError):
        cause = "is nested too deeply, or has a number of too many digits"
    else:
        if isinstance(row, dict):
            return row
        cause = "is not an object"
    raise ConfigurationError(f"line {number:,} {cause}. {FORMAT_HINT}")
