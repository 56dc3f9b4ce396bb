"""Turns the rows of a CSV file or a worksheet into a table.

People put a title above a table, and leave empty rows and columns around it. The header is known
by the columns that the caller wants, so nothing is guessed from the data.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import length_hint
from typing import IO, Any, NamedTuple

from headrace.tables.table import Table, as_text, find_columns, spool
from jobs.model.errors import ConfigurationError

# The header is looked for in this many rows that are not empty.
MAX_HEADER_ROW = 20

NumberedRow = tuple[int, Sequence[Any]]


class Header(NamedTuple):
    number: int
    names: list[str]
    # This is the number of wanted columns that it has.
    matches: int
    # These are the rows above it that are not empty.
    above: list[NumberedRow]

    @property
    def rank(self) -> tuple[int, int]:
        return self.matches, width_of(self.names)


@dataclass
class CellBlock:
    rows: list[Sequence[Any]]
    positions: list[int]  # Each of the table's columns is at this position in a row.

    def __len__(self) -> int:
        return len(self.rows)

    def column(self, index: int) -> list[Any]:
        position = self.positions[index]
        return [row[position] if position < len(row) else None for row in self.rows]


def find_header(rows: Iterable[NumberedRow], wanted: Sequence[str]) -> Header:
    """Return the row that has the most wanted columns.

    If none has any, return the first that is not a title, so that its names can be shown.
    """
    best, above = Header(0, [], 0, []), list[NumberedRow]()
    for number, cells in islice(_filled(rows), MAX_HEADER_ROW):
        names = list(map(as_text, cells))
        matches = sum(bool(find_columns(name, names)) for name in wanted)
        header = Header(number, names, matches, above.copy())
        # A title may be just a column's name. Any fuller row with the same names is the header.
        was_title = not best.matches or _count_filled(best.names) == 1
        is_wider = header.rank > best.rank and was_title and _is_under_titles(header)
        if matches > best.matches or is_wider:
            best = header
        above.append((number, cells))
    return best


def read_sheet(
    header: Header, rows: Iterable[NumberedRow], limit: int | None, scratch: IO[bytes]
) -> Table:
    """Read the rows below the header. A column with neither a name nor a value is left out."""
    if not _is_under_titles(header):
        fullest = max(header.above, key=lambda row: _count_filled(row[1]))
        raise ConfigurationError(
            f"row {header.number} names the template's columns, but {_preview(fullest)} above it "
            "is more than a title. Correct the template, or delete the rows above the header"
        )
    used = {position for position, name in enumerate(header.names) if name.strip()}

    notes, num_empty = [f"skipped {_preview(row)}, above the header" for row in header.above], 0

    def data() -> Iterator[Sequence[Any]]:
        nonlocal num_empty
        gap = 0
        for cells in (cells for number, cells in rows if number > header.number):
            if filled := [position for position, cell in enumerate(cells) if _is_filled(cell)]:
                used.update(filled)
                num_empty, gap = num_empty + gap, 0
                yield cells
            else:
                gap += 1

    count, read = spool(islice(data(), limit), lambda row: sum(map(length_hint, row)), scratch)
    if unnamed := [n + 1 for n in sorted(used) if n >= width_of(header.names)]:
        notes.append(f"column {unnamed[0]} has values, and no name in the header")
    if num_empty:
        notes.append(f"left out {num_empty:,} empty row(s)")
    positions = sorted(used)
    names = [header.names[n] if n < len(header.names) else "" for n in positions]
    return Table(names, count, lambda: (CellBlock(each, positions) for each in read()), notes=notes)


def width_of(cells: Sequence[Any]) -> int:
    """Return the number of cells up to the last that is not empty."""
    return max((number for number, cell in enumerate(cells, 1) if _is_filled(cell)), default=0)


def _is_under_titles(header: Header) -> bool:
    """A title is narrower than the header, or names groups of its columns."""
    width, half = width_of(header.names), max(1, _count_filled(header.names) // 2)
    return all(width_of(row) < width or _count_filled(row) <= half for _, row in header.above)


def _preview(row: NumberedRow) -> str:
    text = ", ".join(map(as_text, filter(_is_filled, row[1])))
    return f"row {row[0]} ({text[:60]!r})"


def _filled(rows: Iterable[NumberedRow]) -> Iterator[NumberedRow]:
    return (row for row in rows if any(map(_is_filled, row[1])))


def _count_filled(cells: Sequence[Any]) -> int:
    return sum(map(_is_filled, cells))


def _is_filled(cell: Any) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None
