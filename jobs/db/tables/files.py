"""The tables of files, of the chunks that hold their content, and of uploads in parts."""

from dataclasses import dataclass
from enum import StrEnum

import sqlalchemy as sa

from jobs.db.columns import Id, JsonText, metadata, owned_table, partial_index
from jobs.db.database import has_not_passed, now
from jobs.db.records import RecordType

CHUNK_BYTES = 2**20

files = owned_table(
    "files",
    sa.Column("expires_at", sa.Double),  # An expired file is hidden at once, and erased later.
    sa.Column("size", sa.BigInteger),  # The size is null until the upload is complete.
    # A batch's output and error files have no chunks, because they are rendered from its jobs.
    sa.Column("batch_id", Id),
    sa.Column("is_errors", sa.Boolean, nullable=False, default=False),
    sa.Column("filename", JsonText, nullable=False),
    # This lower bound on an upload's line count lets a file with too many lines be refused unread.
    sa.Column("min_lines", sa.BigInteger),
    # This is true for gzip that was found to be whole, and to expand to no more than the limits.
    sa.Column("is_gzip", sa.Boolean),
    # A part of a multipart upload is stored and erased like a file, but is never shown as one.
    sa.Column("upload_id", Id),
    # This differs from `size` only for gzip. It is null for a file from an earlier release.
    sa.Column("expanded_size", sa.BigInteger),
)
partial_index("files_by_upload", files.c.upload_id.is_not(None), files.c.upload_id)
sa.Index("files_by_tenant", files.c.tenant, files.c.id)
sa.Index("files_by_age", files.c.created_at)
partial_index("files_expiring", files.c.expires_at.is_not(None), files.c.expires_at)

file_chunks = sa.Table(
    "file_chunks",
    metadata,
    sa.Column("file_id", Id, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    # Every chunk but a file's last has exactly CHUNK_BYTES bytes.
    sa.Column("content", sa.LargeBinary, nullable=False),
)

uploads = owned_table(
    "uploads",
    sa.Column("status", sa.Text, nullable=False),  # An expired upload is still stored as pending.
    sa.Column("expires_at", sa.Double, nullable=False),
    sa.Column("filename", JsonText, nullable=False),
    sa.Column("size", sa.BigInteger, nullable=False),  # The client declares the size in advance.
    sa.Column("num_parts", sa.Integer, nullable=False, default=0),
    sa.Column("bytes_received", sa.BigInteger, nullable=False, default=0),
    # If this is set, the finished file expires this many seconds after it is created.
    sa.Column("file_seconds", sa.Integer),
    sa.Column("file_id", Id),
    # This is the fingerprint of the request that completed the upload, so that it can be repeated.
    sa.Column("completion", sa.Text),
)
sa.Index("uploads_expiring", uploads.c.expires_at)


@dataclass(frozen=True, slots=True)
class File:
    id: str
    filename: str
    size: int
    created_at: float
    expires_at: float | None
    batch_id: str | None
    is_errors: bool


class UploadStatus(StrEnum):
    PENDING = "pending"
    COMPLETED = "completed"
    CANCELLED = "cancelled"
    EXPIRED = "expired"


@dataclass(frozen=True, slots=True)
class MultipartUpload:
    id: str
    tenant: str
    status: UploadStatus
    filename: str
    size: int
    created_at: float
    expires_at: float
    file_seconds: int | None
    file_id: str | None
    completion: str | None


UNEXPIRED = has_not_passed(files.c.expires_at)
_IS_STORED = files.c.size.is_not(None) & UNEXPIRED
FILE = RecordType("file", "file-", files, File, visible=_IS_STORED & files.c.upload_id.is_(None))
PART = RecordType("part", "part_", files, File, visible=_IS_STORED & files.c.upload_id.is_not(None))

_HAS_EXPIRED = (uploads.c.status == UploadStatus.PENDING) & (uploads.c.expires_at <= now())
_STATUS = sa.case((_HAS_EXPIRED, UploadStatus.EXPIRED.value), else_=uploads.c.status)
UPLOAD = RecordType("upload", "upload_", uploads, MultipartUpload, computed={"status": _STATUS})
