"""A batch's results as lines of JSON.

Its output and error files are never written out: they are read from its jobs when they are asked
for, so a batch of any size is finished the moment its last line is.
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

GROUP = 256
SUCCEEDED = has_status(Status.COMPLETED)
CANCELLED = to_json({"code": "batch_cancelled", "message": "The request was cancelled."})
OUR_FAULT, THEIR_FAULT = (500, "server_error"), (400, "invalid_request_error")

# The stored JSON is ASCII, and goes into a line without being parsed.
_PARTS = [
    *jobs.c["id", "custom_id", "status"],
    *(sa.type_coerce(column, sa.Text).label(column.name) for column in jobs.c["result", "error"]),
]


def render(job_id: str, custom_id: str, status: str, result: str | None, error: str | None) -> str:
    """Files' stored sizes count on this, so the form of a line may never change."""
    response = f'{{"status_code":200,"request_id":"{job_id}","body":{result}}}'
    if status != Status.COMPLETED:
        response, error = "null", error or CANCELLED
    if status == Status.FAILED:
        # OpenAI gives a refused request as a response, and scripts look there or in `error`.
        cause = json.loads(str(error))
        code, kind = OUR_FAULT if cause["code"] == ENGINE_CRASHED else THEIR_FAULT
        body = to_json({"error": {"type": kind, "param": None} | cause})
        response = f'{{"status_code":{code},"request_id":"{job_id}","body":{body}}}'
    return (
        f'{{"id":"batch_req_{job_id.removeprefix("job_")}","custom_id":{custom_id},'
        f'"response":{response},"error":{error or "null"}}}\n'
    )


def in_file(batch_id: str, is_errors: bool, after: int = 0) -> Condition:
    return lines_of(batch_id, after) & (~SUCCEEDED if is_errors else SUCCEEDED)


def read_file(database: Database, batch_id: str, is_errors: bool) -> Iterator[bytes]:
    """In the order of the input."""
    after = 0
    while True:
        query = sa.select(*_PARTS).where(in_file(batch_id, is_errors, after))
        with database.read() as connection:
            rows = connection.execute(query.order_by(jobs.c.id).limit(GROUP)).all()
        if not rows:
            return
        yield "".join(render(*row) for row in rows).encode()
        after = line_number(rows[-1].id)


def read_results(database: Database, batch: Batch, after: int, limit: int) -> dict[int, str]:
    """By their places in the order of completion.

    Those are given out under the lock on the batch's row, so no line can later appear before one
    that has been seen.
    """
    if batch.validated_at is None:
        return {}
    query = sa.select(jobs.c.end_number, *_PARTS).where(
        jobs.c.batch_id == batch.id, jobs.c.end_number > after
    )
    with database.read() as connection:
        rows = connection.execute(query.order_by(jobs.c.end_number).limit(limit))
        return {number: render(*parts) for number, *parts in rows}
