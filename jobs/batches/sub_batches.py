"""A sub-batch is the lines of one batch that name one model, or have spilled to it.

A line has no priority or deadline of its own. The dispatcher finds it through its sub-batch, so one
change to the batch's row can reprioritize or pause a million lines.
"""

from itertools import product
from typing import NamedTuple

import sqlalchemy as sa

from jobs.db.database import has_not_passed, now
from jobs.db.tables.batches import batches, sub_batches
from jobs.db.tables.fleet import ALIVE, models, workers
from jobs.model.batch import BatchStatus
from jobs.model.job import Lane, Priority
from jobs.policies.fallback import MAX_SPILL_FAILURES, BatchFallback
from jobs.policies.wait_estimator import BacklogSpan, Load

MAY_RUN = (
    (batches.c.status == BatchStatus.IN_PROGRESS)
    & ~batches.c.paused
    & has_not_passed(batches.c.expires_at)
)
# A batch that an earlier release has validated has no `waiting_since`.
_WAITING_SINCE = sa.func.coalesce(batches.c.waiting_since, batches.c.validated_at)
_WORKER = sa.exists().where(ALIVE, workers.c.model == sub_batches.c.model)
# Pinned lines also count as demand while their model has no worker, so that one gets started, and
# while a worker has yet to load it for the first time.
_HAS_ITS_WEIGHTS = (
    sub_batches.c.pin.is_(None)
    | _WORKER.where(sa.func.coalesce(workers.c.fingerprint, sub_batches.c.pin) == sub_batches.c.pin)
    | ~_WORKER
)
RUNNABLE = (
    sa.select(*sub_batches.c["batch_id", "model", "lines", "tokens", "spill_failures"])
    .add_columns(*sub_batches.c["pin", "moving_to"])
    .add_columns(*batches.c["priority", "tenant", "place", "created_at", "expires_at"])
    .add_columns(*batches.c["fallback_models", "fallback_after", "pin_weights"])
    .add_columns((now() - _WAITING_SINCE).label("waited"))
    .join(batches, batches.c.id == sub_batches.c.batch_id)
    .where(MAY_RUN, _HAS_ITS_WEIGHTS)
)
RETIRED_MODELS = sa.select(models.c.name).where(models.c.retired_at.is_not(None))


class SubBatch(NamedTuple):
    batch_id: str
    lane: Lane
    place: float
    created_at: float
    expires_at: float | None
    unfinished: Load
    fallback: BatchFallback | None
    pin: str | None
    needs_pin: bool  # The batch is pinned, and the dispatcher has yet to say to which weights.

    @property
    def span(self) -> BacklogSpan:
        return BacklogSpan(self.unfinished, self.place, self.place, self.batch_id, self.expires_at)


def runnable_sub_batches(
    connection: sa.Connection, query: sa.Executable = RUNNABLE
) -> list[SubBatch]:
    """Return the sub-batches whose lines may start. `query` may select only some batches.

    A batch's fallback models leave out any that is retired, that the batch has been moved from, or
    that keeps failing its spilled lines.
    """
    rows = connection.execute(query).all()
    unusable = {
        (row.batch_id, row.model)
        for row in rows
        if row.moving_to or row.spill_failures >= MAX_SPILL_FAILURES
    }
    if with_fallback := {row.batch_id for row in rows if row.fallback_models}:
        unusable.update(product(with_fallback, connection.scalars(RETIRED_MODELS)))
    return [
        SubBatch(
            row.batch_id,
            Lane(row.model, Priority(row.priority), row.tenant),
            row.place,
            row.created_at,
            row.expires_at,
            Load(row.lines, row.tokens),
            BatchFallback(
                [model for model in row.fallback_models if (row.batch_id, model) not in unusable],
                row.fallback_after,
                row.waited,
            )
            if row.fallback_models
            else None,
            row.pin,
            needs_pin=row.pin_weights and row.pin is None,
        )
        for row in rows
        if not row.moving_to
    ]
