"""The journal and the survey, paused queues, a worker's KV use, and what a feed has left."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("workers", sa.Column("kv_use", sa.Double, nullable=False, server_default="0"))
    op.create_table(
        "pauses",
        sa.Column("model", sa.Text, primary_key=True),
        sa.Column("priority", sa.SmallInteger, primary_key=True, autoincrement=False),
    )
    op.create_table(
        "journal",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("ended", sa.Text, nullable=False),
        sa.Column("totals", sa.Text, nullable=False),
    )
    survey = op.create_table(
        "survey",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("totals", sa.Text, nullable=False),
        sa.Column("findings", sa.Text, nullable=False),
        sa.Column("scalers", sa.Text, nullable=False),
    )
    op.bulk_insert(survey, [{"id": 1, "totals": "[]", "findings": "{}", "scalers": "{}"}])
    op.execute("DELETE FROM feeds")
    op.execute("""
        INSERT INTO feeds SELECT batch_id, model, count(*), sum(tokens) FROM jobs
        WHERE status IN ('queued', 'in_progress')
            AND batch_id IN (SELECT id FROM batches WHERE finished_at IS NULL)
        GROUP BY batch_id, model
    """)
