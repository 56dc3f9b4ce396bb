"""Formats what commands print: results as text or JSON, tables, and error messages."""

import json
import re
from collections.abc import Sequence

from gpu_worker.engine.errors import SetupError
from jobs.model.errors import ConfigurationError, QueryFailed, Unavailable
from jobs.model.job import Json

# These errors are not bugs in Headrace, so they are printed as one line with no traceback.
EXPECTED_ERRORS = (ConfigurationError, QueryFailed, SetupError, Unavailable)
# These characters are escaped when a result is printed, because a terminal would act on them.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
STOPPED_CODES = {"batch_cancelled": "cancelled", "batch_expired": "expired"}


def format_error(error: Exception) -> str:
    return f"headrace: {' '.join(str(error).split())}"


def print_result(value: Json, text: str, *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(value))
    else:
        print(CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text))


def one_line(text: str) -> str:
    """Escape whatever would break the line or act on a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def format_counts(batch: Json) -> str:
    """Say how a batch's lines have ended. Its `failed` includes cancelled and expired lines."""
    counts, by_code = batch["request_counts"], _lines_by_code(batch)
    stopped = {word: by_code[code] for code, word in STOPPED_CODES.items() if code in by_code}
    others = {"failed": counts["failed"] - sum(stopped.values()), **stopped}
    completed = f"{counts['completed']:,} of {counts['total']:,} completed"
    return ", ".join([completed, *(f"{count:,} {word}" for word, count in others.items())])


def _lines_by_code(batch: Json) -> dict[str, int]:
    return {failure["code"]: failure["count"] for failure in batch.get("failures") or ()}


def format_weights(fingerprints: list[Json]) -> list[str]:
    """Return a line if several sets of weights have answered. It warns if they share a name."""
    if len({each["fingerprint"] for each in fingerprints}) < 2:
        return []
    listed = ", ".join(f"{each['model']} ({each['fingerprint']})" for each in fingerprints)
    if len({each["model"] for each in fingerprints}) == len(fingerprints):
        return [one_line(f"Several models answered: {listed}")]
    return [one_line(f"Warning: the answers come from different weights under one name: {listed}")]


def format_problems(batch: Json) -> list[str]:
    """Return a line for a batch's cut-off answers, and a line for each code of its failures."""
    if not batch.get("cut_off"):
        return ["Cut-off answers were not counted, because an earlier release ran this batch."]
    failures = (failure for failure in batch["failures"] if failure["code"] not in STOPPED_CODES)
    tallies = {f"failed with {failure['code']}": failure for failure in failures}
    if num_cut_off(batch):
        tallies = {"cut off by a token limit": batch["cut_off"]} | tallies
    return [
        one_line(f"{tally['count']:,} {what}{_format_example(tally['example'])}")
        for what, tally in tallies.items()
    ]


def num_cut_off(batch: Json) -> int:
    return int((batch.get("cut_off") or {}).get("count", 0))


def _format_example(example: Json | None) -> str:
    if example is None:
        return ""
    cause = f": {example['message']}" if example["message"] else ""
    return f", such as {json.dumps(example['custom_id'], ensure_ascii=False)}{cause}"


def format_table(rows: Sequence[Json], columns: Sequence[str]) -> str:
    """Return aligned columns under a header, or an empty string if there are no rows."""
    cells = [
        [name.upper() for name in columns],
        *([_format_cell(r.get(c)) for c in columns] for r in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join(lines) if rows else ""


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.2f}"
    return "-" if value is None else one_line(str(value))
