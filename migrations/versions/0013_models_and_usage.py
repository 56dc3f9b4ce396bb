"""The weights behind workers and answers, routes, retired models, usage and the history."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    # Alembic would copy a whole SQLite table to rename a column.
    for table, old, new in (
        ("jobs", "revision", "cache_tag"),
        ("workers", "revision", "cache_tag"),
        ("jobs", "is_pinned", "was_taken_back"),
    ):
        op.execute(f"ALTER TABLE {table} RENAME COLUMN {old} TO {new}")
    for table, names in {
        "jobs": ("weights", "route"),
        "workers": ("source", "revision", "fingerprint"),
        "models": ("successor",),
        "feeds": ("pin", "moving_to"),
        "journal": ("usage",),
    }.items():
        for name in names:
            op.add_column(table, sa.Column(name, sa.Text))
    for table, name in (
        ("workers", "is_standby"),
        ("models", "cancels_work"),
        ("batches", "pin_weights"),
    ):
        op.add_column(table, sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("models", sa.Column("retired_at", sa.Double))
    op.add_column("journal", sa.Column("at", sa.Double))
    for name, empty in (("answered_by", "[]"), ("routed", "{}"), ("carried_pins", "{}")):
        op.add_column("batches", sa.Column(name, sa.Text, nullable=False, server_default=empty))
    op.execute("CREATE INDEX batches_retrying ON batches (retry_of, id) WHERE retry_of IS NOT NULL")
    op.create_table(
        "routes",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("shares", sa.Text, nullable=False),
        sa.Column("guard", sa.Boolean, nullable=False),
        sa.Column("webhook_url", sa.Text),
        sa.Column("changed_at", sa.Double, nullable=False),
        sa.Column("rollbacks", sa.Text, nullable=False),
        sa.Column("stats", sa.Text, nullable=False),
    )
    counts = ("jobs", "input_tokens", "cached_tokens", "output_tokens")
    op.create_table(
        "daily_usage",
        *(sa.Column(name, sa.Text, primary_key=True) for name in ("tenant", "day", "model")),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in counts),
    )
    op.create_table(
        "history",
        sa.Column("step_seconds", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("starts_at", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("activity", sa.Text, nullable=False),
    )
