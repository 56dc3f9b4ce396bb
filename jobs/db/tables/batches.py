"""The tables of batches. Their lines are rows of `jobs`."""

import sqlalchemy as sa

from jobs.db.columns import Id, JsonText, defaulted, metadata, owned_table, partial_index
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
    sa.Column("retry_of", Id),  # the batch whose unsuccessful lines are read in place of the file
    sa.Column("model_override", sa.Text),
    sa.Column("default_model", sa.Text),  # for lines that name none
    sa.Column("model", sa.Text),  # if all its lines have the same one
    sa.Column("priority", sa.SmallInteger, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("completion_window", sa.Text, nullable=False),
    sa.Column("expires_at", sa.Double),
    sa.Column("validated_at", sa.Double),
    sa.Column("cancelling_at", sa.Double),
    sa.Column("finished_at", sa.Double),
    sa.Column("due_at", sa.Double),  # when it next needs a background task
    sa.Column("leased_until", sa.Double),
    # How far those tasks have come, so that one can take over from another.
    *map(_counter, ("bytes_read", "lines_read", "lines_swept")),
    # Kept as lines end, so that a poll costs the same at any size.
    *map(_counter, ("total", "completed", "failed", "output_bytes", "error_bytes")),
    *map(_counter, ("input_tokens", "cached_tokens", "output_tokens")),
    sa.Column("output_file_id", Id),
    sa.Column("error_file_id", Id),
    sa.Column("output_seconds", sa.Integer),  # for which those two are kept
    sa.Column("webhook_url", sa.Text),
    sa.Column("errors", JsonText, nullable=False),
    sa.Column("metadata", JsonText),
    defaulted("place", sa.Double, "0"),  # in the order of its lane, as if it were one job
    defaulted("paused", sa.Boolean, sa.false()),
    defaulted("cache", sa.Boolean, sa.false()),
)
sa.Index("batches_by_tenant", batches.c.tenant, batches.c.id)
partial_index("batches_due", batches.c.due_at.is_not(None), batches.c.due_at)
partial_index("batches_ended", batches.c.finished_at.is_not(None), batches.c.finished_at)

# Each row holds what a batch has yet to finish for one of its models.
sub_batches = sa.Table(
    "feeds",
    metadata,
    sa.Column("batch_id", Id, primary_key=True),
    sa.Column("model", sa.Text, primary_key=True),
    sa.Column("lines", sa.BigInteger, nullable=False),
    sa.Column("tokens", sa.BigInteger, nullable=False),  # as estimated
)

BATCH = RecordType("batch", "batch_", batches, Batch)
UNVALIDATED = batches.c.validated_at.is_(None) & batches.c.finished_at.is_(None)

# Spelt out, since SQLAlchemy cannot correlate a subquery with the table of an INSERT.
_ITS_BATCH = batches.c.id == sa.literal_column("jobs.batch_id")
# Of any job: a line has its batch's.
PRIORITY = sa.func.coalesce(
    jobs.c.priority, sa.select(batches.c.priority).where(_ITS_BATCH).scalar_subquery()
)


def lines_of(batch_id: str, after: int = 0, through: int = LAST_LINE) -> Condition:
    return (jobs.c.id > line_id(batch_id, after)) & (jobs.c.id <= line_id(batch_id, through))
