"""A table that has been read, the columns that are added to it, and the text of their values."""

import base64
import contextlib
import json
import math
import pickle
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import IO, Any, NamedTuple, Protocol, TypeAlias, TypeVar

Row = TypeVar("Row")
# A type is an Arrow type's name, a list of one type, or the types of a record's fields. None stands
# for any JSON value.
ValueType: TypeAlias = "str | list[ValueType] | dict[str, ValueType] | None"

BLOCK_ROWS, BLOCK_CHARACTERS = 1024, 4 * 2**20


class RowBlock(Protocol):
    def __len__(self) -> int: ...

    def column(self, index: int) -> Sequence[Any]: ...


@dataclass
class Table:
    columns: list[str]
    num_rows: int
    blocks: Callable[[], Iterator[RowBlock]]
    # Only a Parquet file has an Arrow schema.
    schema: Any = None
    # Each note tells the user of something in the file that was left out.
    notes: list[str] = field(default_factory=list)


class NewColumn(NamedTuple):
    name: str
    type: ValueType


def find_columns(name: str, columns: Sequence[str]) -> list[int]:
    """Return the columns with this name or, if there is none, with it as someone might type it."""
    exact = [index for index, column in enumerate(columns) if column == name]
    return exact or [i for i, column in enumerate(columns) if _loosely(column) == _loosely(name)]


def _loosely(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def spool(
    rows: Iterable[Row], size_of: Callable[[Row], int], file: IO[bytes]
) -> tuple[int, Callable[[], Iterator[list[Row]]]]:
    """Save the rows in a file. Return their number, and a function that reads them in blocks."""
    file.seek(0)
    file.truncate()
    block, size, count = list[Row](), 0, 0
    for row in rows:
        block.append(row)
        size, count = size + size_of(row), count + 1
        if len(block) == BLOCK_ROWS or size >= BLOCK_CHARACTERS:
            pickle.dump(block, file)
            block, size = [], 0
    if block:
        pickle.dump(block, file)

    def read() -> Iterator[list[Row]]:
        file.seek(0)
        with contextlib.suppress(EOFError):
            while True:
                yield pickle.load(file)

    return count, read


def as_text(value: Any) -> str:
    match value:
        case str():
            return value
        case None:
            return ""
        case bool() | list() | dict():
            return as_json(value)
        case Decimal():
            return f"{value:f}"
        case bytes():
            return base64.b64encode(value).decode()
    return str(value)


def as_json(value: Any) -> str:
    try:
        return _STRICT_JSON.encode(value)
    except ValueError:
        return _STRICT_JSON.encode(_without_nan(value))


_STRICT_JSON = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=as_text)


def _without_nan(value: Any) -> Any:
    """Replace NaN and the infinities, which JSON lacks, with null."""
    if isinstance(value, dict):
        return {name: _without_nan(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_nan, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
