"""The tables for operating: the journal of metrics, what the monitor makes of it, and ballast."""

import sqlalchemy as sa

from jobs.db.columns import JsonText, metadata

journal = sa.Table(
    "journal",
    metadata,
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("ended", JsonText, nullable=False),
    sa.Column("totals", JsonText, nullable=False),
    # These two are null in an entry from an earlier release. `usage` sums up `ended`, as rows of a
    # tenant, a model and the `USAGE_COUNTS`.
    sa.Column("usage", JsonText),
    sa.Column("at", sa.Double),
)

USAGE_COUNTS = ("jobs", "input_tokens", "cached_tokens", "output_tokens")
daily_usage = sa.Table(
    "daily_usage",
    metadata,
    # A day is a date in UTC, such as 2027-01-31.
    *(sa.Column(name, sa.Text, primary_key=True) for name in ("tenant", "day", "model")),
    *(sa.Column(name, sa.BigInteger, nullable=False) for name in USAGE_COUNTS),
)

# Each row holds the `StepActivity` of one step of a chart.
history = sa.Table(
    "history",
    metadata,
    sa.Column("step_seconds", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("starts_at", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("activity", JsonText, nullable=False),
)

# This table has exactly one row, which the monitor updates.
snapshot = sa.Table(
    "survey",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("totals", JsonText, nullable=False),
    # `findings` holds the monitor's latest report on the queues and models (a `Snapshot`).
    sa.Column("findings", JsonText, nullable=False),
    # Each model's autoscaler state is stored, so that another monitor can take over.
    sa.Column("scalers", JsonText, nullable=False),
)

# This table holds no rows. On PostgreSQL, its empty pages are the room that is kept in reserve.
ballast = sa.Table("ballast", metadata, sa.Column("filler", sa.CHAR(400), nullable=False))
