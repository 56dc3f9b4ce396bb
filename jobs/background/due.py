"""Chooses the batches and the deliveries whose turn it is."""

from collections import Counter

import sqlalchemy as sa

from jobs.background.tickets import is_due
from jobs.batches.tables import batches
from jobs.bulk import distinct_values
from jobs.database import Database, now
from jobs.webhooks.tables import PENDING, deliveries

BATCHES_AT_ONCE = 4
DELIVERIES_AT_ONCE = 256
PER_RECEIVER = 8

DUE_BATCHES = (
    sa.select(batches.c.id).where(is_due(batches)).order_by(batches.c.due_at).limit(BATCHES_AT_ONCE)
)
COUNT_LEASED_BATCHES = sa.select(sa.func.count()).where(
    batches.c.due_at <= now(), batches.c.leased_until > now()
)


def due_batches(database: Database) -> list[str]:
    """A batch is due while a task has it, so both queries read only the few that are."""
    with database.read() as connection:
        if not (batch_ids := connection.scalars(DUE_BATCHES).all()):
            return []
        busy = connection.execute(COUNT_LEASED_BATCHES).scalar_one()
    return list(batch_ids[: max(0, BATCHES_AT_ONCE - busy)])


def due_deliveries(database: Database) -> list[str]:
    """A receiver gets a few connections, and only one once half of all are taken.

    So those that hang cannot take the connections that the others need.
    """
    chosen: list[str] = []
    with database.read() as connection:
        if not (receivers := connection.scalars(DUE_RECEIVERS).all()):
            return []
        leased = sa.select(deliveries.c.receiver).where(deliveries.c.leased_until > now())
        busy = Counter(connection.scalars(leased))
        for receiver in receivers:
            free = DELIVERIES_AT_ONCE - busy.total() - len(chosen)
            share = PER_RECEIVER if free > DELIVERIES_AT_ONCE // 2 else 1
            if (room := min(share - busy[receiver], free)) > 0:
                query = sa.select(deliveries.c.id).filter_by(receiver=receiver)
                query = query.where(is_due(deliveries)).order_by(deliveries.c.due_at)
                chosen += connection.scalars(query.limit(room))
    return chosen


def _due_receivers() -> sa.Select[str]:
    """A dead one's backlog is not read."""
    known = distinct_values(deliveries.c.receiver, PENDING).subquery()
    soonest = (
        sa.select(sa.func.min(deliveries.c.due_at))
        .where(PENDING, deliveries.c.receiver == known.c.value)
        .scalar_subquery()
    )
    query = sa.select(known.c.value).where(soonest <= now()).order_by(soonest)
    return query.limit(2 * DELIVERIES_AT_ONCE)  # at most half of these can be busy


DUE_RECEIVERS = _due_receivers()
