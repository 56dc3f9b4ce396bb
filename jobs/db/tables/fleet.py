"""The tables of workers, models, paused queues and leader leases."""

import sqlalchemy as sa

from jobs.db.columns import Id, JsonText, column_with_default, metadata

workers = sa.Table(
    "workers",
    metadata,
    sa.Column("id", Id, primary_key=True),
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("slots", sa.Integer, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
    # Workers with the same revision give the same answers.
    column_with_default("revision", sa.Text, ""),
    # `rate` and `recent_rates` store the worker's `Throughput`.
    column_with_default("rate", sa.Double, "0"),
    sa.Column("recent_rates", JsonText),
    column_with_default("kv_use", sa.Double, "0"),
)


models = sa.Table(
    "models",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("created_at", sa.Double, nullable=False),
)


pauses = sa.Table(
    "pauses",
    metadata,
    sa.Column("model", sa.Text, primary_key=True),
    sa.Column("priority", sa.SmallInteger, primary_key=True, autoincrement=False),
)


leases = sa.Table(
    "leases",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("holder", Id, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
)
