"""Jobs, the workers that run them, the known models, and the dispatcher's lease."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "jobs",
        sa.Column("id", Id, primary_key=True),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("idempotency_key", sa.Text),
        sa.Column("fingerprint", sa.Text),
        sa.Column("endpoint", sa.Text, nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("priority", sa.SmallInteger),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("worker_id", Id),
        sa.Column("expires_at", sa.Double),
        sa.Column("dispatched_at", sa.Double),
        sa.Column("message_id", Id),
        sa.Column("started_at", sa.Double),
        sa.Column("finished_at", sa.Double),
        sa.Column("batch_id", Id),
        sa.Column("end_number", sa.Integer),
        sa.Column("custom_id", Id),
        sa.Column("webhook_url", sa.Text),
        sa.Column("metadata", sa.Text, nullable=False),
        sa.Column("error", sa.Text),
        sa.Column("result", sa.Text),
        sa.Column("body", sa.Text, nullable=False),
    )
    for index in (
        "INDEX jobs_by_tenant ON jobs (tenant, id) WHERE batch_id IS NULL",
        "INDEX jobs_by_status ON jobs (tenant, status, id) WHERE batch_id IS NULL",
        "UNIQUE INDEX jobs_by_key ON jobs (tenant, idempotency_key)"
        " WHERE idempotency_key IS NOT NULL",
        "INDEX jobs_queued ON jobs (model, priority, id)"
        " WHERE status = 'queued' AND priority IS NOT NULL",
        "INDEX jobs_dispatched ON jobs (dispatched_at)"
        " WHERE status = 'queued' AND dispatched_at IS NOT NULL",
        "INDEX jobs_expiring ON jobs (expires_at)"
        " WHERE status = 'queued' AND expires_at IS NOT NULL",
        "INDEX jobs_running ON jobs (worker_id) WHERE status = 'in_progress'",
        "INDEX jobs_ended ON jobs (finished_at) WHERE batch_id IS NULL AND finished_at IS NOT NULL",
        "INDEX lines_ended ON jobs (batch_id, end_number) WHERE end_number IS NOT NULL",
    ):
        op.execute(f"CREATE {index}")

    op.create_table(
        "workers",
        sa.Column("id", Id, primary_key=True),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("slots", sa.Integer, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
    )
    op.create_table(
        "models",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("created_at", sa.Double, nullable=False),
    )
    op.create_table(
        "leases",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("holder", Id, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
    )
