"""Validates a batch and stores its lines as jobs, in one pass and a group at a time.

Each group commits with the position that it has reached, so a crash loses at most one. No line
is released until the whole file has proved valid.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import sqlalchemy as sa

from jobs.batches.batch import Batch, line_id
from jobs.batches.lines import FINAL_FAULTS, Line, mismatched, too_many
from jobs.batches.sources import Source, unread_lines
from jobs.batches.tables import UNJUDGED, batches, feeds
from jobs.batches.tally import Tally
from jobs.batches.verdict import conclude
from jobs.bulk import bulk_insert
from jobs.cache import digest_of
from jobs.database import Database
from jobs.errors import Refusal
from jobs.fleet import Catalog, Fleet
from jobs.limits import Limits
from jobs.signals import Signals
from jobs.states import Status
from jobs.tables import jobs, to_json

GROUP_LINES = 4000
GROUP_BYTES = 4 * 2**20
COLUMNS = (
    *("id", "custom_id", "model", "body", "error", "tokens", "prefix", "digest"),
    *("status", "finished_at", "end_number"),
    *("tenant", "batch_id", "endpoint", "created_at", "attempts", "metadata"),
)


class Row(NamedTuple):
    id: str
    custom_id: str
    model: str
    body: str
    error: str | None = None
    tokens: int = 0
    prefix: str = ""
    digest: str | None = None


@dataclass
class Group:
    start: tuple[int, int]  # bytes and lines read before it
    end: tuple[int, int]
    rows: list[Row] = field(default_factory=list)
    is_last: bool = False


class Ingestion:
    def __init__(self, database: Database, signals: Signals, limits: Limits, batch: Batch) -> None:
        self._database = database
        self._signals = signals
        self._limits = limits
        self._batch = batch
        self._catalog = Catalog([m.name for m in Fleet(database).models()], batch.default_model)
        self._total = batch.total
        self._errors = list(batch.errors)

    def steps(self) -> Iterator[None]:
        """Ends early if another task has got ahead of this one."""
        batch = self._batch
        source = unread_lines(self._database, batch, self._limits)
        position = batch.bytes_read, batch.lines_read
        while self._store(group := self._read_group(source, position)):
            if group.is_last:
                return conclude(self._database, self._signals, self._limits, batch.id)
            position = group.end
            yield

    def _read_group(self, source: Source, start: tuple[int, int]) -> Group:
        group, limits = Group(start, start), self._limits
        for item, bytes_read in () if self._has_seen_enough() else source:
            if isinstance(item, Line):
                if self._total == limits.max_batch_requests:
                    item = too_many(item.number, limits)
                else:
                    item = mismatched(item, self._batch.endpoint) or item
            if isinstance(item, Line):
                group.rows.append(self._row(item))
                group.end, self._total = (bytes_read, item.number), self._total + 1
            else:
                self._errors.append(item.as_json())
                group.end = bytes_read, item.line or group.end[1]
                if self._has_seen_enough():
                    break
            if len(group.rows) == GROUP_LINES or bytes_read - start[0] >= GROUP_BYTES:
                return group
        group.is_last = True
        return group

    def _has_seen_enough(self) -> bool:
        is_stuck = bool(self._errors) and self._errors[-1]["code"] in FINAL_FAULTS
        return is_stuck or len(self._errors) >= self._limits.max_validation_errors

    def _row(self, line: Line) -> Row:
        batch, text = self._batch, to_json(line.body)
        job_id = line_id(batch.id, line.number)
        try:
            body = line.read_body(batch.endpoint, self._limits)
            model = batch.model_override or self._catalog.resolve(body.model)
        except Refusal as fault:
            error = to_json({"code": fault.code, "message": fault.message, "param": fault.param})
            return Row(job_id, line.custom_id, "", text, error)
        digest = digest_of(batch.tenant, batch.endpoint, body) if batch.cache else None
        return Row(job_id, line.custom_id, model, text, None, *body.estimate, digest)

    def _store(self, group: Group) -> bool:
        batch, (bytes_read, lines_read) = self._batch, group.end
        advance = (
            batches.update()
            .where(batches.c.id == batch.id, UNJUDGED, batches.c.bytes_read == group.start[0])
            .values(bytes_read=bytes_read, lines_read=lines_read)
            .values(total=self._total, errors=self._errors)
        )
        with self._database.write() as connection:
            if not connection.execute(advance).rowcount:
                return False
            if group.rows:
                self._insert(connection, group.rows)
        return True

    def _insert(self, connection: sa.Connection, rows: list[Row]) -> None:
        batch, refused = self._batch, Tally()
        for row in rows:
            if row.error:
                refused.add(row.id, row.custom_id, Status.FAILED, None, row.error)
        states = {
            job_id: (Status.FAILED.value, batch.created_at, number)
            for job_id, number in refused.commit_to(connection, batch.id).items()
        }
        queued = (Status.QUEUED.value, None, None)
        shared = (batch.tenant, batch.id, batch.endpoint, batch.created_at, 0, "{}")
        bulk_insert(
            connection, jobs, COLUMNS, [r + states.get(r.id, queued) + shared for r in rows]
        )
        for model in {row.model for row in rows if not row.error}:
            sizes = [row.tokens for row in rows if row.model == model]
            more = {"lines": len(sizes), "tokens": sum(sizes)}
            feed = self._database.insert(feeds).values(batch_id=batch.id, model=model, **more)
            sums = {name: feeds.c[name] + count for name, count in more.items()}
            connection.execute(
                feed.on_conflict_do_update(index_elements=feeds.primary_key, set_=sums)
            )
