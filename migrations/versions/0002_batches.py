"""Files and batches."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
COUNTERS = (
    *("bytes_read", "lines_read", "lines_swept"),
    *("total", "completed", "failed", "output_bytes", "error_bytes"),
    *("input_tokens", "cached_tokens", "output_tokens"),
)


def _create_owned(name: str, *columns: sa.Column[Any]) -> None:
    op.create_table(
        name,
        sa.Column("id", Id, primary_key=True),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("idempotency_key", sa.Text),
        sa.Column("fingerprint", sa.Text),
        *columns,
    )
    op.execute(f"CREATE INDEX {name}_by_tenant ON {name} (tenant, id)")
    op.execute(
        f"CREATE UNIQUE INDEX {name}_by_key ON {name} (tenant, idempotency_key)"
        " WHERE idempotency_key IS NOT NULL"
    )


def upgrade() -> None:
    _create_owned(
        "files",
        sa.Column("expires_at", sa.Double),
        sa.Column("size", sa.BigInteger),
        sa.Column("batch_id", Id),
        sa.Column("is_errors", sa.Boolean, nullable=False),
        sa.Column("filename", sa.Text, nullable=False),
    )
    op.create_table(
        "file_chunks",
        sa.Column("file_id", Id, primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    if op.get_bind().dialect.name == "postgresql":  # compressing would take most of an upload
        op.execute("ALTER TABLE file_chunks ALTER content SET STORAGE EXTERNAL")
    _create_owned(
        "batches",
        sa.Column("endpoint", sa.Text, nullable=False),
        sa.Column("input_file_id", Id, nullable=False),
        sa.Column("retry_of", Id),
        sa.Column("model_override", sa.Text),
        sa.Column("default_model", sa.Text),
        sa.Column("model", sa.Text),
        sa.Column("priority", sa.SmallInteger, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("completion_window", sa.Text, nullable=False),
        sa.Column("expires_at", sa.Double),
        sa.Column("validated_at", sa.Double),
        sa.Column("cancelling_at", sa.Double),
        sa.Column("finished_at", sa.Double),
        sa.Column("due_at", sa.Double),
        sa.Column("leased_until", sa.Double),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in COUNTERS),
        sa.Column("output_file_id", Id),
        sa.Column("error_file_id", Id),
        sa.Column("output_seconds", sa.Integer),
        sa.Column("webhook_url", sa.Text),
        sa.Column("errors", sa.Text, nullable=False),
        sa.Column("metadata", sa.Text),
    )
    op.create_table(
        "feeds",
        sa.Column("batch_id", Id, primary_key=True),
        sa.Column("model", sa.Text, primary_key=True),
        sa.Column("last_line", sa.BigInteger, nullable=False),
    )
    for index in (
        "files_by_age ON files (created_at)",
        "files_expiring ON files (expires_at) WHERE expires_at IS NOT NULL",
        "batches_due ON batches (due_at) WHERE due_at IS NOT NULL",
        "batches_ended ON batches (finished_at) WHERE finished_at IS NOT NULL",
    ):
        op.execute(f"CREATE INDEX {index}")
