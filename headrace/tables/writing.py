"""Writes a table with new columns after its own."""

import csv
import gzip
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from types import SimpleNamespace
from typing import IO, Any

from headrace.tables.formats import TableFormat, has_gzip_extension
from headrace.tables.json_lines import JsonBlock
from headrace.tables.table import NewColumn, RowBlock, Table, as_json, as_text
from jobs.model.errors import ConfigurationError

# Each block of the table comes with the values of each new column.
ExtendedBlocks = Iterable[tuple[RowBlock, list[Sequence[Any]]]]

DELIMITERS = {TableFormat.CSV: ",", TableFormat.TSV: "\t"}
FORMULA = re.compile(r"[\t\r]|\s*[-+=@\uff0d\uff0b\uff1d\uff20]")
SIGNED_NUMBER = re.compile(r"[-+]\d+(\.\d+)?")


def check_format(name: str) -> None:
    if TableFormat.of(name) in (None, TableFormat.XLSX):
        raise ConfigurationError(
            "--output should end in .csv, .tsv, .jsonl or .parquet, with or without .gz"
        )


def check_columns(name: str, table: Table) -> None:
    repeated = [column for column, count in Counter(table.columns).items() if count > 1]
    if repeated and TableFormat.of(name) not in DELIMITERS:
        raise ConfigurationError(
            f"Several columns are called {repeated[0]!r}, which only CSV and TSV can hold. "
            "Rename them, or choose another --output"
        )


def write_table(
    name: str, file: IO[bytes], table: Table, added: Sequence[NewColumn], blocks: ExtendedBlocks
) -> None:
    kind, is_gzip = TableFormat.of(name), has_gzip_extension(name)
    if kind is TableFormat.PARQUET:
        from headrace.tables.parquet import write_parquet

        # Other programs cannot open a Parquet file that has been compressed as a whole.
        write_parquet(file, table, added, blocks, "gzip" if is_gzip else "snappy")
        return
    if kind in DELIMITERS:
        lines = _delimited_lines(table, added, blocks, DELIMITERS[kind])
    else:
        lines = _json_lines(table, added, blocks)
    with gzip.GzipFile("", "wb", 6, file, mtime=0) if is_gzip else nullcontext(file) as target:
        target.writelines(text.encode(errors="backslashreplace") for text in lines)


def _delimited_lines(
    table: Table, added: Sequence[NewColumn], blocks: ExtendedBlocks, delimiter: str
) -> Iterator[str]:
    # The writer quotes only the line breaks in its own terminator, so that must stay CRLF.
    lines = SimpleNamespace(write=lambda line: line.removesuffix("\r\n") + "\n")
    format_row = csv.writer(lines, delimiter=delimiter).writerow
    yield format_row([*table.columns, *(_inert_text(column.name) for column in added)])
    for block, new in blocks:
        old = (map(as_text, block.column(n)) for n in range(len(table.columns)))
        rows = zip(*old, *(map(_inert_text, values) for values in new), strict=True)
        yield "".join(map(format_row, rows))


def _inert_text(value: Any) -> str:
    """Return the value's text, after an apostrophe if a spreadsheet would run it as a formula."""
    if isinstance(value, str) and FORMULA.match(value) and not SIGNED_NUMBER.fullmatch(value):
        return f"'{value}"
    return as_text(value)


def _json_lines(table: Table, added: Sequence[NewColumn], blocks: ExtendedBlocks) -> Iterator[str]:
    def objects(names: list[str], columns: Iterable[Sequence[Any]]) -> Iterator[str]:
        return (as_json(dict(zip(names, row, strict=True))) for row in zip(*columns, strict=True))

    for block, new in blocks:
        if isinstance(block, JsonBlock):
            starts: Iterable[str] = (text if row else "{}" for text, row in block.lines)
        else:
            starts = objects(table.columns, map(block.column, range(len(table.columns))))
        ends = objects([column.name for column in added], new)
        yield "".join(
            f"{end}\n" if start == "{}" else f"{start[:-1]}, {end[1:]}\n"
            for start, end in zip(starts, ends, strict=True)
        )
