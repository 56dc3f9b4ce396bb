"""The tables of workers, models, paused queues and leader leases."""

import sqlalchemy as sa

from jobs.db.columns import Id, JsonText, defaulted, metadata

workers = sa.Table(
    "workers",
    metadata,
    sa.Column("id", Id, primary_key=True),
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("slots", sa.Integer, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
    defaulted("revision", sa.Text, ""),  # workers with the same one give the same answers
    defaulted("rate", sa.Double, "0"),  # these two are its `Rates`
    sa.Column("recent_rates", JsonText),
    defaulted("kv_use", sa.Double, "0"),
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
