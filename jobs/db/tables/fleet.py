"""The tables of workers, models, routes, paused queues and leader leases."""

import sqlalchemy as sa

from jobs.db.columns import Id, JsonText, column_with_default, metadata
from jobs.db.database import now

workers = sa.Table(
    "workers",
    metadata,
    sa.Column("id", Id, primary_key=True),
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("slots", sa.Integer, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
    # The cache tag identifies the worker's weights and generation defaults. The response cache
    # reuses a result only while a live worker has the tag that produced it.
    column_with_default("cache_tag", sa.Text, ""),
    # `rate` is the worker's speed while it is busy, in estimated tokens per second. `recent_rates`
    # lists its recent speed for each priority tier, averaged over idle time too.
    column_with_default("rate", sa.Double, "0"),
    sa.Column("recent_rates", JsonText),
    column_with_default("kv_use", sa.Double, "0"),
    sa.Column("is_upstream", sa.Boolean, nullable=False, server_default=sa.false()),
    # A worker whose upstream server is down stays in the fleet, with no slots and with this reason.
    sa.Column("unready_reason", sa.Text),
    # These three are the fields of `ServedWeights`.
    *(sa.Column(name, sa.Text) for name in ("source", "revision", "fingerprint")),
    # A worker on standby has no slots now, but loads its model when the backlog needs it.
    column_with_default("is_standby", sa.Boolean, sa.false()),
)
ALIVE = workers.c.expires_at > now()


models = sa.Table(
    "models",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("created_at", sa.Double, nullable=False),
    # This is true if the model's latest workers all send their jobs to upstream servers.
    sa.Column("is_upstream", sa.Boolean, nullable=False, server_default=sa.false()),
    # This `ModelKind` is null until a worker has loaded the model, and for an upstream model.
    sa.Column("kind", sa.Text),
    # A retired model takes no new jobs. Its row stays for a while, so no heartbeat brings it back.
    # Its waiting work moves to `successor`, is cancelled, or else still runs on the model itself.
    sa.Column("retired_at", sa.Double),
    sa.Column("successor", sa.Text),
    column_with_default("cancels_work", sa.Boolean, sa.false()),
)


routes = sa.Table(
    "routes",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("tenant", sa.Text, nullable=False),  # This tenant gets the route's webhook events.
    # This maps each model to its share of the jobs. The first model is the baseline.
    sa.Column("shares", JsonText, nullable=False),
    sa.Column("guard", sa.Boolean, nullable=False),
    sa.Column("webhook_url", sa.Text),
    # An operator last changed the shares at this time. The next two columns begin then.
    sa.Column("changed_at", sa.Double, nullable=False),
    sa.Column("rollbacks", JsonText, nullable=False),
    sa.Column("stats", JsonText, nullable=False),  # This maps a model to its `VersionStats`.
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
