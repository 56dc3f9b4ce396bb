"""The tables of batches and of sub-batches, which are a batch's lines for one model.

The lines themselves are rows of the `jobs` table.
"""

import sqlalchemy as sa

from jobs.db.columns import Id, JsonText, column_with_default, metadata, owned_table, partial_index
from jobs.db.records import Condition, RecordType
from jobs.db.tables.jobs import jobs
from jobs.model.batch import LINE_DIGITS, Batch, line_id

LAST_LINE = 16**LINE_DIGITS - 1


def _counter(name: str) -> sa.Column[int]:
    return sa.Column(name, sa.BigInteger, nullable=False, default=0)


batches = owned_table(
    "batches",
    sa.Column("endpoint", sa.Text, nullable=False),
    sa.Column("input_file_id", Id, nullable=False),
    # A retry reads the unsuccessful lines of the batch with this id, instead of the input file.
    sa.Column("retry_of", Id),
    sa.Column("model_override", sa.Text),
    sa.Column("default_model", sa.Text),  # Lines that name no model use the default model.
    # `model` is set after validation, and only if all valid lines use the same model.
    sa.Column("model", sa.Text),
    sa.Column("priority", sa.SmallInteger, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("completion_window", sa.Text, nullable=False),
    sa.Column("expires_at", sa.Double),
    sa.Column("validated_at", sa.Double),
    sa.Column("cancelling_at", sa.Double),
    sa.Column("finished_at", sa.Double),
    sa.Column("due_at", sa.Double),  # The batch needs a background task at this time.
    sa.Column("leased_until", sa.Double),
    # These counters let one background task resume another's work. They say how far the input has
    # been read, and up to which line a cancelled or expired batch's jobs have been ended.
    *map(_counter, ("bytes_read", "lines_read", "lines_swept")),
    # These counters are updated as lines end, so polling a batch costs the same at any size.
    *map(_counter, ("total", "completed", "failed", "output_bytes", "error_bytes")),
    *map(_counter, ("input_tokens", "cached_tokens", "output_tokens")),
    sa.Column("output_file_id", Id),
    sa.Column("error_file_id", Id),
    # If this is set, the output and error files expire this many seconds after the batch ends.
    sa.Column("output_seconds", sa.Integer),
    sa.Column("webhook_url", sa.Text),
    sa.Column("errors", JsonText, nullable=False),
    sa.Column("metadata", JsonText),
    # `place` sorts the whole batch, like one job, among its tenant's waiting work at the same model
    # and priority. The lowest place goes first.
    column_with_default("place", sa.Double, "0"),
    column_with_default("paused", sa.Boolean, sa.false()),
    column_with_default("cache", sa.Boolean, sa.false()),
    column_with_default("fallback_models", JsonText, "[]"),
    column_with_default("fallback_after", sa.Double, "60"),
    # `fallback_after` counts from `waiting_since`. That is the end of validation, moved later by
    # the length of each pause.
    sa.Column("waiting_since", sa.Double),
    sa.Column("paused_at", sa.Double),
    column_with_default("reasoning_tokens", sa.BigInteger, "0"),
    # `summary` holds a `BatchSummary`. It covers `lines_summarised` of the ended lines, which is
    # all of them unless a release that kept no summary has ended some.
    column_with_default("lines_summarised", sa.BigInteger, "0"),
    sa.Column("summary", JsonText),
    # If this is set, a retry also reads the cut-off lines, and raises their token limit to it.
    sa.Column("retry_max_tokens", sa.Integer),
    column_with_default("pin_weights", sa.Boolean, sa.false()),
    # This lists each pair of a model and a fingerprint that has answered a line, oldest first.
    column_with_default("answered_by", JsonText, "[]"),
    # This maps each route to the one model that it chose for the batch, when the batch was created.
    column_with_default("routed", JsonText, "{}"),
    # This maps a model to the fingerprints that pinned lines brought to it, in a move or a retry.
    column_with_default("carried_pins", JsonText, "{}"),
)
sa.Index("batches_by_tenant", batches.c.tenant, batches.c.id)
partial_index("batches_due", batches.c.due_at.is_not(None), batches.c.due_at)
partial_index("batches_ended", batches.c.finished_at.is_not(None), batches.c.finished_at)
partial_index("batches_retrying", batches.c.retry_of.is_not(None), batches.c.retry_of, batches.c.id)
UNFINISHED_WITH_FALLBACK = batches.c.finished_at.is_(None) & (
    batches.c.fallback_models != sa.literal_column("'[]'")
)
partial_index("batches_with_fallback", UNFINISHED_WITH_FALLBACK, batches.c.id)

# Each row counts a batch's unfinished lines for one model, and their estimated tokens.
sub_batches = sa.Table(
    "feeds",
    metadata,
    sa.Column("batch_id", Id, primary_key=True),
    sa.Column("model", sa.Text, primary_key=True),
    sa.Column("lines", sa.BigInteger, nullable=False),
    sa.Column("tokens", sa.BigInteger, nullable=False),
    # This counts the spilled lines that the model has failed since it last answered a line.
    column_with_default("spill_failures", sa.Integer, "0"),
    # In a batch with `pin_weights`, only weights with this fingerprint may run the lines.
    sa.Column("pin", sa.Text),
    # Once this is set, no line is dispatched, and each line that waits is moved to this model.
    sa.Column("moving_to", sa.Text),
)

# This is literal SQL, because SQLAlchemy drops the names of tables in SQLite's RETURNING.
_LATEST_RETRY = sa.literal_column(
    "(SELECT max(retries.id) FROM batches AS retries WHERE retries.retry_of = batches.id)", sa.Text
)
BATCH = RecordType("batch", "batch_", batches, Batch, computed={"retried_by": _LATEST_RETRY})
UNVALIDATED = batches.c.validated_at.is_(None) & batches.c.finished_at.is_(None)
# Testing `due_at` lets a query use the partial index `batches_due`.
INGESTING = batches.c.due_at.is_not(None) & UNVALIDATED

# `jobs.batch_id` is literal SQL so that this also works in the RETURNING clause of an INSERT into
# `jobs`, where SQLAlchemy cannot correlate a subquery.
_BATCH_OF_JOB = batches.c.id == sa.literal_column("jobs.batch_id")
# This expression gives any job's priority. A line has the priority of its batch.
PRIORITY = sa.func.coalesce(
    jobs.c.priority, sa.select(batches.c.priority).where(_BATCH_OF_JOB).scalar_subquery()
)


def lines_of(batch_id: str, after: int = 0, through: int = LAST_LINE) -> Condition:
    """Select the batch's jobs whose line numbers are above `after` and at most `through`."""
    return (jobs.c.id > line_id(batch_id, after)) & (jobs.c.id <= line_id(batch_id, through))
