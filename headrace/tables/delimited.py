"""Reads CSV and TSV.

Python's `csv` does the parsing, because its strict mode reports a stray quote. pyarrow's parser
takes the rows after one for a single cell, and DuckDB's drops rows that it takes for a title.
"""

import csv
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import IO, Any

from headrace.tables.sheets import Header, NumberedRow, find_header, read_sheet, width_of
from headrace.tables.table import Table
from jobs.model.errors import ConfigurationError

DELIMITERS = ",;\t|"
# A table of one column is read with this delimiter, which no text has. A spreadsheet that separates
# with semicolons leaves the commas of such a table unquoted.
NO_DELIMITER = "\uffff"
# This also bounds the memory that a quote which is never closed can take.
MAX_CELL_CHARACTERS = 2**25


class QuoteError(ConfigurationError):
    pass


def read_delimited(
    file: IO[str], wanted: Sequence[str], limit: int | None, scratch: IO[bytes], *, is_tsv: bool
) -> Table:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    headers = {
        each: find_header(_rows(file, delimiter=each, skipinitialspace=True), wanted)
        for each in DELIMITERS
    }
    delimiter = max(headers, key=lambda each: (headers[each].rank, len(headers[each].names)))
    header, dialect = headers[delimiter], dict[str, Any](delimiter=delimiter, strict=True)
    if not header.names:
        raise ConfigurationError("it has no rows")
    if len(header.names) == 1:
        dialect["delimiter"] = NO_DELIMITER
    else:
        # Spaces after the delimiter are no part of the cells if the header has them throughout.
        _, as_typed = next(_rows(file, header.number, delimiter=delimiter))
        dialect["skipinitialspace"] = all(name.startswith(" ") for name in as_typed[1:])
        header = header if dialect["skipinitialspace"] else header._replace(names=list(as_typed))

    rows = _rows(file, header.number, **dialect)
    has_tabs = delimiter == "\t" or (is_tsv and len(header.names) == 1)
    try:
        rows = _unmerged(rows) if has_tabs else rows
        return read_sheet(header, _checked(rows, header), limit, scratch)
    except QuoteError:
        if not has_tabs:
            raise
    # Spreadsheets quote the cells of a TSV file, but most programs write a quote as plain text.
    rows = _rows(file, header.number, **dialect, quoting=csv.QUOTE_NONE)
    table = read_sheet(header, _checked(rows, header), limit, scratch)
    table.notes.append("its quotes do not enclose whole cells, so they are read as text")
    return table


def _rows(file: IO[str], first_line: int = 1, **dialect: Any) -> Iterator[NumberedRow]:
    """Yield each row with the line on which it starts."""
    file.seek(0)
    reader, start = csv.reader(islice(file, first_line - 1, None), **dialect), first_line
    try:
        for row in reader:
            yield start, row
            start = first_line + reader.line_num
    except csv.Error as error:
        raise QuoteError(
            f"the row that starts on line {start:,} has a stray quote, or a cell that is too long "
            f'({error}). A cell that starts with " must end with one, and have any others doubled'
        ) from None


def _unmerged(rows: Iterator[NumberedRow]) -> Iterator[NumberedRow]:
    """Raise QuoteError if two plain quotes in a TSV file have made one cell of whole rows."""
    for line, row in rows:
        text = "".join(row)
        if 0 < text.count("\t") == text.count("\n") * (len(row) - 1):
            raise QuoteError
        yield line, row


def _checked(rows: Iterator[NumberedRow], header: Header) -> Iterator[NumberedRow]:
    """Refuse a row whose cells may have slipped into the wrong columns."""
    named, size, first_line, first_size = width_of(header.names), len(header.names), 0, 0
    for line, row in rows:
        if line > header.number and "".join(row).strip():
            if not first_line:
                first_line, first_size = line, len(row)
            if len(row) != size and not width_of(row) <= named <= len(row):
                raise _wrong_size(line, len(row), size)
            # Some programs end every row with a delimiter. If only some rows do, cells have moved.
            if len(row) > max(first_size, size):
                raise _wrong_size(line, len(row), size)
            if first_size > max(len(row), size):
                raise _wrong_size(first_line, first_size, size)
        yield line, row


def _wrong_size(line: int, size: int, expected: int) -> ConfigurationError:
    return ConfigurationError(
        f"line {line:,} has {size:,} cell(s), and the header has {expected:,}. "
        "A cell with the delimiter or a line break in it must be in double quotes"
    )
