"""Tenants' secrets, webhook endpoints, and deliveries."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "tenants",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("webhook_secret", sa.Text, nullable=False),
    )
    op.create_table(
        "webhook_endpoints",
        sa.Column("id", Id, primary_key=True),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("idempotency_key", sa.Text),
        sa.Column("fingerprint", sa.Text),
        sa.Column("updated_at", sa.Double, nullable=False),
        sa.Column("enabled", sa.Boolean, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("url", sa.Text, nullable=False),
        sa.Column("event_types", sa.Text, nullable=False),
        sa.Column("secret", sa.Text, nullable=False),
        sa.Column("old_secret", sa.Text),
        sa.Column("old_secret_expires_at", sa.Double),
    )
    op.create_table(
        "webhook_deliveries",
        sa.Column("id", Id, primary_key=True),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("event_id", Id, nullable=False),
        sa.Column("event_type", sa.Text, nullable=False),
        sa.Column("subject_id", Id, nullable=False),
        sa.Column("endpoint_id", Id),
        sa.Column("url", sa.Text, nullable=False),
        sa.Column("receiver", Id, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("due_at", sa.Double),
        sa.Column("leased_until", sa.Double),
        sa.Column("finished_at", sa.Double),
        sa.Column("attempts", sa.Text, nullable=False),
    )
    for index in (
        "UNIQUE INDEX webhook_endpoints_by_key ON webhook_endpoints (tenant, idempotency_key)"
        " WHERE idempotency_key IS NOT NULL",
        "INDEX webhook_endpoints_by_tenant ON webhook_endpoints (tenant, id)",
        "INDEX deliveries_by_tenant ON webhook_deliveries (tenant, id)",
        "INDEX deliveries_by_status ON webhook_deliveries (tenant, status, id)",
        "INDEX deliveries_due ON webhook_deliveries (receiver, due_at) WHERE due_at IS NOT NULL",
        "INDEX deliveries_leased ON webhook_deliveries (leased_until)"
        " WHERE leased_until IS NOT NULL",
        "INDEX deliveries_ended ON webhook_deliveries (finished_at) WHERE finished_at IS NOT NULL",
    ):
        op.execute(f"CREATE {index}")
