"""Uploads, lists, reads and deletes files for a client."""

from collections.abc import Iterator
from functools import partial

import sqlalchemy as sa

from jobs.batches.output import read_file
from jobs.db.database import Database, now
from jobs.db.records import Records
from jobs.db.tables.files import CHUNK_BYTES, FILE, File, files
from jobs.files.content import open_upload
from jobs.files.upload import Upload

PURPOSES = {"batch": files.c.batch_id.is_(None), "batch_output": files.c.batch_id.is_not(None)}


class FileStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._records = Records(database, FILE)
        self.get = self._records.get

    def begin_upload(self, tenant: str) -> Upload:
        return Upload(self._database, tenant)

    def page(
        self, tenant: str, limit: int, after: str | None, purpose: str | None, oldest_first: bool
    ) -> list[File]:
        has_purpose = PURPOSES.get(purpose, sa.false()) if purpose else sa.true()
        return self._records.page(tenant, limit, after, has_purpose, oldest_first=oldest_first)

    def content(self, file: File) -> Iterator[bytes]:
        if file.batch_id:
            return read_file(self._database, file.batch_id, file.is_errors)
        return iter(partial(open_upload(self._database, file.id).read, CHUNK_BYTES), b"")

    def delete(self, tenant: str, file_id: str) -> None:
        """Hide the file at once. The retention task erases it later, once no batch reads it."""
        self.get(tenant, file_id)
        update = files.update().where(FILE.with_id(tenant, file_id))
        with self._database.write() as connection:
            connection.execute(update.values(expires_at=now(), idempotency_key=None))
