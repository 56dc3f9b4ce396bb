"""Reads a lane's waiting jobs in the order in which they should start, only as far as is asked."""

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import sqlalchemy as sa

from jobs.batches.feeds import Feed
from jobs.bulk import distinct_values
from jobs.database import now
from jobs.job import Json, Priority
from jobs.policies.messages import MOST_FOR_A_PREFIX, Candidate
from jobs.policies.outlook import Lane
from jobs.tables import IN_LANE, WAITING_LINE, WAITING_SINGLE, jobs

LARGEST_PAGE = 512

Row = sa.Row[*tuple[Any, ...]]
Bookmark = tuple[Any, str]  # the key and the id of the last row read
START: Bookmark = ("", "")


def _page(where: sa.ColumnElement[bool], key: sa.Column[Any]) -> sa.Executable:
    after = sa.tuple_(key, jobs.c.id) > sa.tuple_(sa.bindparam("key"), sa.bindparam("after"))
    query = sa.select(*jobs.c[Candidate._fields], key.label("key")).where(where, after)
    return query.order_by(key, jobs.c.id).limit(sa.bindparam("limit"))


_SINGLES = WAITING_SINGLE & IN_LANE
_IN_TIME = jobs.c.expires_at.is_(None) | (jobs.c.expires_at > now())
BY_PLACE = _page(_SINGLES & _IN_TIME, jobs.c.place)
BY_DEADLINE = _page(
    _SINGLES & (jobs.c.expires_at > now()) & (jobs.c.expires_at < sa.bindparam("horizon")),
    jobs.c.expires_at,
)
BY_PREFIX = _page(
    WAITING_LINE
    & (jobs.c.batch_id == sa.bindparam("batch_id"))
    & (jobs.c.model == sa.bindparam("model")),
    jobs.c.prefix,
)
_ITS_PLACE = sa.select(jobs.c.place).filter_by(id=sa.bindparam("id")).correlate(None)
IN_ITS_PLACE = (
    sa.select(*jobs.c[Candidate._fields])
    .where(_SINGLES, _IN_TIME, jobs.c.place == _ITS_PLACE.scalar_subquery())
    .order_by(jobs.c.id)
    .limit(MOST_FOR_A_PREFIX)
)
_IN_QUEUE = (jobs.c.model == sa.bindparam("model")) & (jobs.c.priority == sa.bindparam("priority"))
TENANTS_WAITING = distinct_values(jobs.c.tenant, WAITING_SINGLE & _IN_QUEUE)
SOONEST_DEADLINE = (
    sa.select(jobs.c.expires_at)
    .where(_SINGLES, jobs.c.expires_at.is_not(None))
    .order_by(jobs.c.expires_at)
    .limit(1)
)


class Lanes:
    def __init__(
        self, connection: sa.Connection, bookmarks: dict[tuple[str, str], Bookmark]
    ) -> None:
        """A feed is read from its bookmark: before it, the index is full of dead entries."""
        self._connection = connection
        self._bookmarks = bookmarks

    def tenants(self, model: str, priority: Priority) -> Sequence[str]:
        """Those with single jobs waiting."""
        wanted = {"model": model, "priority": priority.value}
        return self._connection.scalars(TENANTS_WAITING, wanted).all()

    def soonest_deadline(self, lane: Lane, feeds: Sequence[Feed]) -> float | None:
        of_singles = self._connection.scalar(SOONEST_DEADLINE, lane.as_parameters())
        return min(filter(None, [of_singles, *(feed.expires_at for feed in feeds)]), default=None)

    def read(
        self, lane: Lane, feeds: Sequence[Feed], horizon: float | None, page: int
    ) -> Iterator[Candidate]:
        """What is due before the `horizon` by its deadline, and then all by its place."""
        wanted = lane.as_parameters()
        by_place = heapq.merge(
            ((row.key, [_candidate(row)]) for row in self._rows(BY_PLACE, wanted, page)),
            sorted(((feed.place, self._lines(feed, page)) for feed in feeds), key=itemgetter(0)),
            key=itemgetter(0),
        )
        at_risk = self._at_risk(lane, feeds, horizon, page) if horizon else ()
        seen: set[str] = set()
        for candidate in chain.from_iterable(work for _, work in chain(at_risk, by_place)):
            if candidate.id not in seen:
                seen.add(candidate.id)
                yield candidate

    def _at_risk(
        self, lane: Lane, feeds: Sequence[Feed], horizon: float, page: int
    ) -> Iterator[tuple[float, Iterator[Candidate]]]:
        rows = self._rows(BY_DEADLINE, lane.as_parameters() | {"horizon": horizon}, page)
        batches = ((feed.expires_at or math.inf, self._lines(feed, page)) for feed in feeds)
        return heapq.merge(
            ((row.key, self._with_its_group(lane, _candidate(row))) for row in rows),
            sorted((batch for batch in batches if batch[0] < horizon), key=itemgetter(0)),
            key=itemgetter(0),
        )

    def _with_its_group(self, lane: Lane, job: Candidate) -> Iterator[Candidate]:
        yield job
        if job.prefix:
            rows = self._connection.execute(IN_ITS_PLACE, lane.as_parameters() | {"id": job.id})
            yield from map(_candidate, rows.all())

    def _lines(self, feed: Feed, page: int) -> Iterator[Candidate]:
        wanted = {"batch_id": feed.batch_id, "model": feed.lane.model}
        if bookmark := self._bookmarks.get((feed.batch_id, feed.lane.model)):
            yield from map(_candidate, self._rows(BY_PREFIX, wanted, page, bookmark))
        yield from map(_candidate, self._rows(BY_PREFIX, wanted, page, START))

    def _rows(
        self, query: sa.Executable, wanted: Json, limit: int, start: Bookmark = (0.0, "")
    ) -> Iterator[Row]:
        key, after = start
        while True:
            page = wanted | {"key": key, "after": after, "limit": limit}
            yield from (rows := self._connection.execute(query, page).all())
            if len(rows) < limit:
                return
            key, after, limit = rows[-1].key, rows[-1].id, min(2 * limit, LARGEST_PAGE)


def _candidate(row: Row) -> Candidate:
    return Candidate._make(row[: len(Candidate._fields)])
