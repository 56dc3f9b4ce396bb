"""Renders a batch's results as lines of JSON.

The output and error files are never stored. They are rendered from the batch's jobs on each
download, so a batch of any size is complete as soon as its last line ends.
"""

import json
from collections.abc import Iterator

import sqlalchemy as sa

from jobs.db.database import Database
from jobs.db.records import Condition
from jobs.db.tables.batches import lines_of
from jobs.db.tables.jobs import has_status, jobs
from jobs.model.batch import Batch, line_number
from jobs.model.job import ENGINE_CRASHED, Status
from jobs.model.strict_json import to_json

LINES_AT_ONCE = 256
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
        code, kind = SERVER_ERROR if cause["code"] == ENGINE_CRASHED else CLIENT_ERROR
        body = to_json({"error": {"type": kind, "param": None} | cause})
        response = f'{{"status_code":{code},"request_id":"{job_id}","body":{body}}}'
    return (
        f'{{"id":"batch_req_{job_id.removeprefix("job_")}","custom_id":{custom_id},'
        f'"response":{response},"error":{error or "null"}}}\n'
    )


def in_file(batch_id: str, is_errors: bool, after: int = 0) -> Condition:
    """Select the jobs of the batch's output or error file whose line number is above `after`."""
    return lines_of(batch_id, after) & (~SUCCEEDED if is_errors else SUCCEEDED)


def read_file(
    database: Database, batch_id: str, is_errors: bool, start: int = 0
) -> Iterator[bytes]:
    """Yield the batch's output or error file from byte `start`, in the order of the input lines."""
    after, excess = _skip_lines(database, batch_id, is_errors, start)
    while True:
        query = sa.select(*_LINE_COLUMNS).where(in_file(batch_id, is_errors, after))
        with database.read() as connection:
            rows = connection.execute(query.order_by(jobs.c.id).limit(LINES_AT_ONCE)).all()
        if not rows:
            return
        content = "".join(render(*row) for row in rows).encode()
        yield content[excess:]
        after, excess = line_number(rows[-1].id), max(0, excess - len(content))


def _skip_lines(database: Database, batch_id: str, is_errors: bool, size: int) -> tuple[int, int]:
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
            with database.read() as connection:
                last_id, group_size, num_unsized = connection.execute(totals).one()
            if last_id is None or num_unsized or group_size > size:
                break
            after, size = line_number(last_id), size - group_size
    return after, size


def read_results(database: Database, batch: Batch, after: int, limit: int) -> dict[int, str]:
    """Return up to `limit` result lines past position `after`, keyed by position.

    Lines get their positions in the order in which they end, while the batch's row is locked. So a
    new line never appears before a line that a client has already seen.
    """
    if batch.validated_at is None:
        return {}
    query = sa.select(jobs.c.end_number, *_LINE_COLUMNS).where(
        jobs.c.batch_id == batch.id, jobs.c.end_number > after
    )
    with database.read() as connection:
        rows = connection.execute(query.order_by(jobs.c.end_number).limit(limit))
        return {number: render(*columns) for number, *columns in rows}
