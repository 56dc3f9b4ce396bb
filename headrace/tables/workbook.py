"""Reads a sheet of an xlsx workbook."""

import contextlib
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from datetime import datetime, time
from typing import IO, Any

import openpyxl
from openpyxl.styles.numbers import is_datetime

from headrace.tables.sheets import NumberedRow, find_header, read_sheet
from headrace.tables.table import Table
from jobs.model.errors import ConfigurationError

# A format such as 00000 shows a code, whose leading zeros the stored number has lost.
ZERO_PADDED = re.compile("0[-0 ]*0")
# Excel writes a control character, such as a carriage return, in this way.
ESCAPED_CONTROL = re.compile("_x(00[01][0-9A-F])_")


def read_workbook(
    file: IO[bytes], sheet: str | None, wanted: Sequence[str], limit: int | None, scratch: IO[bytes]
) -> Table:
    with _reading():
        # openpyxl gives either the formulas or their saved results, and both are needed.
        values, formulas = (
            openpyxl.load_workbook(file, read_only=True, data_only=data_only, keep_links=False)
            for data_only in (True, False)
        )
        # A program that calculates nothing saves 0 for each formula, and asks for a calculation.
        is_stale = b'fullCalcOnLoad="1"' in zipfile.ZipFile(file).read("xl/workbook.xml")
    titles = [each.title for each in values.worksheets if sheet or each.sheet_state == "visible"]
    if sheet and sheet not in titles:
        raise ConfigurationError(f"there is no sheet {sheet!r}; it has {titles}")
    titles = [sheet] if sheet else titles
    headers = {title: find_header(_values(_cells(values[title])), wanted) for title in titles}
    fitting = [title for title, header in headers.items() if header.matches == len(wanted)]
    if len(fitting) > 1:
        raise ConfigurationError(
            f"the sheets {fitting} all have the template's columns; choose one with --sheet"
        )
    title = max(headers, key=lambda title: headers[title].rank)
    cells = _calculated(values[title], formulas[title], [None, 0] if is_stale else [None])
    return read_sheet(headers[title], _values(cells), limit, scratch)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        # openpyxl warns of features, such as drop-down lists, that would be lost if it saved.
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # A damaged workbook can cause any type of error.
        raise ConfigurationError(
            f"it is not an xlsx workbook, or is damaged, or has a password ({error})"
        ) from None


def _cells(sheet: Any) -> Iterator[Sequence[Any]]:
    # Some programs save a wrong size, which would hide the rows beyond it.
    sheet.reset_dimensions()
    with _reading():
        yield from sheet.rows


def _calculated(values: Any, formulas: Any, no_results: list[Any]) -> Iterator[Sequence[Any]]:
    """Yield the rows of `values`, and refuse a formula whose saved value is in `no_results`."""
    for row, sources in zip(_cells(values), _cells(formulas), strict=True):
        for cell, source in zip(row, sources, strict=True):
            if source.data_type == "f" and cell.data_type == "n" and cell.value in no_results:
                raise ConfigurationError(
                    f"the formula in {cell.coordinate} has no saved result. "
                    "Open the file in a spreadsheet, and save it again"
                )
        yield row


def _values(rows: Iterator[Sequence[Any]]) -> Iterator[NumberedRow]:
    return enumerate((list(map(_value, row)) for row in rows), 1)


def _value(cell: Any) -> Any:
    match value := cell.value:
        case str():
            return ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), value)
        case bool():
            return value
        case int() if ZERO_PADDED.fullmatch(pattern := cell.number_format.replace("\\", "")):
            if 0 <= value < 10 ** (digits := pattern.count("0")):
                return pattern.replace("0", "{}").format(*f"{value:0{digits}}")
        case datetime() if is_datetime(cell.number_format.lower()) == "date":
            return value.date() if value.time() == time() else value
    return value
