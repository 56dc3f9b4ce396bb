"""Opens a table in any format, and checks all of it before anything is done with its rows."""

import contextlib
import gzip
import io
import json
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from headrace.tables.delimited import read_delimited
from headrace.tables.formats import TableFormat
from headrace.tables.json_lines import FORMAT_HINT, read_json_lines
from headrace.tables.table import Table
from jobs.model.errors import ConfigurationError


@dataclass(frozen=True)
class ReadOptions:
    wanted: Sequence[str]  # The header of a CSV file or a sheet is the row with these names.
    limit: int | None = None
    sheet: str | None = None
    encoding: str | None = None


@contextlib.contextmanager
def open_table(
    name: str, content: IO[bytes], options: ReadOptions, folder: Path | None
) -> Iterator[Table]:
    """Yield the table in a file's expanded content. Its rows may be kept in `folder` meanwhile."""
    with tempfile.TemporaryFile(dir=folder) as scratch:
        try:
            table = _read(name, content, options, scratch)
            if not table.num_rows:
                raise ConfigurationError("it has no rows")
            if name.lower().endswith(".json") and table.num_rows == 1 and options.limit != 1:
                raise ConfigurationError(f"it is a single JSON object. {FORMAT_HINT}")
        except ConfigurationError as error:
            raise ConfigurationError(f"Cannot read {name}: {error}") from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ConfigurationError(f"Cannot read {name}: it is damaged ({error})") from None
        yield table


def _read(name: str, content: IO[bytes], options: ReadOptions, scratch: IO[bytes]) -> Table:
    wanted, limit = options.wanted, options.limit
    # pyarrow and openpyxl take time and memory to import, so only their own formats pay for that.
    match kind := TableFormat.of(name):
        case None:
            raise ConfigurationError(
                "its name should end in .csv, .tsv, .jsonl, .parquet or .xlsx, with or without .gz"
            )
        case _ if options.sheet and kind is not TableFormat.XLSX:
            raise ConfigurationError("only an xlsx workbook has a --sheet")
        case TableFormat.PARQUET:
            from headrace.tables.parquet import read_parquet

            shutil.copyfileobj(content, scratch)
            return read_parquet(scratch, limit)
        case TableFormat.XLSX:
            from headrace.tables.workbook import read_workbook

            return read_workbook(io.BytesIO(content.read()), options.sheet, wanted, limit, scratch)
    # A byte order mark gives the encoding for certain, and is skipped.
    marked = json.detect_encoding(content.read(4))
    encoding = options.encoding if options.encoding and marked == "utf-8" else marked
    content.seek(0)
    try:
        text = io.TextIOWrapper(content, encoding, newline="")
    except LookupError:
        raise ConfigurationError(f"there is no encoding {encoding!r}") from None
    try:
        if kind is TableFormat.JSONL:
            return read_json_lines(text, limit, scratch)
        return read_delimited(text, wanted, limit, scratch, is_tsv=kind is TableFormat.TSV)
    except UnicodeError:
        raise ConfigurationError(
            f"it is not {options.encoding or 'UTF-8'} text. Save it as UTF-8, or give its "
            "--encoding, such as cp1252 for a CSV file from Excel in America or western Europe"
        ) from None
    finally:
        text.detach()
