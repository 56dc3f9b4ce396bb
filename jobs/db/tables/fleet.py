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
    # The revision identifies the worker's weights and generation defaults. The response cache
    # reuses a result only while a live worker has the revision that produced it.
    column_with_default("revision", sa.Text, ""),
    # `rate` is the worker's speed while it is busy, in estimated tokens per second. `recent_rates`
    # lists its recent speed for each priority tier, averaged over idle time too.
    column_with_default("rate", sa.Double, "0"),
    sa.Column("recent_rates", JsonText),
    column_with_default("kv_use", sa.Double, "0"),
    sa.Column("is_upstream", sa.Boolean, nullable=False, server_default=sa.false()),
    # A worker whose upstream server is down stays in the fleet, with no slots and with this reason.
    sa.Column("unready_reason", sa.Text),
)


models = sa.Table(
    "models",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("created_at", sa.Double, nullable=False),
    # This is true if the model's latest workers all send their jobs to upstream servers.
    sa.Column("is_upstream", sa.Boolean, nullable=False, server_default=sa.false()),
    # This `ModelKind` is null until a worker has loaded the model, and for an upstream model.
    sa.Column("kind", sa.Text),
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
