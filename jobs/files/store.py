"""Uploads, lists, reads and deletes files for a client."""

from collections.abc import Iterator
from functools import partial

import sqlalchemy as sa

from jobs.batches.output import read_file
from jobs.db.database import Database, now
from jobs.db.records import Records
from jobs.db.tables.files import CHUNK_BYTES, FILE, UNEXPIRED, File, files
from jobs.files.content import ContentGone, open_upload
from jobs.files.upload import Upload

PURPOSES = {"batch": files.c.batch_id.is_(None), "batch_output": files.c.batch_id.is_not(None)}


class FileStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._records = Records(database, FILE)
        self.get = self._records.get

    def begin_upload(self, tenant: str, expected_bytes: int = 0) -> Upload:
        return Upload(self._database, tenant, expected_bytes)

    def page(
        self, tenant: str, limit: int, after: str | None, purpose: str | None, oldest_first: bool
    ) -> Iterator[File]:
        has_purpose = PURPOSES.get(purpose, sa.false()) if purpose else sa.true()
        return self._records.page(tenant, limit, after, has_purpose, oldest_first=oldest_first)

    def content(self, file: File, span: range) -> Iterator[bytes]:
        """Yield the file's bytes at the positions in `span`."""
        if file.batch_id:
            pieces = self._rendered(file, file.batch_id, span.start)
        else:
            reader = open_upload(self._database, file.id, file.size, span.start)
            pieces = iter(partial(reader.read, CHUNK_BYTES), b"")
        remaining = len(span)
        for piece in pieces:
            yield piece[:remaining]
            if (remaining := remaining - len(piece)) <= 0:
                break

    def delete(self, tenant: str, file_id: str) -> None:
        """Hide the file at once. The retention task erases it later, once no batch reads it."""
        self.get(tenant, file_id)
        update = files.update().where(FILE.with_id(tenant, file_id))
        with self._database.write() as connection:
            connection.execute(update.values(expires_at=now(), idempotency_key=None))

    def _rendered(self, file: File, batch_id: str, start: int) -> Iterator[bytes]:
        is_kept = sa.select(files.c.id).where(files.c.id == file.id, UNEXPIRED)
        for piece in read_file(self._database, batch_id, file.is_errors, start):
            # A file is hidden before its lines are erased. After that, the lines that remain would
            # be found at the wrong positions.
            with self._database.read() as connection:
                if connection.scalar(is_kept) is None:
                    raise ContentGone(f"{file.id} was deleted while it was being read")
            yield piece
