"""Chooses the weights to which a batch with `pin_weights` is pinned, for each of its models.

The pin is set before any line is dispatched, and a claim checks it. So two workers with different
weights can never both begin the batch.
"""

from collections.abc import Iterator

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
_IS_RUNNING = sa.exists().where(
    ALL_RUNNING, jobs.c.batch_id == sub_batches.c.batch_id, jobs.c.weights == sub_batches.c.pin
)
# A pin that no worker serves is chosen again, since its worker may have died before any answer.
OPEN_PINS = (
    sa.select(*sub_batches.c["batch_id", "model", "pin"])
    .add_columns(_NEWEST_WEIGHTS.scalar_subquery().label("newest"))
    .join(batches, batches.c.id == sub_batches.c.batch_id)
    .where(batches.c.pin_weights, ~_IS_SERVED, ~_IS_RUNNING)
)
ANSWERS = sa.select(batches.c.answered_by, batches.c.retry_of).where(
    batches.c.id == sa.bindparam("id"), batches.c.pin_weights
)


def settle_pins(database: Database) -> None:
    with database.read() as connection:
        chosen = [(row, _choose(connection, row)) for row in connection.execute(OPEN_PINS).all()]
    for row, pin in chosen:
        if pin != row.pin:
            update = sub_batches.update().filter_by(batch_id=row.batch_id, model=row.model)
            with database.write() as connection:
                # The lock keeps a client from unpinning the batch in between.
                if connection.execute(ANSWERS.with_for_update(), {"id": row.batch_id}).first():
                    connection.execute(update.values(pin=pin))


def _choose(connection: sa.Connection, row: Row) -> str | None:
    answers = list(_answers(connection, row.batch_id))
    if any(fingerprint == row.pin for _, fingerprint in answers):
        return str(row.pin)
    return next((fingerprint for model, fingerprint in answers if model == row.model), row.newest)


def _answers(connection: sa.Connection, batch_id: str | None) -> Iterator[list[str]]:
    """Yield each model and fingerprint that answered the batch, or a pinned batch it retries."""
    while batch_id and (batch := connection.execute(ANSWERS, {"id": batch_id}).first()):
        yield from batch.answered_by
        batch_id = batch.retry_of
