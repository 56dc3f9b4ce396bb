"""Chooses the weights to which a batch with `pin_weights` is pinned, for each of its models.

A sub-batch is pinned to the first of these weights:

1. Those that first answered, or are running, a line on its model. The lines of the pinned batches
   of which its batch is a retry count too.
2. If its batch has only one model, those that did so on any model, as before a move.
3. Those of its model's newest worker.

No line is dispatched without a pin, and each claim checks it, so two workers with different weights
can never both begin the batch. A pin is chosen again after a move, and while no worker has its
weights, since a worker may die before it has answered anything.
"""

import sqlalchemy as sa

from jobs.db.database import Database, Row
from jobs.db.tables.batches import batches, sub_batches
from jobs.db.tables.fleet import ALIVE, workers
from jobs.db.tables.jobs import ALL_RUNNING, jobs

_OF_MODEL = workers.c.model == sub_batches.c.model
_NEWEST_WEIGHTS = (
    sa.select(workers.c.fingerprint)
    .where(ALIVE, _OF_MODEL, workers.c.slots > 0)
    .order_by(workers.c.id.desc())
    .limit(1)
)
_IS_SERVED = sa.exists().where(_OF_MODEL, workers.c.fingerprint == sub_batches.c.pin)
OPEN_PINS = (
    sa.select(*sub_batches.c["batch_id", "model", "pin"])
    .add_columns(batches.c.model.is_not(None).label("has_one_model"))
    .add_columns(_NEWEST_WEIGHTS.scalar_subquery().label("newest"))
    .join(batches, batches.c.id == sub_batches.c.batch_id)
    .where(batches.c.pin_weights, sub_batches.c.moving_to.is_(None), ~_IS_SERVED)
)
ANSWERS = sa.select(batches.c.answered_by, batches.c.retry_of).where(
    batches.c.id == sa.bindparam("id"), batches.c.pin_weights
)
RUNNING_ON = (
    sa.select(jobs.c.model, jobs.c.weights)
    .where(ALL_RUNNING, jobs.c.batch_id == sa.bindparam("id"), jobs.c.weights.is_not(None))
    .order_by(jobs.c.started_at)
)


def settle_pins(database: Database) -> None:
    with database.read() as connection:
        changed = [
            r for r in connection.execute(OPEN_PINS).all() if _choose(connection, r) != r.pin
        ]
    for row in changed:
        update = sub_batches.update().filter_by(batch_id=row.batch_id, model=row.model)
        with database.write() as connection:
            # While the batch is locked, it cannot be unpinned, and none of its lines can end.
            if connection.execute(ANSWERS.with_for_update(), {"id": row.batch_id}).first():
                connection.execute(update.values(pin=_choose(connection, row)))


def _choose(connection: sa.Connection, part: Row) -> str | None:
    began, batch_id = list[tuple[str, str]](), part.batch_id
    while batch_id and (batch := connection.execute(ANSWERS, {"id": batch_id}).first()):
        began, batch_id = batch.answered_by + began, batch.retry_of
    began += connection.execute(RUNNING_ON, {"id": part.batch_id})
    own = [weights for model, weights in began if model == part.model]
    others = [weights for _, weights in began if part.has_one_model]
    return (own or others or [part.newest])[0]
