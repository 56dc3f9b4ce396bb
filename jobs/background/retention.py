"""Erases deleted and expired files, uploads, batches, jobs and deliveries, a few at a time."""

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from jobs.batches.counts import erase_examples
from jobs.batches.output import in_file, search_timeout
from jobs.db.bulk import delete_in_groups
from jobs.db.database import Database, Row, now
from jobs.db.records import Condition
from jobs.db.tables.batches import INGESTING, batches, lines_of
from jobs.db.tables.files import files, uploads
from jobs.db.tables.jobs import SINGLE_ENDED, jobs
from jobs.db.tables.webhooks import deliveries
from jobs.files.upload import erase_upload
from jobs.queue.store import erase_jobs

ROWS_AT_ONCE = 500


class Retention:
    def __init__(self, database: Database, seconds: float) -> None:
        self._database = database
        self._cutoff = now() - seconds

    def steps(self) -> Iterator[None]:
        """Erase everything that has expired, and yield wherever the caller may stop.

        A file or batch is kept while a new batch is still reading its input from it. Child rows
        are erased before their file or batch, so a crash leaves no orphans.
        """
        for _ in self._erase_all():
            yield
            # SQLite searches its list of free pages for each page that it gives back. If erasing
            # ran ahead, the time to shrink would grow with the square of the size.
            yield from self._database.space.shrink()

    def _erase_all(self) -> Iterator[None]:
        yield from self._erase_files(files.c.expires_at <= now())
        yield from self._erase_files(files.c.created_at <= self._cutoff)
        yield from self._erase_batches()
        yield from self._erase_jobs()
        yield from self._erase_rows(deliveries, deliveries.c.finished_at <= self._cutoff)
        yield from self._erase_rows(uploads, uploads.c.expires_at <= self._cutoff)

    def _erase_files(self, which: Condition) -> Iterator[None]:
        being_read = sa.exists().where(
            INGESTING,
            (batches.c.input_file_id == files.c.id) | (batches.c.retry_of == files.c.batch_id),
        )
        query = sa.select(files.c.id, files.c.batch_id, files.c.is_errors).where(which, ~being_read)
        while found := self._first(query):
            file_id, batch_id, is_errors = found
            hide = files.update().where(files.c.id == file_id)
            self._execute(hide.values(expires_at=now(), idempotency_key=None))
            if batch_id:
                with self._database.write() as connection:
                    erase_examples(connection, batch_id, is_errors)
                lines = in_file(batch_id, is_errors)
                timeout = search_timeout(self._database, batch_id)
                yield from delete_in_groups(self._database, jobs.c.id, lines, timeout=timeout)
            yield from erase_upload(self._database, file_id)
            yield

    def _erase_batches(self) -> Iterator[None]:
        retried = sa.select(batches.c.retry_of).where(INGESTING, batches.c.retry_of.is_not(None))
        query = sa.select(batches.c.id).where(
            batches.c.finished_at <= self._cutoff, batches.c.id.not_in(retried.correlate(None))
        )
        while found := self._first(query):
            yield from delete_in_groups(self._database, jobs.c.id, lines_of(found.id))
            self._execute(batches.delete().where(batches.c.id == found.id))
            yield

    def _erase_jobs(self) -> Iterator[None]:
        group = _next_ids(jobs, SINGLE_ENDED & (jobs.c.finished_at <= self._cutoff))
        while self._first(group):
            with self._database.write() as connection:
                erase_jobs(connection, jobs.c.id.in_(group))
            yield

    def _erase_rows(self, table: sa.Table, which: Condition) -> Iterator[None]:
        group = _next_ids(table, which)
        while self._first(group):
            self._execute(table.delete().where(table.c.id.in_(group)))
            yield

    def _first(self, query: sa.Select[*tuple[Any, ...]]) -> Row | None:
        with self._database.read() as connection:
            return connection.execute(query.limit(1)).first()

    def _execute(self, statement: sa.Executable) -> None:
        with self._database.write() as connection:
            connection.execute(statement)


def _next_ids(table: sa.Table, which: Condition) -> sa.Select[Any]:
    return sa.select(table.c.id).where(which).limit(ROWS_AT_ONCE).correlate(None)
