"""Reads the waiting jobs of a lane, which is one tenant's jobs for one model and priority.

A lane is read in order and a few rows at a time, so a long backlog does not slow down dispatch.
"""

import contextlib
import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from operator import itemgetter
from typing import Any

import sqlalchemy as sa

from jobs.batches.sub_batches import SubBatch
from jobs.db.bulk import distinct_values
from jobs.db.database import Database, Row, now, read_clock
from jobs.db.tables.jobs import (
    BODY_BYTES,
    IN_LANE,
    MAY_SPILL,
    UNEXPIRED,
    WAITING_LINE,
    WAITING_SINGLE,
    jobs,
)
from jobs.dispatch.dead_rows import ScanThrottle
from jobs.dispatch.round import Round
from jobs.messaging.signals import SignalBus, Submitted
from jobs.model.clock import Clock
from jobs.model.job import Json, Lane, Priority
from jobs.policies.grouping import MAX_PREFIX_GROUP, Candidate

# The search for a batch's waiting lines resumes where it last stopped. It restarts from the
# beginning this often, to find lines that workers have put back in the queue.
REWIND_SECONDS = 2.0
MAX_ROWS_AT_ONCE = 512
# A new job's place is at least the time of its submission, which takes less than this to commit.
COMMIT_SECONDS = 1.0

# A cursor holds the sort key and the id of the last row that was read.
Cursor = tuple[Any, str]
FIRST_LINE, FIRST_PLACE = ("", ""), (0.0, "")

_CANDIDATE = *jobs.c[Candidate._fields[:-1]], BODY_BYTES


def _paginated(where: sa.ColumnElement[bool], key: sa.Column[Any]) -> sa.Executable:
    after = sa.tuple_(key, jobs.c.id) > sa.tuple_(sa.bindparam("key"), sa.bindparam("after"))
    query = sa.select(*_CANDIDATE, key.label("key")).where(where, after)
    return query.order_by(key, jobs.c.id).limit(sa.bindparam("limit"))


_SINGLES = WAITING_SINGLE & IN_LANE
BY_PLACE = _paginated(_SINGLES & UNEXPIRED, jobs.c.place)
BY_DEADLINE = _paginated(
    _SINGLES & (jobs.c.expires_at > now()) & (jobs.c.expires_at < sa.bindparam("horizon")),
    jobs.c.expires_at,
)
_LINES = (
    WAITING_LINE
    & (jobs.c.batch_id == sa.bindparam("batch_id"))
    & (jobs.c.model == sa.bindparam("model"))
)
BY_PREFIX = _paginated(_LINES, jobs.c.prefix)
SPILLABLE_BY_PREFIX = _paginated(_LINES & MAY_SPILL, jobs.c.prefix)
_PLACE_OF_JOB = sa.select(jobs.c.place).filter_by(id=sa.bindparam("id")).correlate(None)
IN_SAME_PLACE = (
    sa.select(*_CANDIDATE)
    .where(_SINGLES, UNEXPIRED, jobs.c.place == _PLACE_OF_JOB.scalar_subquery())
    .order_by(jobs.c.id)
    .limit(MAX_PREFIX_GROUP)
)
_IN_QUEUE = (jobs.c.model == sa.bindparam("model")) & (jobs.c.priority == sa.bindparam("priority"))
TENANTS_WAITING = distinct_values(jobs.c.tenant, WAITING_SINGLE & _IN_QUEUE)
SOONEST_DEADLINE = (
    sa.select(jobs.c.expires_at)
    .where(_SINGLES, jobs.c.expires_at.is_not(None))
    .order_by(jobs.c.expires_at)
    .limit(1)
)


class Bookmarks:
    """What the dispatcher remembers between rounds, so as not to read each lane from its start.

    The start of a lane's index holds the dead entries of the jobs that have left the lane. While
    PostgreSQL cannot remove those, reading from the start is slow, and `throttle` makes it rare.
    """

    def __init__(self, database: Database, signals: SignalBus, clock: Clock) -> None:
        self._clock = clock
        self.throttle = ScanThrottle(database, clock)
        self.tenants: dict[tuple[str, Priority], set[str]] = defaultdict(set)
        self._submitted: set[Lane] = set()
        self.clear()
        signals.listen(Submitted, lambda signal: self._submitted.add(signal.lane))

    def clear(self) -> None:
        self.throttle.end_rests()
        self.lines: dict[tuple[str, str], Cursor] = {}  # The key is a batch's id and a model.
        self.singles: dict[Lane, Cursor] = {}
        self._rewind_at = self._clock() + REWIND_SECONDS

    def refresh(self) -> None:
        """Note the lanes that have new jobs, and drop the cursors that are due to be rewound."""
        for _ in range(len(self._submitted)):
            model, priority, tenant = self._submitted.pop()
            self.tenants[model, priority].add(tenant)
        if self._clock() >= self._rewind_at:
            self.lines = {
                key: at for key, at in self.lines.items() if not self.throttle.allows(key)
            }
            self.throttle.forget_unused()
            self._rewind_at = self._clock() + REWIND_SECONDS


class LaneReader:
    """Lazily reads the waiting jobs of any lane, during one round of dispatch."""

    def __init__(self, connection: sa.Connection, bookmarks: Bookmarks, round_: Round) -> None:
        self._connection = connection
        self._bookmarks, self._throttle = bookmarks, bookmarks.throttle
        self._round = round_

    def tenants_with_single_jobs(self, model: str, priority: Priority) -> set[str]:
        """Return the tenants with waiting jobs outside batches, and perhaps some without."""
        known, queue = self._bookmarks.tenants, (model, priority)
        if self._throttle.allows(queue):
            with self._throttle.timing(queue):
                wanted = {"model": model, "priority": priority.value}
                known[queue] = set(self._connection.scalars(TENANTS_WAITING, wanted))
        return known[queue]

    def may_have_deadlines(self, lane: Lane, sub_batches: Sequence[SubBatch]) -> bool:
        scan = SOONEST_DEADLINE, lane
        if any(each.expires_at for each in sub_batches) or not self._throttle.allows(scan):
            return True
        with self._throttle.timing(scan):
            return self._connection.scalar(SOONEST_DEADLINE, lane.as_parameters()) is not None

    def read(
        self,
        lane: Lane,
        sub_batches: Sequence[SubBatch],
        horizon: float | None,
        fetch_size: int,
        *,
        only_lines: bool = False,
    ) -> Iterator[Candidate]:
        """Yield the lane's jobs in queue order, but those that expire before `horizon` first."""
        singles = () if only_lines else self._singles(lane, fetch_size)
        batches = ((s.place, self._lines_for(lane, s, fetch_size)) for s in sub_batches)
        by_place = heapq.merge(
            ((row.key, [_candidate(row)]) for row in singles),
            sorted(batches, key=itemgetter(0)),
            key=itemgetter(0),
        )
        at_risk = (
            self._by_deadline(lane, sub_batches, horizon, fetch_size, only_lines) if horizon else ()
        )
        seen: set[str] = set()
        for candidate in chain.from_iterable(work for _, work in chain(at_risk, by_place)):
            if candidate.id not in seen:
                seen.add(candidate.id)
                yield candidate

    def _by_deadline(
        self,
        lane: Lane,
        sub_batches: Sequence[SubBatch],
        horizon: float,
        fetch_size: int,
        only_lines: bool,
    ) -> Iterator[tuple[float, Iterator[Candidate]]]:
        wanted = lane.as_parameters() | {"horizon": horizon}
        singles = () if only_lines else self._rows(BY_DEADLINE, wanted, fetch_size)
        batches = (
            (s.expires_at or math.inf, self._lines_for(lane, s, fetch_size)) for s in sub_batches
        )
        return heapq.merge(
            ((row.key, self._with_same_prefix(lane, _candidate(row))) for row in singles),
            sorted((batch for batch in batches if batch[0] < horizon), key=itemgetter(0)),
            key=itemgetter(0),
        )

    def _with_same_prefix(self, lane: Lane, job: Candidate) -> Iterator[Candidate]:
        """Yield the job, then jobs given its sort key (`place`) for sharing a prompt prefix."""
        yield job
        if job.prefix:
            rows = self._connection.execute(IN_SAME_PLACE, lane.as_parameters() | {"id": job.id})
            yield from map(_candidate, rows.all())

    def _lines_for(self, lane: Lane, sub_batch: SubBatch, fetch_size: int) -> Iterator[Candidate]:
        if sub_batch.lane == lane:
            return self._lines(BY_PREFIX, sub_batch, fetch_size)
        return self._overflowing_lines(sub_batch, fetch_size)

    def _overflowing_lines(self, sub_batch: SubBatch, fetch_size: int) -> Iterator[Candidate]:
        """Yield the lines that their own model has no room for in this round."""
        first_pick = self._round.first_pick.get(sub_batch.lane[:2], 0)
        allowance = self._round.allowance(sub_batch.lane.tenant)
        own_lines = self._lines(BY_PREFIX, sub_batch, first_pick)
        left = {line.id for line in islice(own_lines, first_pick)}
        lines = self._lines(SPILLABLE_BY_PREFIX, sub_batch, first_pick + fetch_size)
        # The lines left for their own model come out of the tenant's `max_running` first.
        limit = None if allowance is None else max(0, allowance - len(left))
        overflow = (line for line in lines if line.id not in left)
        yield from islice((line for line in overflow if line.id not in self._round.taken), limit)

    def _lines(
        self, query: sa.Executable, sub_batch: SubBatch, fetch_size: int
    ) -> Iterator[Candidate]:
        wanted = {"batch_id": sub_batch.batch_id, "model": sub_batch.lane.model}
        key = sub_batch.batch_id, sub_batch.lane.model
        # Reading resumes after the last dispatched line, and only then wraps around.
        if cursor := self._bookmarks.lines.get(key):
            yield from map(_candidate, self._rows(query, wanted, fetch_size, cursor))
        if self._throttle.allows(key):
            rows = self._rows(query, wanted, fetch_size, FIRST_LINE)
            with self._throttle.timing(key):
                first = next(rows, None)
            if first:
                if not self._throttle.allows(key):
                    # This round may not take the line, so the next must resume just before it.
                    # An id without its last digit sorts just before the whole id.
                    self._bookmarks.lines[key] = first.key, first.id[:-1]
                yield from map(_candidate, chain([first], rows))

    def _singles(self, lane: Lane, fetch_size: int) -> Iterator[Row]:
        is_from_start = self._throttle.allows(lane)
        start = FIRST_PLACE if is_from_start else self._bookmarks.singles[lane]
        rows = self._rows(BY_PLACE, lane.as_parameters(), fetch_size, start)
        with self._throttle.timing(lane) if is_from_start else contextlib.nullcontext():
            first = next(rows, None)
        if not self._throttle.allows(lane):
            recent = read_clock(self._connection) - COMMIT_SECONDS
            self._bookmarks.singles[lane] = (min(first.key, recent) if first else recent), ""
        if first:
            yield from chain([first], rows)

    def _rows(
        self, query: sa.Executable, wanted: Json, limit: int, start: Cursor = FIRST_PLACE
    ) -> Iterator[Row]:
        key, after = start
        while True:
            parameters = wanted | {"key": key, "after": after, "limit": limit}
            yield from (rows := self._connection.execute(query, parameters).all())
            if len(rows) < limit:
                return
            key, after, limit = rows[-1].key, rows[-1].id, min(2 * limit, MAX_ROWS_AT_ONCE)


def _candidate(row: Row) -> Candidate:
    return Candidate._make(row[: len(Candidate._fields)])
