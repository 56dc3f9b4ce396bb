"""Reads a sheet of an xlsx workbook."""

import contextlib
import re
import warnings
from collections.abc import Iterator, Sequence
from datetime import datetime, time
from typing import IO, Any

import openpyxl
from openpyxl.styles.numbers import is_datetime
from openpyxl.utils.escape import unescape

from headrace.tables.sheets import NumberedRow, find_header, read_sheet
from headrace.tables.table import Table
from jobs.model.errors import ConfigurationError

# A format such as 00000 shows a code, whose leading zeros the stored number has lost.
ZERO_PADDED = re.compile("00+")


def read_workbook(
    file: IO[bytes], sheet: str | None, wanted: Sequence[str], limit: int | None, scratch: IO[bytes]
) -> Table:
    with _reading():
        # openpyxl gives either the formulas or their saved results, and both are needed.
        values, formulas = (
            openpyxl.load_workbook(file, read_only=True, data_only=data_only, keep_links=False)
            for data_only in (True, False)
        )
    titles = [each.title for each in values.worksheets if sheet or each.sheet_state == "visible"]
    if sheet and sheet not in titles:
        raise ConfigurationError(f"there is no sheet {sheet!r}; it has {titles}")
    headers = {
        title: find_header(_rows(values[title]), wanted) for title in ([sheet] if sheet else titles)
    }
    fitting = [title for title, header in headers.items() if header.matches == len(wanted)]
    if len(fitting) > 1:
        raise ConfigurationError(
            f"the sheets {fitting} all have the template's columns; choose one with --sheet"
        )
    title = max(headers, key=lambda title: headers[title].rank)
    return read_sheet(headers[title], _rows(values[title], formulas[title]), limit, scratch)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        # openpyxl warns of features, such as drop-down lists, that would be lost if it saved.
        with warnings.catch_warnings(action="ignore"):
            yield
    except ConfigurationError:
        raise
    except Exception as error:  # A damaged workbook can cause any type of error.
        raise ConfigurationError(
            f"it is not an xlsx workbook, or is damaged, or has a password ({error})"
        ) from None


def _rows(values: Any, formulas: Any = None) -> Iterator[NumberedRow]:
    sheets = [values, formulas] if formulas else [values]
    for sheet in sheets:
        # Some programs save a wrong size, which would hide the rows beyond it.
        sheet.reset_dimensions()
    with _reading():
        for number, (cells, *written) in enumerate(zip(*(s.rows for s in sheets), strict=True), 1):
            for cell, source in zip(cells, *written, strict=True) if written else ():
                if source.data_type == "f" and cell.value is None and cell.data_type == "n":
                    raise ConfigurationError(
                        f"the formula in {cell.coordinate} has no saved result. "
                        "Open the file in a spreadsheet, and save it again"
                    )
            yield number, list(map(_value, cells))


def _value(cell: Any) -> Any:
    match value := cell.value:
        case str():
            return unescape(value)
        case bool():
            return value
        case int() if ZERO_PADDED.fullmatch(cell.number_format):
            return f"{value:0{len(cell.number_format)}}"
        case datetime() if is_datetime(cell.number_format.lower()) == "date":
            return value.date() if value.time() == time() else value
    return value
