"""Reads a batch's lines from its input file or, for a retry, from the original batch's jobs."""

import contextlib
import json
import threading
from collections.abc import Iterator
from itertools import chain
from typing import IO

import sqlalchemy as sa

from jobs.batches.output import SUCCEEDED, search_timeout
from jobs.db.database import Database
from jobs.db.groups import read_in_groups, size_of
from jobs.db.tables.batches import BATCH, lines_of
from jobs.db.tables.files import files
from jobs.db.tables.jobs import BODY_TEXT, jobs
from jobs.files.compression import expand
from jobs.files.content import ContentGone, open_upload
from jobs.ingest.parser import BatchLine, ValidationFailure, read_lines, too_many_requests
from jobs.model.batch import Batch, line_number
from jobs.model.cut_off import with_larger_limit
from jobs.model.limits import Limits

LINES_AT_ONCE = 1000
MAX_OPEN_READERS = 8
INPUT_GONE = ValidationFailure(None, "input_gone", "The input was erased before it had been read.")

# A source pairs each item with the number of bytes read so far, including that item.
Source = Iterator[tuple[BatchLine | ValidationFailure, int]]


class GzipReaders:
    """Keeps the gzip files of a few batches open between the time slices of their ingestion.

    A gzip file can only be read from its start, so each slice would otherwise expand again all
    that the earlier slices have read.
    """

    def __init__(self) -> None:
        self._by_batch: dict[str, IO[bytes]] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def resume(self, batch: Batch, compressed: IO[bytes]) -> Iterator[IO[bytes]]:
        """Yield the batch's expanded input, at the position that its ingestion has reached."""
        with self._lock:
            file = self._by_batch.pop(batch.id, None)
        if file is None or file.tell() > batch.bytes_read:
            file = expand(compressed)
        file.seek(batch.bytes_read)
        try:
            yield file
        except GeneratorExit:  # The caller stopped between two lines, so the reader is intact.
            with self._lock:
                self._by_batch[batch.id] = file
                if len(self._by_batch) > MAX_OPEN_READERS:
                    del self._by_batch[next(iter(self._by_batch))]
            raise


def unread_lines(database: Database, batch: Batch, limits: Limits, readers: GzipReaders) -> Source:
    if batch.retry_of:
        return _lines_to_retry(database, batch, batch.retry_of)
    return _lines_of_file(database, batch, limits, readers)


def _lines_of_file(
    database: Database, batch: Batch, limits: Limits, readers: GzipReaders
) -> Source:
    query = sa.select(*files.c["id", "size", "min_lines", "is_gzip"])
    with database.read() as connection:
        stored = connection.execute(query.filter_by(id=batch.input_file_id)).first()
    if stored is None:
        yield INPUT_GONE, batch.bytes_read
        return
    if (stored.min_lines or 0) > limits.max_batch_requests:
        yield too_many_requests(None, limits), batch.bytes_read
    raw = open_upload(database, stored.id, stored.size, 0 if stored.is_gzip else batch.bytes_read)
    try:
        with readers.resume(batch, raw) if stored.is_gzip else raw as file:
            for item in read_lines(file, limits, batch.lines_read):
                yield item, file.tell()
    except ContentGone:
        yield INPUT_GONE, batch.bytes_read


def _lines_to_retry(database: Database, batch: Batch, original_id: str) -> Source:
    after, count, position = batch.lines_read, batch.total, batch.bytes_read
    limit = batch.retry_max_tokens
    to_retry = (~SUCCEEDED | jobs.c.is_cut_off) if limit else ~SUCCEEDED
    groups = read_in_groups(
        database,
        [*jobs.c["id", "custom_id", "is_cut_off", "result"], BODY_TEXT.label("body")],
        lines_of(original_id, after) & to_retry,
        size_of(jobs.c["body", "result"]),
        LINES_AT_ONCE,
        timeout=search_timeout(database, original_id),
    )
    for job_id, custom_id, is_cut_off, result, text, _ in chain.from_iterable(groups):
        count, position, body = count + 1, position + len(text), json.loads(text)
        if limit and is_cut_off:
            body = with_larger_limit(batch.endpoint, body, limit, result)
        yield BatchLine(line_number(job_id), custom_id, None, body), position
    with database.read() as connection:
        wanted = {"id": original_id, "tenant": batch.tenant}
        original = connection.execute(BATCH.by_id, wanted).first()
    if original is None or count != BATCH.read(original).lines_to_retry(limit):
        yield INPUT_GONE, position
