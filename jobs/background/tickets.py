"""A due row is leased, and then named in a task. If the task is lost, the lease runs out."""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from jobs.database import Database, now
from jobs.records import Condition


class Ticket(NamedTuple):
    id: str
    leased_until: float  # tells this lease from a later one, so a late task changes nothing

    def holds(self, table: sa.Table) -> Condition:
        return (table.c.id == self.id) & (table.c.leased_until == self.leased_until)


def is_due(table: sa.Table) -> Condition:
    is_free = table.c.leased_until.is_(None) | (table.c.leased_until <= now())
    return (table.c.due_at <= now()) & is_free


def lease(database: Database, table: sa.Table, ids: Sequence[str], seconds: float) -> list[Ticket]:
    """Of those that nobody else has leased meanwhile."""
    if not ids:
        return []
    free = sa.select(table.c.id).where(table.c.id.in_(ids), is_due(table))
    update = table.update().where(
        table.c.id.in_(free.with_for_update(skip_locked=True).correlate(None))
    )
    update = update.values(leased_until=now() + seconds)
    with database.write() as connection:
        rows = connection.execute(update.returning(table.c.id, table.c.leased_until))
        return sorted(Ticket(*row) for row in rows)
