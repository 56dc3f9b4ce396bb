"""Renders a batch's results as lines of JSON.

The output and error files are never stored. They are rendered from the batch's jobs on each
download, so a batch of any size is complete as soon as its last line ends.
"""

import json
from collections.abc import Iterator
from itertools import chain

import sqlalchemy as sa

from jobs.db.database import Database
from jobs.db.groups import in_pieces, read_in_groups, scan_timeout, size_of
from jobs.db.records import Condition
from jobs.db.tables.batches import batches, lines_of
from jobs.db.tables.jobs import has_status, jobs
from jobs.model.batch import Batch, line_number
from jobs.model.job import SERVER_ERROR_CODES, Status
from jobs.model.strict_json import to_json

LINES_AT_ONCE = 1000
# A position in a file is found by adding up this many lines at a time, and then ever fewer.
SKIP_STEPS = (4096, 256, 16, 1)
SUCCEEDED = has_status(Status.COMPLETED)
CANCELLED = {"code": "batch_cancelled", "message": "The request was cancelled."}
SERVER_ERROR, CLIENT_ERROR = (500, "server_error"), (400, "invalid_request_error")

# Results and errors are read as raw JSON text, so that they can be pasted into an output line.
_LINE_COLUMNS = [
    *jobs.c["id", "custom_id", "status"],
    *(sa.type_coerce(column, sa.Text).label(column.name) for column in jobs.c["result", "error"]),
]
# `line_bytes` cannot serve here, because it is null for a line that an earlier release has ended.
_LINE_SIZE = size_of(jobs.c["result", "error"]) + sa.func.length(jobs.c.custom_id)


def render(job_id: str, custom_id: str, status: str, result: str | None, error: str | None) -> str:
    """Return a job's line of the output or error file.

    The stored file sizes are sums of these lines' lengths, so the format must never change.
    """
    response = f'{{"status_code":200,"request_id":"{job_id}","body":{result}}}'
    if status != Status.COMPLETED:
        response, error = "null", error or to_json(CANCELLED)
    if status == Status.FAILED:
        # OpenAI reports a refused request under `response`. Clients look either there or under
        # `error`, so a failed line fills in both.
        cause = json.loads(str(error))
        code, kind = SERVER_ERROR if cause["code"] in SERVER_ERROR_CODES else CLIENT_ERROR
        body = to_json({"error": {"type": kind, "param": None} | cause})
        response = f'{{"status_code":{code},"request_id":"{job_id}","body":{body}}}'
    return (
        f'{{"id":"batch_req_{job_id.removeprefix("job_")}","custom_id":{custom_id},'
        f'"response":{response},"error":{error or "null"}}}\n'
    )


def in_file(batch_id: str, is_errors: bool, after: int = 0) -> Condition:
    """Select the jobs of the batch's output or error file whose line number is above `after`."""
    return lines_of(batch_id, after) & (~SUCCEEDED if is_errors else SUCCEEDED)


def search_timeout(database: Database, batch_id: str) -> float | None:
    """Return the deadline for a statement that may pass over all of a batch's lines."""
    with database.read() as connection:
        total = connection.scalar(sa.select(batches.c.total).filter_by(id=batch_id))
    return scan_timeout(database, total or 0)


def read_file(
    database: Database, batch_id: str, is_errors: bool, start: int = 0
) -> Iterator[bytes]:
    """Yield the batch's output or error file from byte `start`, in the order of the input lines."""
    timeout = search_timeout(database, batch_id)
    after, excess = _skip_lines(database, batch_id, is_errors, start, timeout)
    lines = in_file(batch_id, is_errors, after)
    groups = read_in_groups(
        database, _LINE_COLUMNS, lines, _LINE_SIZE, LINES_AT_ONCE, timeout=timeout
    )
    for piece in in_pieces(render(*row[:-1]).encode() for row in chain.from_iterable(groups)):
        yield piece[excess:]
        excess = max(0, excess - len(piece))


def _skip_lines(
    database: Database, batch_id: str, is_errors: bool, size: int, timeout: float | None
) -> tuple[int, int]:
    """Pass over the lines within the file's first `size` bytes, by their stored sizes alone.

    Return the number of the last such line, and how many of those bytes follow it.
    """
    after = 0
    for step in SKIP_STEPS:
        while size:
            query = sa.select(jobs.c.id, jobs.c.line_bytes).order_by(jobs.c.id).limit(step)
            ids, sizes = query.where(in_file(batch_id, is_errors, after)).subquery().c
            unsized = sa.func.count() - sa.func.count(sizes)
            totals = sa.select(sa.func.max(ids), sa.func.sum(sizes), unsized)
            with database.read(timeout) as connection:
                last_id, group_size, num_unsized = connection.execute(totals).one()
            if last_id is None or num_unsized or group_size > size:
                break
            after, size = line_number(last_id), size - group_size
    return after, size


def read_results(
    database: Database, batch: Batch, after: int, max_rows: int
) -> Iterator[tuple[int, bytes]]:
    """Yield the result lines past position `after`, each with its position.

    Lines get their positions in the order in which they end, while the batch's row is locked. So a
    new line never appears before a line that a client has already seen.
    """
    if batch.validated_at is None:
        return
    columns, lines = [jobs.c.end_number, *_LINE_COLUMNS], jobs.c.batch_id == batch.id
    groups = read_in_groups(database, columns, lines, _LINE_SIZE, max_rows, after=after)
    for position, *line, _ in chain.from_iterable(groups):
        yield position, render(*line).encode()
