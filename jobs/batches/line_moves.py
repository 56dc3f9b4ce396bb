"""Moves a batch's lines between models, and keeps the counts of its sub-batches right.

A line either spills to a fallback model, from which it may return, or moves for good, because its
batch was moved or its model was retired.

The caller locks the lines. Like a transaction that ends lines, these functions then lock the
batches in id order, and their counts last.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from jobs.batches.counts import add_to_sub_batch
from jobs.batches.pins import carry_pin, carry_pins_back
from jobs.db.bulk import in_list
from jobs.db.records import Condition
from jobs.db.tables.batches import batches, sub_batches
from jobs.db.tables.jobs import RUNNING, SPILLED, jobs, transition_update
from jobs.model.job import Transition

Line = sa.Row[*tuple[Any, ...]]

# A line that returns with this many crashes never spills again, so crashes there cannot fail it.
CRASHES_TO_KEEP_BACK = 2

LINES = sa.select(
    *jobs.c["id", "batch_id", "model", "tokens", "crashes"],
    jobs.c.fallback.label("own_model"),
)
_CHOSEN = in_list(jobs.c.id, "ids")
LOCK_RUNNING = LINES.where(RUNNING, SPILLED, _CHOSEN).with_for_update(skip_locked=True)
LOCK_BATCH = sa.select(batches.c.id).filter_by(id=sa.bindparam("id")).with_for_update()
MOVE = (
    jobs.update()
    .where(_CHOSEN)
    .values(model=sa.bindparam("target"), fallback=sa.bindparam("own_model"))
    .values(dispatched_at=None, tier=None)
)
# The attempt's number is not reused, because its worker may still be running it.
REQUEUE = (
    transition_update(Transition.REQUEUE).where(_CHOSEN).values(worker_id=None, started_at=None)
)
# Crashes on a fallback model must not make the line fail on its own model.
KEEP_BACK = jobs.update().where(_CHOSEN).values(was_taken_back=True, crashes=0)
ADD_FAILURES = (
    sub_batches.update()
    .filter_by(batch_id=sa.bindparam("batch"), model=sa.bindparam("name"))
    .values(spill_failures=sub_batches.c.spill_failures + sa.bindparam("more"))
)


def begin_move(connection: sa.Connection, batch_id: str, which: Condition, target: str) -> None:
    """Have the dispatcher move the lines of these sub-batches to `target`. The batch is locked."""
    carry_pins_back(connection, batch_id)
    # Each pin that is left behind is stored, because a retry may bring that model's lines along.
    leaving = sa.select(sub_batches.c.model).filter_by(batch_id=batch_id)
    for model in connection.scalars(leaving.where(which)).all():
        carry_pin(connection, batch_id, model, model)
    update = sub_batches.update().filter_by(batch_id=batch_id)
    connection.execute(update.where(which).values(moving_to=target))
    # The batch may have left the target earlier, and its lines must not go round in a circle.
    connection.execute(update.filter_by(model=target).values(moving_to=None))
    connection.execute(update.values(pin=None))  # `jobs/batches/pins.py` sets them again.


def move_lines(
    connection: sa.Connection, lines: Sequence[Line], target: str | None, *, for_good: bool = False
) -> None:
    """Make locked, queued lines wait for `target`, or each for its own model if that is None.

    With `for_good`, the target becomes their own model. Otherwise they have only spilled to it.
    """
    for batch_id in sorted({line.batch_id for line in lines}):
        connection.execute(LOCK_BATCH, {"id": batch_id})
    by_origin = defaultdict(list)
    for line in lines:
        by_origin[line.batch_id, line.model, line.own_model or line.model].append(line)
    for (batch_id, model, own_model), group in by_origin.items():
        new_model = target or own_model
        has_spilled = new_model != own_model and not for_good
        values = {"target": new_model, "own_model": own_model if has_spilled else None}
        connection.execute(MOVE, {"ids": [line.id for line in group], **values})
        tokens = sum(line.tokens for line in group)
        add_to_sub_batch(connection, batch_id, model, -len(group), -tokens)
        add_to_sub_batch(connection, batch_id, new_model, len(group), tokens)
        crashing = [line.id for line in group if line.crashes >= CRASHES_TO_KEEP_BACK]
        if crashing and model != own_model == new_model:
            connection.execute(KEEP_BACK, {"ids": crashing})


def take_back(connection: sa.Connection, job_ids: Collection[str], *, has_failed: bool) -> int:
    """Requeue the running spilled lines among these jobs, for their own model and for good.

    If `has_failed`, they count against the fallback models that ran them. Return their number.
    """
    if not (lines := connection.execute(LOCK_RUNNING, {"ids": list(job_ids)}).all()):
        return 0
    for update in (REQUEUE, KEEP_BACK):
        connection.execute(update, {"ids": [line.id for line in lines]})
    move_lines(connection, lines, target=None)
    if has_failed:
        for (batch, model), count in Counter((n.batch_id, n.model) for n in lines).items():
            connection.execute(ADD_FAILURES, {"batch": batch, "name": model, "more": count})
    return len(lines)
