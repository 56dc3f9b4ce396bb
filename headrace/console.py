"""Formats what commands print: results as text or JSON, tables, and error messages."""

import json
import re
from collections.abc import Sequence

from gpu_worker.engine.errors import SetupError
from jobs.model.errors import ConfigurationError, Unavailable
from jobs.model.job import Json

# These errors are not bugs in Headrace, so they are printed as one line with no traceback.
EXPECTED_ERRORS = (ConfigurationError, SetupError, Unavailable)
# These characters are escaped when a result is printed, because a terminal would act on them.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def format_error(error: Exception) -> str:
    return f"headrace: {' '.join(str(error).split())}"


def print_result(value: Json, text: str, *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(value))
    else:
        print(CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text))


def format_table(rows: Sequence[Json], columns: Sequence[str]) -> str:
    """Return aligned columns under a header, or an empty string if there are no rows."""
    cells = [
        [name.upper() for name in columns],
        *([_format_cell(r[c]) for c in columns] for r in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join(lines) if rows else ""


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.2f}" if isinstance(value, float) else "-" if value is None else str(value)
