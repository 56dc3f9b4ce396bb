"""The tables of tenants and their API keys."""

import sqlalchemy as sa

from jobs.db.columns import Id, defaulted, metadata

tenants = sa.Table(
    "tenants",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("webhook_secret", sa.Text, nullable=False),  # signs for a job's own `webhook_url`
    defaulted("weight", sa.Double, "1"),
    sa.Column("max_running", sa.Integer),
    defaulted("reserved_slots", sa.Integer, "0"),
    sa.Column("requests_per_minute", sa.Double),
    defaulted("max_priority", sa.SmallInteger, "0"),
    defaulted("paid_until", sa.Double, "0"),  # by the requests that it has made
)

api_keys = sa.Table(
    "api_keys",
    metadata,
    sa.Column("id", Id, primary_key=True),
    sa.Column("digest", Id, nullable=False, unique=True),
    sa.Column("hint", sa.Text, nullable=False),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("is_admin", sa.Boolean, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("revoked_at", sa.Double),  # the row stays, so that the service never opens again
)
