"""The tables of jobs, workers and tenants, as the newest revision in `migrations/` leaves them."""

import json
from typing import Any

import sqlalchemy as sa

from jobs.database import now
from jobs.states import Move, Status

_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)


def to_json(value: object) -> str:
    return _ENCODER.encode(value)


class JsonText(sa.TypeDecorator[Any]):
    """JSON as ASCII text. PostgreSQL's jsonb and text both refuse a NUL character."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str | None:
        return None if value is None else to_json(value)

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Any:
        return None if value is None else json.loads(value)


# Compared byte by byte, whatever the database's locale.
Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

metadata = sa.MetaData()


def partial_index(
    name: str, where: sa.ColumnElement[bool], *columns: sa.Column[Any], unique: bool = False
) -> None:
    sa.Index(name, *columns, unique=unique, sqlite_where=where, postgresql_where=where)


def filled(name: str, kind: Any, default: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, server_default=default)


def owned_table(name: str, *columns: sa.Column[Any]) -> sa.Table:
    """A table of things that tenants create."""
    table = sa.Table(
        name,
        metadata,
        sa.Column("id", Id, primary_key=True),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("idempotency_key", sa.Text),  # hashed
        sa.Column("fingerprint", sa.Text),  # of the request that first used the key
        *columns,
    )
    key = table.c.idempotency_key
    partial_index(f"{name}_by_key", key.is_not(None), table.c.tenant, key, unique=True)
    return table


jobs = owned_table(
    "jobs",
    sa.Column("endpoint", sa.Text, nullable=False),
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("priority", sa.SmallInteger),  # null for a line, which has its batch's
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("attempts", sa.Integer, nullable=False, default=0),
    sa.Column("worker_id", Id),
    sa.Column("expires_at", sa.Double),
    sa.Column("dispatched_at", sa.Double),  # set while its id should be on the broker
    sa.Column("message_id", Id),  # the first of the ids that went there together with it
    sa.Column("started_at", sa.Double),
    sa.Column("finished_at", sa.Double),
    sa.Column("batch_id", Id),
    sa.Column("end_number", sa.Integer),  # 1 for the first line of its batch to end
    sa.Column("custom_id", Id),  # as JSON
    sa.Column("webhook_url", sa.Text),
    # The large columns come late, since SQLite reads a row from its start.
    sa.Column("metadata", JsonText, nullable=False),
    sa.Column("error", JsonText),
    sa.Column("result", JsonText),
    sa.Column("body", JsonText, nullable=False),
    filled("crashes", sa.Integer, "0"),  # since its checkpoint
    sa.Column("checkpoint", JsonText),
    filled("tokens", sa.Integer, "256"),  # these two are its `Estimate`
    filled("prefix", Id, ""),
    sa.Column("place", sa.Double),  # in the order of its lane; null for a line
    sa.Column("tier", sa.SmallInteger),  # null while it is held back from the workers
    sa.Column("fallback_at", sa.Double),
    sa.Column("fallback", JsonText),
    sa.Column("digest", Id),  # of its request, if it uses the response cache
    sa.Column("revision", sa.Text),  # that of the worker that took it
    sa.Column("twin_id", Id),  # an identical line, whose result it waits for
)

deltas = sa.Table(
    "deltas",
    metadata,
    sa.Column("job_id", Id, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("content", JsonText, nullable=False),
    sa.Column("checkpoint", JsonText, nullable=False),
)

workers = sa.Table(
    "workers",
    metadata,
    sa.Column("id", Id, primary_key=True),
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("slots", sa.Integer, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
    filled("revision", sa.Text, ""),  # workers with the same one give the same answers
    filled("rate", sa.Double, "0"),  # these two are its `Rates`
    sa.Column("recent_rates", JsonText),
    filled("kv_use", sa.Double, "0"),
)

tenants = sa.Table(
    "tenants",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("webhook_secret", sa.Text, nullable=False),  # signs for a job's own `webhook_url`
    filled("weight", sa.Double, "1"),
    sa.Column("max_running", sa.Integer),
    filled("reserved_slots", sa.Integer, "0"),
    sa.Column("requests_per_minute", sa.Double),
    filled("max_priority", sa.SmallInteger, "0"),
    filled("paid_until", sa.Double, "0"),  # by the requests that it has made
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


def has_status(*statuses: Status) -> sa.ColumnElement[bool]:
    """Spelt out in the SQL, because a planner cannot match a parameter to a partial index."""
    return sa.or_(*(jobs.c.status == sa.literal_column(f"'{status}'") for status in statuses))


def moving(move: Move) -> sa.Update:
    """The only way that a job changes state: an update guarded by the states it may leave."""
    update = jobs.update().where(has_status(*move.sources)).values(status=move.target)
    if move.target.has_ended:
        return update.values(finished_at=now(), checkpoint=sa.null())
    return update


QUEUED = has_status(Status.QUEUED)
RUNNING = has_status(Status.IN_PROGRESS)
DISPATCHED = QUEUED & jobs.c.dispatched_at.is_not(None)
EXPIRING = QUEUED & jobs.c.expires_at.is_not(None)
SINGLE = jobs.c.batch_id.is_(None)
SINGLE_ENDED = SINGLE & jobs.c.finished_at.is_not(None)
WAITING = QUEUED & jobs.c.dispatched_at.is_(None)
WAITING_SINGLE = WAITING & SINGLE
WAITING_LINE = WAITING & jobs.c.batch_id.is_not(None) & jobs.c.twin_id.is_(None)
HAS_PREFIX = jobs.c.prefix != sa.literal_column("''")
PARKED = QUEUED & jobs.c.twin_id.is_not(None)
FALLING_BACK = QUEUED & jobs.c.fallback_at.is_not(None)
CACHE_SOURCE = jobs.c.digest.is_not(None) & jobs.c.message_id.is_not(None)

LANE = jobs.c.model, jobs.c.priority, jobs.c.tenant
IN_LANE = sa.and_(*(column == sa.bindparam(column.name) for column in LANE))

partial_index("jobs_by_tenant", SINGLE, jobs.c.tenant, jobs.c.id)
partial_index("jobs_by_status", SINGLE, jobs.c.tenant, jobs.c.status, jobs.c.id)
partial_index("jobs_waiting", WAITING_SINGLE, *LANE, *jobs.c["place", "id", "tokens"])
partial_index("jobs_by_prefix", WAITING_SINGLE & HAS_PREFIX, *LANE, *jobs.c["prefix", "place"])
partial_index(
    "jobs_by_deadline",
    WAITING_SINGLE & jobs.c.expires_at.is_not(None),
    *LANE,
    *jobs.c["expires_at", "id", "tokens"],
)
partial_index("lines_waiting", WAITING_LINE, *jobs.c["batch_id", "model", "prefix", "id"])
partial_index("lines_parked", PARKED, jobs.c.twin_id)
partial_index("jobs_falling_back", FALLING_BACK, jobs.c.fallback_at)
partial_index("jobs_by_digest", CACHE_SOURCE, jobs.c.digest, jobs.c.revision)
partial_index("jobs_dispatched", DISPATCHED, jobs.c.dispatched_at)
partial_index("jobs_expiring", EXPIRING, jobs.c.expires_at)
partial_index("jobs_running", RUNNING, jobs.c.worker_id)
partial_index("jobs_ended", SINGLE_ENDED, jobs.c.finished_at)
partial_index("lines_ended", jobs.c.end_number.is_not(None), jobs.c.batch_id, jobs.c.end_number)
