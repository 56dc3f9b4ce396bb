"""OpenAI's Uploads API, which receives a file in parts, in any order, and then joins them.

Every change locks the upload's row before the rows of its parts.
"""

import hashlib
from collections.abc import Iterator

import sqlalchemy as sa

from jobs.db.database import Database, now
from jobs.db.records import IdempotencyKey, Records
from jobs.db.tables.files import (
    CHUNK_BYTES,
    FILE,
    PART,
    UPLOAD,
    File,
    MultipartUpload,
    UploadStatus,
    files,
    uploads,
)
from jobs.files.content import ContentGone, open_upload
from jobs.files.upload import Upload
from jobs.model.api_requests import MAX_PARTS, CompleteUploadRequest, MultipartUploadRequest
from jobs.model.errors import Refusal
from jobs.model.limits import Limits

LIFETIME_SECONDS = 3600
# The openai client sends a part up to three times if it gets no reply, and uses only one copy.
MAX_COPIES = 3


class MultipartUploads:
    def __init__(self, database: Database, limits: Limits) -> None:
        self._database = database
        self._limits = limits
        self._records = Records(database, UPLOAD)
        self._files = Records(database, FILE)
        self.get = self._records.get

    def create(
        self, tenant: str, request: MultipartUploadRequest, key: IdempotencyKey | None
    ) -> MultipartUpload:
        if request.bytes > (limit := self._limits.max_file_bytes):
            message = f"The file is larger than {limit:,} bytes (--max-file-bytes)."
            raise Refusal(message, code="file_too_large", param="bytes", status=413)
        if earlier := self._records.replay(tenant, key):
            return earlier
        # The parts are kept until the file that joins them is whole.
        self._database.space.require_room(2 * request.bytes)
        return self._records.create(
            tenant,
            key,
            status=UploadStatus.PENDING,
            expires_at=now() + LIFETIME_SECONDS,
            filename=request.filename,
            size=request.bytes,
            file_seconds=request.expires_after and request.expires_after.seconds,
        )

    def begin_part(self, upload: MultipartUpload, expected_bytes: int = 0) -> Upload:
        _require_pending(upload.status)
        return Upload(self._database, upload.tenant, expected_bytes, part_of=upload.id)

    def finish_part(self, upload: MultipartUpload, part: Upload, key_header: str | None) -> File:
        def count(connection: sa.Connection, _: str, size: int) -> None:
            _require_pending(_lock(connection, upload).status)
            update = uploads.update().filter_by(id=upload.id)
            update = update.values(
                num_parts=uploads.c.num_parts + 1, bytes_received=uploads.c.bytes_received + size
            )
            totals = update.returning(uploads.c.num_parts, uploads.c.bytes_received)
            num_parts, received = connection.execute(totals).one()
            if num_parts > MAX_PARTS or received > MAX_COPIES * upload.size:
                message = (
                    f"An upload takes {MAX_PARTS:,} parts, which together may hold {MAX_COPIES} "
                    f"times the {upload.size:,} bytes that it was created with."
                )
                raise Refusal(message, code="too_many_parts", param="data", status=413)

        key = part.idempotency_key(key_header, upload.id)
        return part.commit({"expires_at": upload.expires_at}, key, count)

    def complete(
        self, upload: MultipartUpload, request: CompleteUploadRequest
    ) -> tuple[MultipartUpload, File]:
        """Join the parts into a file. A refusal leaves the upload pending, with all of its parts.

        Repeating the request that completed the upload returns the same file.
        """
        try:
            _require_pending(upload.status)
            self._join(upload, request)
        except (Refusal, ContentGone) as error:
            # Another request may have completed or cancelled the upload in the meantime.
            current = self.get(upload.tenant, upload.id)
            if current.completion != request.fingerprint():
                _require_pending(current.status)
                if isinstance(error, ContentGone):
                    raise PART.not_found("part_ids") from error
                raise
        completed = self.get(upload.tenant, upload.id)
        return completed, self._files.get(upload.tenant, str(completed.file_id))

    def cancel(self, upload: MultipartUpload) -> MultipartUpload:
        with self._database.write() as connection:
            if (status := _lock(connection, upload).status) != UploadStatus.CANCELLED:
                _require_pending(status)
                _end(connection, upload, status=UploadStatus.CANCELLED)
        return self.get(upload.tenant, upload.id)

    def _join(self, upload: MultipartUpload, request: CompleteUploadRequest) -> None:
        def complete(connection: sa.Connection, file_id: str, _: int) -> None:
            # The upload may have expired while its parts were being joined, which does no harm.
            if (status := _lock(connection, upload).status) != UploadStatus.EXPIRED:
                _require_pending(status)
            values = {"file_id": file_id, "completion": request.fingerprint()}
            _end(connection, upload, status=UploadStatus.COMPLETED, **values)

        sizes = self._reserve_parts(upload, request.part_ids)
        file = Upload(self._database, upload.tenant, upload.size)
        md5 = hashlib.md5(usedforsecurity=False)
        try:
            for chunk in self._chunks(sizes):
                file.append(chunk)
                if request.md5:
                    md5.update(chunk)
            if request.md5 and request.md5.lower() != md5.hexdigest():
                message = f"The md5 of these parts, in this order, is {md5.hexdigest()}."
                raise Refusal(message, code="checksum_mismatch", param="md5")
            values = file.check_file(upload.filename, upload.file_seconds, self._limits)
            file.commit(values, None, complete)
        except BaseException:
            file.discard()
            raise

    def _reserve_parts(self, upload: MultipartUpload, part_ids: list[str]) -> dict[str, int]:
        """Return the size of each named part, in order, and keep the parts while they are read."""
        keep = files.update().where(files.c.upload_id == upload.id, PART.visible)
        keep = keep.values(expires_at=now() + LIFETIME_SECONDS).returning(files.c.id, files.c.size)
        with self._database.write() as connection:
            _require_pending(_lock(connection, upload).status)
            stored, sizes = {row.id: row.size for row in connection.execute(keep)}, {}
            for part_id in part_ids:
                if part_id in sizes or part_id not in stored:
                    fault = "is given twice" if part_id in sizes else "is not a part of this upload"
                    message = f"{part_id!r:.100} {fault}."
                    raise Refusal(message, code="invalid_value", param="part_ids")
                sizes[part_id] = stored[part_id]
            if (size := sum(sizes.values())) != upload.size:
                message = f"These parts have {size:,} bytes, and the upload has {upload.size:,}."
                raise Refusal(message, code="size_mismatch", param="part_ids")
        return sizes

    def _chunks(self, sizes: dict[str, int]) -> Iterator[bytes]:
        """Yield the content of the parts in chunks that are full, except for the last."""
        chunk = b""
        for part_id, size in sizes.items():
            part = open_upload(self._database, part_id, size)
            while len(chunk := chunk + part.read(CHUNK_BYTES - len(chunk))) == CHUNK_BYTES:
                yield chunk
                chunk = b""
        if chunk:
            yield chunk


def _lock(connection: sa.Connection, upload: MultipartUpload) -> MultipartUpload:
    wanted = {"id": upload.id, "tenant": upload.tenant}
    if (row := connection.execute(UPLOAD.by_id.with_for_update(), wanted).first()) is None:
        raise UPLOAD.not_found(None)
    return UPLOAD.read(row)


def _end(connection: sa.Connection, upload: MultipartUpload, **values: object) -> None:
    """End a locked upload, and leave its stored parts to the retention task.

    A part that is still arriving is refused and discarded by its own request.
    """
    connection.execute(uploads.update().filter_by(id=upload.id).values(**values))
    parts = files.update().where(files.c.upload_id == upload.id, PART.visible)
    connection.execute(parts.values(expires_at=now(), idempotency_key=None))


def _require_pending(status: UploadStatus) -> None:
    if status != UploadStatus.PENDING:
        message = f"The upload is {status}, so it can no longer change."
        raise Refusal(message, code="upload_not_pending", status=409)
