"""The table of jobs, the conditions that select them, and the deltas of streamed answers."""

import sqlalchemy as sa

from jobs.db.bulk import among
from jobs.db.columns import Id, JsonText, defaulted, metadata, owned_table, partial_index
from jobs.db.database import now
from jobs.model.job import Status, Transition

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
    defaulted("crashes", sa.Integer, "0"),  # since its checkpoint
    sa.Column("checkpoint", JsonText),
    defaulted("tokens", sa.Integer, "256"),  # these two are its `Estimate`
    defaulted("prefix", Id, ""),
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


def has_status(*statuses: Status) -> sa.ColumnElement[bool]:
    """Spelt out in the SQL, because a planner cannot match a parameter to a partial index."""
    return sa.or_(*(jobs.c.status == sa.literal_column(f"'{status}'") for status in statuses))


def transition_update(transition: Transition) -> sa.Update:
    """Return an update that applies the transition to those jobs whose status allows it.

    No other statement changes the status of a job.
    """
    update = jobs.update().where(has_status(*transition.sources)).values(status=transition.target)
    if transition.target.has_ended:
        return update.values(finished_at=now(), checkpoint=sa.null())
    return update


def skip_locked(where: sa.ColumnElement[bool], limit: int | None = None) -> sa.ColumnElement[bool]:
    """Select and lock the matching jobs, but skip those that another transaction has locked.

    A statement that uses this never waits for a job's row, so it cannot be part of a deadlock.
    """
    rows = sa.select(jobs.c.id).where(where).limit(limit).with_for_update(skip_locked=True)
    return jobs.c.id.in_(rows.correlate(None))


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
DUPLICATE = QUEUED & jobs.c.twin_id.is_not(None)
FALLING_BACK = QUEUED & jobs.c.fallback_at.is_not(None)
CACHE_SOURCE = jobs.c.digest.is_not(None) & jobs.c.message_id.is_not(None)

LANE = jobs.c.model, jobs.c.priority, jobs.c.tenant
IN_LANE = sa.and_(*(column == sa.bindparam(column.name) for column in LANE))

# These two columns give the number of the selected jobs and the sum of their estimated tokens.
LOAD = sa.func.count(), sa.func.coalesce(sa.func.sum(jobs.c.tokens), 0)
LOCK_WAITING = (
    sa.select(jobs.c.id).where(among(jobs.c.id, "ids"), WAITING).with_for_update(skip_locked=True)
)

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
partial_index("lines_parked", DUPLICATE, jobs.c.twin_id)
partial_index("jobs_falling_back", FALLING_BACK, jobs.c.fallback_at)
partial_index("jobs_by_digest", CACHE_SOURCE, jobs.c.digest, jobs.c.revision)
partial_index("jobs_dispatched", DISPATCHED, jobs.c.dispatched_at)
partial_index("jobs_expiring", EXPIRING, jobs.c.expires_at)
partial_index("jobs_running", RUNNING, jobs.c.worker_id)
partial_index("jobs_ended", SINGLE_ENDED, jobs.c.finished_at)
partial_index("lines_ended", jobs.c.end_number.is_not(None), jobs.c.batch_id, jobs.c.end_number)
