"""Chooses the weights to which a batch with `pin_weights` is pinned, for each of its models.

A sub-batch is *bound* to the weights that first answered, or are running, a line on its model. It
is also bound to any that its lines brought along, in a move or a retry. One that is bound to
several has a pin that no worker matches, and waits to be unpinned. One that is bound to none is
pinned to the weights of its model's newest worker.

No line is dispatched without a pin, and each claim checks it, so two workers with different weights
can never both begin the batch. A pin is chosen again after a move, and while no worker has its
weights, since a worker may die before it has answered anything.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

import sqlalchemy as sa

from jobs.db.database import Database, Row
from jobs.db.tables.batches import batches, sub_batches
from jobs.db.tables.fleet import ALIVE, workers
from jobs.db.tables.jobs import ALL_RUNNING, jobs
from jobs.model.batch import Batch
from jobs.model.catalog import Catalog

ANY_MODEL = ""  # Weights that are carried under this key bind the lines wherever they run.

_OF_MODEL = workers.c.model == sub_batches.c.model
_NEWEST_WEIGHTS = (
    sa.select(workers.c.fingerprint)
    .where(ALIVE, _OF_MODEL, workers.c.slots > 0)
    .order_by(workers.c.id.desc())
    .limit(1)
)
_IS_SERVED = sa.exists().where(_OF_MODEL, workers.c.fingerprint == sub_batches.c.pin)
PINNED = (
    sa.select(*sub_batches.c["batch_id", "model", "pin"])
    .join(batches, batches.c.id == sub_batches.c.batch_id)
    .where(batches.c.pin_weights, sub_batches.c.moving_to.is_(None))
)
OPEN_PINS = PINNED.add_columns(_NEWEST_WEIGHTS.scalar_subquery().label("newest")).where(~_IS_SERVED)
PINNED_BATCH = sa.select(*batches.c["answered_by", "carried_pins"]).where(
    batches.c.id == sa.bindparam("id"), batches.c.pin_weights
)
CARRIED_PINS = PINNED_BATCH.with_only_columns(batches.c.carried_pins)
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
            if connection.execute(PINNED_BATCH.with_for_update(), {"id": row.batch_id}).first():
                connection.execute(update.values(pin=_choose(connection, row)))


def carry_pin(connection: sa.Connection, batch_id: str, source: str, target: str) -> None:
    """Bind `target` to the weights of the lines that arrive from `source`. The batch is locked."""
    if not (batch := connection.execute(PINNED_BATCH, {"id": batch_id}).first()):
        return
    earlier = set(batch.carried_pins.get(target, ()))
    if new := _bound_weights(connection, batch_id)[source] - earlier:
        carried = batch.carried_pins | {target: sorted(earlier | new)}
        connection.execute(batches.update().filter_by(id=batch_id).values(carried_pins=carried))
        update = sub_batches.update().filter_by(batch_id=batch_id, model=target)
        connection.execute(update.values(pin=None))


def carry_pins_back(connection: sa.Connection, batch_id: str) -> None:
    """Bind each model that lines are leaving to the weights of their destination.

    A second move or a retry may start from that model again. The batch is locked.
    """
    query = sa.select(*sub_batches.c["model", "moving_to"]).filter_by(batch_id=batch_id)
    moving_to: dict[str, str | None] = dict(connection.execute(query).all())
    for model, ahead in moving_to.items():
        while ahead:  # This ends, because `begin_move` never lets moves form a circle.
            carry_pin(connection, batch_id, ahead, model)
            ahead = moving_to.get(ahead)


def pins_for_retry(
    connection: sa.Connection, original: Batch, new_model: str | None
) -> dict[str, list[str]]:
    """Return a retry's `carried_pins`, which are a copy, because the original may be erased."""
    bound = _bound_weights(connection, original.id)
    if original.model:
        # Another model's weights count only if they were carried. The rest predate the pin.
        carried = connection.execute(CARRIED_PINS, {"id": original.id}).scalar() or {}
        every = bound[original.model].union(*carried.values())
    else:
        every = set[str]().union(*bound.values())
    model_has_every_pin = original.model and bound[original.model] == every
    if new_model or original.model_override or model_has_every_pin:
        return {ANY_MODEL: sorted(every)}
    return {model: sorted(weights) for model, weights in bound.items() if weights}


def keep_pinned_models(catalog: Catalog, original: Batch, pinned: Collection[str]) -> Catalog:
    """Send a retry's lines to the same models as before, since their pins belong to those."""
    models = {*catalog.names, *pinned}
    draws = {route: model for route, model in original.routed.items() if model in models}
    if ANY_MODEL in pinned:
        return replace(catalog, routed={**catalog.routed, **draws})
    # Each pin holds only on its own model. Lines would escape it through a new default, or through
    # a route that has since taken the model's name.
    routed = {r: m for r, m in catalog.routed.items() if r in original.routed or r not in models}
    if (default := original.default_model) and draws.get(default, default) in pinned:
        catalog = replace(catalog, default=default)
    return replace(catalog, routed=routed | draws)


def count_stranded(connection: sa.Connection, source: str, target: str) -> int:
    """Count the pinned batches that would wait if their lines moved from `source` to `target`."""
    served = connection.scalars(sa.select(workers.c.fingerprint).filter_by(model=target)).all()
    query = PINNED.where(sub_batches.c.model == source, sub_batches.c.lines > 0)
    bounds = (_bound_weights(connection, batch_id) for batch_id in connection.scalars(query).all())
    return sum(_as_pin(bound[source] | bound[target]) not in (None, *served) for bound in bounds)


def _choose(connection: sa.Connection, part: Row) -> str | None:
    newest: str | None = part.newest
    return _as_pin(_bound_weights(connection, part.batch_id)[part.model]) or newest


def _bound_weights(connection: sa.Connection, batch_id: str) -> dict[str, set[str]]:
    """Return the fingerprints that bind a batch's lines on each model, as a `defaultdict`."""
    if not (batch := connection.execute(PINNED_BATCH, {"id": batch_id}).first()):
        return defaultdict(set)
    bound = defaultdict[str, set[str]](lambda: set(batch.carried_pins.get(ANY_MODEL, ())))
    for model, weights in batch.carried_pins.items():
        bound[model].update(weights)
    began = [*batch.answered_by, *connection.execute(RUNNING_ON, {"id": batch_id})]
    for model, first in dict(reversed(began)).items():
        bound[model].add(first)
    return bound


def _as_pin(weights: set[str]) -> str | None:
    return " and ".join(sorted(weights)) or None
