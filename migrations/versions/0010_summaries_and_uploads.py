"""A batch's summary, gzip files, uploads in parts, and the kind of each model."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    for name in ("reasoning_tokens", "lines_summarised"):
        op.add_column("batches", sa.Column(name, sa.BigInteger, nullable=False, server_default="0"))
    op.add_column("batches", sa.Column("summary", sa.Text))
    op.add_column("batches", sa.Column("retry_max_tokens", sa.Integer))
    op.add_column("jobs", sa.Column("line_bytes", sa.Integer))
    op.add_column("jobs", sa.Column("is_cut_off", sa.Boolean))
    op.add_column("models", sa.Column("kind", sa.Text))
    op.add_column("files", sa.Column("is_gzip", sa.Boolean))
    op.add_column("files", sa.Column("upload_id", Id))
    op.execute("CREATE INDEX files_by_upload ON files (upload_id) WHERE upload_id IS NOT NULL")
    op.create_table(
        "uploads",
        sa.Column("id", Id, primary_key=True),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("idempotency_key", sa.Text),
        sa.Column("fingerprint", sa.Text),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
        sa.Column("filename", sa.Text, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("num_parts", sa.Integer, nullable=False),
        sa.Column("bytes_received", sa.BigInteger, nullable=False),
        sa.Column("file_seconds", sa.Integer),
        sa.Column("file_id", Id),
        sa.Column("completion", sa.Text),
    )
    op.create_index("uploads_expiring", "uploads", ["expires_at"])
    op.execute("""
        CREATE UNIQUE INDEX uploads_by_key ON uploads (tenant, idempotency_key)
        WHERE idempotency_key IS NOT NULL
    """)
