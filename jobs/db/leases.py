"""Leases in SQL. A lease lets one holder act, and runs out if that holder dies."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from jobs.db.database import Database, now
from jobs.db.records import Condition
from jobs.db.tables.fleet import leases
from jobs.model.ids import new_id


class LeaderLease:
    """Elects one leader among the processes that use the same `name`."""

    def __init__(self, database: Database, name: str, seconds: float) -> None:
        self._database = database
        self._name = name
        self._seconds = seconds
        self._holder = new_id("holder_")
        self._renew_at = 0.0

    def hold(self) -> bool:
        """Take or renew the lease, and return False if another process holds it.

        The holder renews the lease once a third of its duration has passed. Until then, its calls
        return True without a query.
        """
        asked_at = time.monotonic()
        if asked_at < self._renew_at:
            return True
        mine = {"holder": self._holder, "expires_at": now() + self._seconds}
        free = (leases.c.holder == self._holder) | (leases.c.expires_at < now())
        insert = self._database.insert(leases).values(name=self._name, **mine)
        upsert = insert.on_conflict_do_update(index_elements=["name"], set_=mine, where=free)
        with self._database.write() as connection:
            if connection.execute(upsert.returning(leases.c.name)).first() is None:
                return False
        self._renew_at = asked_at + self._seconds / 3
        return True

    def release(self) -> None:
        self._renew_at = 0.0
        with self._database.write() as connection:
            connection.execute(leases.delete().where(leases.c.holder == self._holder))


class RowLease(NamedTuple):
    """The right of one background task to work on one row, such as a batch or a delivery."""

    id: str
    # The expiry time also identifies the lease. Once the row has been leased again, `holds` no
    # longer matches it.
    leased_until: float

    def holds(self, table: sa.Table) -> Condition:
        return (table.c.id == self.id) & (table.c.leased_until == self.leased_until)


def is_due(table: sa.Table) -> Condition:
    is_free = table.c.leased_until.is_(None) | (table.c.leased_until <= now())
    return (table.c.due_at <= now()) & is_free


def lease_rows(
    database: Database, table: sa.Table, ids: Sequence[str], seconds: float
) -> list[RowLease]:
    """Lease the rows that are still due, and skip rows that another process has leased."""
    if not ids:
        return []
    free = sa.select(table.c.id).where(table.c.id.in_(ids), is_due(table))
    update = table.update().where(
        table.c.id.in_(free.with_for_update(skip_locked=True).correlate(None))
    )
    update = update.values(leased_until=now() + seconds)
    with database.write() as connection:
        rows = connection.execute(update.returning(table.c.id, table.c.leased_until))
        return sorted(RowLease(*row) for row in rows)
