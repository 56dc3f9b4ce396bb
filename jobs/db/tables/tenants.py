"""The tables of tenants and their API keys."""

import sqlalchemy as sa

from jobs.db.columns import Id, column_with_default, metadata

tenants = sa.Table(
    "tenants",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    # This secret signs the events that go to a job's or a batch's own `webhook_url`.
    sa.Column("webhook_secret", sa.Text, nullable=False),
    column_with_default("weight", sa.Double, "1"),
    sa.Column("max_running", sa.Integer),
    column_with_default("reserved_slots", sa.Integer, "0"),
    sa.Column("requests_per_minute", sa.Double),
    column_with_default("max_priority", sa.SmallInteger, "0"),
    # This time is the state of the `requests_per_minute` limit. Each counted request moves it
    # forward, and requests are refused while it is too far ahead of the clock.
    column_with_default("paid_until", sa.Double, "0"),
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
    # A revoked key keeps its row, so revoking the last key does not turn authentication off.
    sa.Column("revoked_at", sa.Double),
)
