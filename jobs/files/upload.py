"""Stores an upload chunk by chunk. The file stays hidden until the upload is complete."""

import hashlib
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from jobs.db.bulk import delete_in_groups
from jobs.db.database import Database, now
from jobs.db.records import IdempotencyKey, Records
from jobs.db.tables.files import CHUNK_BYTES, FILE, UNEXPIRED, File, file_chunks, files
from jobs.model.api_requests import UploadRequest
from jobs.model.errors import Refusal

# An upload that is idle for this long is assumed to belong to a dead process, and is erased.
STALLED_SECONDS = 600


class Upload:
    def __init__(self, database: Database, tenant: str) -> None:
        self._database = database
        self._records = Records(database, FILE)
        self._tenant = tenant
        self._id = self._records.create(
            tenant, None, filename="", expires_at=now() + STALLED_SECONDS
        ).id
        self._hash = hashlib.sha256()
        self._size = self._min_lines = 0
        self._tail = b""

    def append(self, chunk: bytes) -> None:
        """Store the next chunk. Every chunk but the last must have exactly CHUNK_BYTES bytes."""
        with self._database.write() as connection:
            self._update(connection, expires_at=now() + STALLED_SECONDS)
            row = {"file_id": self._id, "number": self._size // CHUNK_BYTES, "content": chunk}
            connection.execute(file_chunks.insert(), row)
        self._hash.update(chunk)
        self._size += len(chunk)
        self._min_lines += _count_line_ends(self._tail + chunk) - _count_line_ends(self._tail)
        self._tail = chunk[-2:]

    def finish(self, filename: str, request: UploadRequest, key_header: str | None) -> File:
        """Make the file visible, and return it.

        If the same upload was made before with this idempotency key, discard this copy and return
        the earlier file.
        """
        key = IdempotencyKey.of(key_header, self._hash.hexdigest() + request.fingerprint())
        expiry = request.expires_after
        try:
            with self._database.write() as connection:
                return self._update(
                    connection,
                    size=self._size,
                    min_lines=self._min_lines + self._tail.endswith(b"}"),
                    filename=filename,
                    expires_at=expiry and files.c.created_at + expiry.seconds,
                    idempotency_key=key and key.digest,
                    fingerprint=key and key.fingerprint,
                )
        except sa.exc.IntegrityError:
            if (first := self._records.replay(self._tenant, key)) is None:
                return self.finish(filename, request, key_header)
        self.discard()
        return first

    def discard(self) -> None:
        for _ in erase_upload(self._database, self._id):
            pass

    def _update(self, connection: sa.Connection, **values: Any) -> File:
        update = files.update().where(files.c.id == self._id, UNEXPIRED).values(**values)
        if (row := connection.execute(update.returning(*FILE.columns)).first()) is None:
            message = f"The upload stalled for {STALLED_SECONDS} seconds."
            raise Refusal(message, code="upload_stalled", status=408)
        return FILE.read(row)


def _count_line_ends(text: bytes) -> int:
    """Count the lines that end in a closing brace, as a lower bound on the number of requests.

    A file with too many requests can then be refused without being parsed.
    """
    return text.count(b"}\n") + (text.count(b"}\r\n") if b"\r" in text else 0)


def erase_upload(database: Database, file_id: str) -> Iterator[None]:
    yield from delete_in_groups(
        database, file_chunks.c.number, file_chunks.c.file_id == file_id, 16
    )
    with database.write() as connection:
        connection.execute(files.delete().where(files.c.id == file_id))
