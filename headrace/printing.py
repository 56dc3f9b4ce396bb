"""What commands print for people, and for scripts."""

import json
import re
from collections.abc import Sequence

from jobs.model.job import Json

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey them


def show(value: Json, text: str, *, as_json: bool) -> None:
    print(json.dumps(value) if as_json else CONTROLS.sub(lambda c: ascii(c[0])[1:-1], text))


def table(rows: Sequence[Json], columns: Sequence[str]) -> str:
    """Empty if there are no rows."""
    cells = [[name.upper() for name in columns], *([_cell(r[c]) for c in columns] for r in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join(lines) if rows else ""


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.2f}" if isinstance(value, float) else "-" if value is None else str(value)
