"""Keeps each tenant's usage by model and day. It outlives the jobs that it counts.

The transaction that stores a result also puts its usage in the journal, and the monitor moves that
into `daily_usage`. A reader adds the two together, so it is exact at every moment.
"""

from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, date, datetime
from typing import NamedTuple

import sqlalchemy as sa

from jobs.db.columns import JsonText
from jobs.db.database import Database, Row
from jobs.db.tables.monitoring import USAGE_COUNTS, daily_usage, journal


class UsageKey(NamedTuple):
    tenant: str
    day: str
    model: str


UsageTotals = dict[UsageKey, list[int]]  # The values are the `USAGE_COUNTS`.


class UsageFilter(NamedTuple):
    tenant: str | None = None
    model: str | None = None
    since: date = date.min
    until: date = date.max

    def accepts(self, key: UsageKey) -> bool:
        is_wanted = self.tenant in (None, key.tenant) and self.model in (None, key.model)
        return is_wanted and str(self.since) <= key.day <= str(self.until)


def add_usage(database: Database, connection: sa.Connection, entries: Iterable[Row]) -> None:
    """Add journal entries to the table, in the transaction that deletes them."""
    if totals := _sum_up(entries):
        insert = database.insert(daily_usage)
        sums = {name: daily_usage.c[name] + insert.excluded[name] for name in USAGE_COUNTS}
        connection.execute(
            insert.on_conflict_do_update(index_elements=daily_usage.primary_key, set_=sums),
            [k._asdict() | dict(zip(USAGE_COUNTS, n, strict=True)) for k, n in totals.items()],
        )


def read_usage(database: Database, wanted: UsageFilter) -> UsageTotals:
    stored = sa.select(
        sa.cast(None, JsonText).label("usage"), sa.cast(None, sa.Double).label("at"), daily_usage
    ).where(daily_usage.c.day.between(str(wanted.since), str(wanted.until)))
    if wanted.tenant is not None:
        stored = stored.where(daily_usage.c.tenant == wanted.tenant)
    pending = sa.select(*journal.c["usage", "at"], *(sa.null() for _ in daily_usage.c))
    # One statement reads both, or it could miss an entry that the monitor moves in between.
    with database.read() as connection:
        query = sa.union_all(stored, pending.where(journal.c.usage.is_not(None)))
        rows = connection.execute(query).all()
    totals = _sum_up(rows)
    for row in rows:
        if row.usage is None:
            _add(totals[UsageKey(row.tenant, row.day, row.model)], row[-len(USAGE_COUNTS) :])
    return {key: counts for key, counts in sorted(totals.items()) if wanted.accepts(key)}


def _sum_up(entries: Iterable[Row]) -> UsageTotals:
    totals: UsageTotals = defaultdict(lambda: [0] * len(USAGE_COUNTS))
    for entry in entries:
        for tenant, model, *counts in entry.usage or ():
            day = datetime.fromtimestamp(entry.at, UTC).date()
            _add(totals[UsageKey(tenant, str(day), model)], counts)
    return totals


def _add(totals: list[int], counts: Iterable[int]) -> None:
    for index, count in enumerate(counts):
        totals[index] += count
