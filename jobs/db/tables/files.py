"""The tables of files and of the chunks that hold their content."""

from dataclasses import dataclass

import sqlalchemy as sa

from jobs.db.columns import Id, JsonText, metadata, owned_table, partial_index
from jobs.db.database import now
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
)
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


@dataclass(frozen=True, slots=True)
class File:
    id: str
    filename: str
    size: int
    created_at: float
    expires_at: float | None
    batch_id: str | None
    is_errors: bool


UNEXPIRED = files.c.expires_at.is_(None) | (files.c.expires_at > now())
FILE = RecordType("file", "file-", files, File, visible=files.c.size.is_not(None) & UNEXPIRED)
