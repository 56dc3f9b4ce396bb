"""Stores an upload chunk by chunk. The file stays hidden until the upload is complete."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import sqlalchemy as sa

from jobs.db.bulk import delete_in_groups
from jobs.db.database import Database, now
from jobs.db.records import IdempotencyKey, Records
from jobs.db.tables.files import CHUNK_BYTES, FILE, PART, UNEXPIRED, File, file_chunks, files
from jobs.files.compression import check_gzip, is_gzip
from jobs.files.content import open_upload
from jobs.model.api_requests import UploadRequest
from jobs.model.errors import DiskFull, Refusal, Unavailable
from jobs.model.limits import Limits

# An upload that is idle for this long is assumed to belong to a dead process, and is erased.
STALLED_SECONDS = 600
CHUNKS_AT_ONCE = 16
# The request that gives up an upload erases this many groups of chunks. The retention task erases
# the rest, so that the client does not wait long for its error.
DISCARD_STEPS = 4


class Upload:
    def __init__(
        self, database: Database, tenant: str, expected_bytes: int = 0, part_of: str | None = None
    ) -> None:
        """Begin a file or, with `part_of`, a part of the multipart upload that has this id.

        Raise DiskFull at once if there is no room for `expected_bytes`.
        """
        database.space.require_room(expected_bytes)
        self._database = database
        self._records = Records(database, PART if part_of else FILE)
        self._tenant = tenant
        self._id = self._records.create(
            tenant, None, filename="", upload_id=part_of, expires_at=now() + STALLED_SECONDS
        ).id
        self._hash = hashlib.sha256()
        self._size = self._min_lines = 0
        self._is_gzip = False
        self._tail = b""

    def append(self, chunk: bytes) -> None:
        """Store the next chunk. Every chunk but the last must have exactly CHUNK_BYTES bytes."""
        self._database.space.require_room(len(chunk))
        with self._database.write() as connection:
            self._update(connection, expires_at=now() + STALLED_SECONDS)
            row = {"file_id": self._id, "number": self._size // CHUNK_BYTES, "content": chunk}
            connection.execute(file_chunks.insert(), row)
        if self._size == 0:
            self._is_gzip = is_gzip(chunk)
        self._hash.update(chunk)
        self._size += len(chunk)
        self._min_lines += _count_line_ends(self._tail + chunk) - _count_line_ends(self._tail)
        self._tail = chunk[-2:]

    def finish(
        self, filename: str, request: UploadRequest, limits: Limits, key_header: str | None
    ) -> File:
        """Check the file and make it visible, or raise Refusal."""
        seconds = request.expires_after.seconds if request.expires_after else None
        values = self.check_file(filename, seconds, limits)
        return self.commit(values, self.idempotency_key(key_header, request.fingerprint()))

    def check_file(self, filename: str, seconds: int | None, limits: Limits) -> dict[str, Any]:
        """Return the columns of a file that expires after `seconds`, or raise Refusal.

        A gzip file is stored as it was sent, so it is expanded here only to be checked.
        """
        size, min_lines = self._size, self._min_lines + self._tail.endswith(b"}")
        if self._is_gzip:
            size, min_lines = check_gzip(open_upload(self._database, self._id, size), size, limits)
        return {
            "filename": filename,
            "expires_at": seconds and files.c.created_at + seconds,
            "is_gzip": self._is_gzip,
            "expanded_size": size,
            "min_lines": min_lines,
        }

    def idempotency_key(self, header: str | None, fingerprint: str) -> IdempotencyKey | None:
        return IdempotencyKey.of(header, self._hash.hexdigest() + fingerprint)

    def commit(
        self,
        values: dict[str, Any],
        key: IdempotencyKey | None,
        first: Callable[[sa.Connection, str, int], None] | None = None,
    ) -> File:
        """Make the content visible with these columns, and return it.

        `first` is called with the id and the size in the same transaction, which it may abort. If
        the same upload was made before with `key`, discard this copy and return the earlier one.
        """
        while (earlier := self._records.replay(self._tenant, key)) is None:
            # The key is taken if a concurrent request has just committed it.
            with contextlib.suppress(sa.exc.IntegrityError), self._database.write() as connection:
                if first:
                    first(connection, self._id, self._size)
                return self._update(
                    connection,
                    size=self._size,
                    idempotency_key=key and key.digest,
                    fingerprint=key and key.fingerprint,
                    **values,
                )
        self.discard()
        return earlier

    def discard(self) -> None:
        """Erase the upload. If the database is down, the retention task does so later."""
        # A commit that got no reply may have taken effect, and a retry may be given that file.
        expire = files.update().where(files.c.id == self._id, files.c.size.is_(None))
        with contextlib.suppress(Unavailable):
            # On a full disk, erasing may succeed where this update fails.
            with contextlib.suppress(DiskFull), self._database.write() as connection:
                if not connection.execute(expire.values(expires_at=now())).rowcount:
                    return
            for _ in itertools.islice(erase_upload(self._database, self._id), DISCARD_STEPS):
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
        database, file_chunks.c.number, file_chunks.c.file_id == file_id, CHUNKS_AT_ONCE
    )
    with database.write() as connection:
        connection.execute(files.delete().where(files.c.id == file_id))
