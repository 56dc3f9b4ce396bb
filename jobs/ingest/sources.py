"""Reads a batch's lines from its input file or, for a retry, from the original batch's failures."""

import json
from collections.abc import Iterator

import sqlalchemy as sa

from jobs.batches.output import in_file
from jobs.db.database import Database
from jobs.db.tables.batches import batches
from jobs.db.tables.files import files
from jobs.db.tables.jobs import jobs
from jobs.files.content import ContentGone, open_upload
from jobs.ingest.parser import BatchLine, ValidationFailure, read_lines, too_many_requests
from jobs.model.batch import Batch, line_number
from jobs.model.limits import Limits

LINES_AT_ONCE = 16  # Few lines are read at once, because one request body can be megabytes long.
INPUT_GONE = ValidationFailure(None, "input_gone", "The input was erased before it had been read.")

# A source pairs each item with the number of bytes read so far, including that item.
Source = Iterator[tuple[BatchLine | ValidationFailure, int]]


def unread_lines(database: Database, batch: Batch, limits: Limits) -> Source:
    if batch.retry_of:
        return _unsuccessful_lines(database, batch, batch.retry_of)
    return _lines_of_file(database, batch, limits)


def _lines_of_file(database: Database, batch: Batch, limits: Limits) -> Source:
    with database.read() as connection:
        count = connection.scalar(sa.select(files.c.min_lines).filter_by(id=batch.input_file_id))
    if (count or 0) > limits.max_batch_requests:
        yield too_many_requests(None, limits), batch.bytes_read
    try:
        file = open_upload(database, batch.input_file_id, batch.bytes_read)
        for item in read_lines(file, limits, batch.lines_read):
            yield item, file.tell()
    except ContentGone:
        yield INPUT_GONE, batch.bytes_read


def _unsuccessful_lines(database: Database, batch: Batch, original_id: str) -> Source:
    after, count, position = batch.lines_read, batch.total, batch.bytes_read
    while True:
        query = sa.select(jobs.c.id, jobs.c.custom_id, sa.type_coerce(jobs.c.body, sa.Text))
        query = query.where(in_file(original_id, is_errors=True, after=after))
        with database.read() as connection:
            rows = connection.execute(query.order_by(jobs.c.id).limit(LINES_AT_ONCE)).all()
            expected = connection.scalar(
                sa.select(batches.c.failed).where(batches.c.id == original_id)
            )
        if not rows:
            break
        for job_id, custom_id, body in rows:
            after, count, position = line_number(job_id), count + 1, position + len(body)
            yield BatchLine(after, custom_id, None, json.loads(body)), position
    if count != expected:
        yield INPUT_GONE, position
