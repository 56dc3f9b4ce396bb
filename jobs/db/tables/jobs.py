"""The table of jobs, the conditions that select them, and the deltas of streamed answers."""

from collections.abc import Mapping

import sqlalchemy as sa

from jobs.db.bulk import bulk_insert, in_list
from jobs.db.columns import (
    Id,
    JsonText,
    byte_length,
    column_with_default,
    metadata,
    owned_table,
    partial_index,
)
from jobs.db.database import has_not_passed, now
from jobs.model.job import Status, Transition

jobs = owned_table(
    "jobs",
    sa.Column("endpoint", sa.Text, nullable=False),
    sa.Column("model", sa.Text, nullable=False),
    # The priority is null for a line of a batch, which uses the batch's priority.
    sa.Column("priority", sa.SmallInteger),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("attempts", sa.Integer, nullable=False, default=0),
    sa.Column("worker_id", Id),
    sa.Column("expires_at", sa.Double),
    # A queued job has a `dispatched_at` while its id is supposed to be on the broker.
    sa.Column("dispatched_at", sa.Double),
    # `message_id` names the broker message that carried this job, by the first job id in it.
    sa.Column("message_id", Id),
    sa.Column("started_at", sa.Double),
    sa.Column("finished_at", sa.Double),
    sa.Column("batch_id", Id),
    # A batch's lines are numbered from 1 in the order in which they end.
    sa.Column("end_number", sa.Integer),
    sa.Column("custom_id", Id),  # The custom id is stored as JSON text.
    sa.Column("webhook_url", sa.Text),
    # These large columns follow the small ones above, which SQLite can then read without passing
    # over the large values.
    sa.Column("metadata", JsonText, nullable=False),
    sa.Column("error", JsonText),
    sa.Column("result", JsonText),
    sa.Column("body", JsonText, nullable=False),  # Read it as `BODY`, since it may be kept apart.
    # `crashes` counts the attempts that ended in a crash. It is reset when a later attempt saves a
    # checkpoint with enough new tokens to show that the job is making progress.
    column_with_default("crashes", sa.Integer, "0"),
    sa.Column("checkpoint", JsonText),
    # `tokens` estimates the prompt plus the answer. `prefix` holds hashes of the prompt's start.
    column_with_default("tokens", sa.Integer, "256"),
    column_with_default("prefix", Id, ""),
    # `place` sorts the job among its tenant's waiting work at the same model and priority. It is
    # null for a line of a batch, which uses the batch's place.
    sa.Column("place", sa.Double),
    # The tier is the priority level of the broker queue that the job was dispatched to. No worker
    # can claim a job while its tier is null.
    sa.Column("tier", sa.SmallInteger),
    sa.Column("fallback_at", sa.Double),
    # For a line, `fallback` is null unless the line has spilled. Then it names its own model.
    sa.Column("fallback", JsonText),
    # The digest is a hash of the request. It is set only if the job uses the response cache.
    sa.Column("digest", Id),
    # The cache tag identifies the weights and generation defaults of the worker that ran the job.
    sa.Column("cache_tag", sa.Text),
    # A duplicate line waits for the result of the identical line with this id.
    sa.Column("twin_id", Id),
    # If another Headrace sent this job, `via` holds the ids from its `Headrace-Via` header.
    sa.Column("via", sa.Text),
    # A line that has been taken back from a fallback model never spills again.
    column_with_default("was_taken_back", sa.Boolean, sa.false()),
    # These are set when a job ends, unless an earlier release has ended it: a line's size in its
    # output or error file, and whether a token limit cut off the job's answer.
    sa.Column("line_bytes", sa.Integer),
    sa.Column("is_cut_off", sa.Boolean),
    # This is null for a job that an earlier release has stored. `BODY_BYTES` covers those too.
    sa.Column("body_bytes", sa.Integer),
    # A dispatched or running job always has a recent epoch. See `jobs/dispatch/dead_rows.py`.
    sa.Column("epoch", sa.BigInteger),
    # From its claim on, this is the fingerprint of the weights that run the job. While the job is
    # dispatched, it is the `fingerprint` of its broker queue.
    sa.Column("weights", sa.Text),
    sa.Column("route", sa.Text),  # The job asked for this route, which chose its `model`.
)

# SQLite rewrites a whole row to change any column, and other writers wait meanwhile. So a body of
# more than MAX_INLINE_BYTES is kept in this table, and its job's `body` is an empty string.
large_bodies = sa.Table(
    "large_bodies",
    metadata,
    sa.Column("job_id", Id, sa.ForeignKey(jobs.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("body", JsonText, nullable=False),
)
MAX_INLINE_BYTES = 2**17

# This table has exactly one row, with the oldest epoch that a dispatched or running job may have.
epochs = sa.Table(
    "epochs",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("oldest", sa.BigInteger, nullable=False),
)

deltas = sa.Table(
    "deltas",
    metadata,
    sa.Column("job_id", Id, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("content", JsonText, nullable=False),
    sa.Column("checkpoint", JsonText, nullable=False),
)


def inline_body(text: str) -> str:
    """Return what a job's own row holds of its body. `insert_large_bodies` stores the rest."""
    return text if len(text) <= MAX_INLINE_BYTES else ""


def insert_large_bodies(connection: sa.Connection, texts: Mapping[str, str]) -> None:
    """Store those of these new jobs' bodies, keyed by id, that their own rows do not hold."""
    if rows := [(job_id, text) for job_id, text in texts.items() if not inline_body(text)]:
        bulk_insert(connection, large_bodies, ("job_id", "body"), rows)


def has_status(*statuses: Status) -> sa.ColumnElement[bool]:
    """Select jobs by status, with the statuses written into the SQL as literals.

    With a bound parameter, the query planner may fail to use a partial index on the status.
    """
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

    A statement that uses this never waits for a job's row lock, so it cannot deadlock on one.
    """
    rows = sa.select(jobs.c.id).where(where).limit(limit).with_for_update(skip_locked=True)
    return jobs.c.id.in_(rows.correlate(None))


QUEUED = has_status(Status.QUEUED)
RUNNING = has_status(Status.IN_PROGRESS)
DISPATCHED = QUEUED & jobs.c.dispatched_at.is_not(None)
_OLDEST = sa.select(epochs.c.oldest).filter_by(id=1).correlate(None)
OLDEST_EPOCH = _OLDEST.scalar_subquery()
# The lock keeps the epoch from closing before the jobs that are given it have been committed.
CURRENT_EPOCH = _OLDEST.with_for_update(read=True).scalar_subquery() + 1
# Only these conditions can use the indexes of running and dispatched jobs. Use `RUNNING` and
# `DISPATCHED` only for jobs that are found in some other way, such as by id.
ALL_RUNNING = RUNNING & (jobs.c.epoch >= OLDEST_EPOCH)
ALL_DISPATCHED = DISPATCHED & (jobs.c.epoch >= OLDEST_EPOCH)
EXPIRING = QUEUED & jobs.c.expires_at.is_not(None)
UNEXPIRED = has_not_passed(jobs.c.expires_at)
SINGLE = jobs.c.batch_id.is_(None)
SINGLE_ENDED = SINGLE & jobs.c.finished_at.is_not(None)
WAITING = QUEUED & jobs.c.dispatched_at.is_(None)
WAITING_SINGLE = WAITING & SINGLE
WAITING_LINE = WAITING & jobs.c.batch_id.is_not(None) & jobs.c.twin_id.is_(None)
SPILLED = ~SINGLE & jobs.c.fallback.is_not(None)
MAY_SPILL = jobs.c.fallback.is_(None) & ~jobs.c.was_taken_back
HAS_PREFIX = jobs.c.prefix != sa.literal_column("''")
DUPLICATE = QUEUED & jobs.c.twin_id.is_not(None)
FALLING_BACK = QUEUED & jobs.c.fallback_at.is_not(None)
# Only a job that has been sent to a worker is a source for the cache, so a copied result is not.
CACHE_SOURCE = jobs.c.digest.is_not(None) & jobs.c.message_id.is_not(None)

LANE = jobs.c.model, jobs.c.priority, jobs.c.tenant
IN_LANE = sa.and_(*(column == sa.bindparam(column.name) for column in LANE))

# The subquery is literal SQL, because SQLAlchemy drops the names of tables in SQLite's RETURNING.
_LARGE_BODY = "(SELECT large_bodies.body FROM large_bodies WHERE large_bodies.job_id = jobs.id)"
BODY_TEXT = sa.literal_column(
    f"CASE WHEN jobs.body = '' THEN {_LARGE_BODY} ELSE jobs.body END", sa.Text
)
BODY = sa.type_coerce(BODY_TEXT, JsonText).label("body")
BODY_BYTES = sa.func.coalesce(jobs.c.body_bytes, byte_length(jobs.c.body))
jobs.c.body.info["size"] = BODY_BYTES

# These two columns give the number of the selected jobs and the sum of their estimated tokens.
LOAD = sa.func.count(), sa.func.coalesce(sa.func.sum(jobs.c.tokens), 0)
LOCK_WAITING = (
    sa.select(jobs.c.id).where(in_list(jobs.c.id, "ids"), WAITING).with_for_update(skip_locked=True)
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
partial_index("lines_spilled", WAITING & SPILLED, jobs.c.batch_id)
partial_index("lines_parked", DUPLICATE, jobs.c.twin_id)
partial_index("jobs_falling_back", FALLING_BACK, jobs.c.fallback_at)
partial_index("jobs_by_digest", CACHE_SOURCE, jobs.c.digest, jobs.c.cache_tag)
partial_index("jobs_dispatched", DISPATCHED & jobs.c.epoch.is_not(None), jobs.c.epoch)
partial_index("jobs_expiring", EXPIRING, jobs.c.expires_at)
partial_index("jobs_running", RUNNING & jobs.c.epoch.is_not(None), jobs.c.epoch, jobs.c.worker_id)
partial_index("jobs_ended", SINGLE_ENDED, jobs.c.finished_at)
partial_index("lines_ended", jobs.c.end_number.is_not(None), jobs.c.batch_id, jobs.c.end_number)
