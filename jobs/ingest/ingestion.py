"""Validates a batch's input and stores its lines as jobs, in one pass and in groups of lines.

Each group is committed together with the read position, so ingestion can resume after a crash. No
line is dispatched until the whole file has passed validation.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import sqlalchemy as sa

from jobs.batches import lifecycle
from jobs.db.bulk import bulk_insert, in_list
from jobs.db.database import Database, now
from jobs.db.tables.batches import UNVALIDATED, batches, sub_batches
from jobs.db.tables.jobs import inline_body, insert_large_bodies, jobs
from jobs.ingest.parser import (
    FATAL_CODES,
    BatchLine,
    ValidationFailure,
    check_endpoint,
    too_many_requests,
)
from jobs.ingest.sources import GzipReaders, Source, unread_lines
from jobs.ingest.validation import finish_validation
from jobs.messaging.signals import SignalBus
from jobs.model.batch import Batch, BatchStatus, line_id
from jobs.model.errors import DiskFull, Refusal
from jobs.model.job import Json, Status, Transition
from jobs.model.limits import GROUP_BYTES, Limits
from jobs.model.strict_json import to_json
from jobs.queue.cache import digest_of
from jobs.queue.finish import Ending, FinishTransaction, LockedJob, finish_transaction, lock_jobs
from jobs.queue.fleet import Fleet
from jobs.queue.response_history import ResponseHistory

GROUP_LINES = 4000
COLUMNS = (
    "id",
    "custom_id",
    "model",
    "tokens",
    "prefix",
    "digest",
    "route",
    "status",
    "tenant",
    "batch_id",
    "endpoint",
    "created_at",
    "attempts",
    "metadata",
    "body",
    "body_bytes",
)
LOCK_REFUSED = lock_jobs(in_list(jobs.c.id, "ids"))
NO_ROOM = ValidationFailure(
    None, "disk_full", "The database's disk has no room for the lines. Free some, and try again."
)


class LineRow(NamedTuple):
    body: str
    id: str
    custom_id: str
    model: str
    tokens: int = 0
    prefix: str = ""
    digest: str | None = None
    route: str | None = None


@dataclass
class LineGroup:
    start: tuple[int, int]  # `start` and `end` are read positions, as (bytes, lines).
    end: tuple[int, int]
    rows: list[LineRow] = field(default_factory=list)
    refusals: dict[str, Json] = field(default_factory=dict)  # These errors are keyed by job id.
    is_last: bool = False
    history_bytes: int = 0  # The lines have grown by this much, with their earlier responses.


class Ingestion:
    def __init__(
        self,
        database: Database,
        signals: SignalBus,
        limits: Limits,
        batch: Batch,
        readers: GzipReaders,
    ) -> None:
        self._database = database
        self._signals = signals
        self._limits = limits
        self._batch = batch
        self._readers = readers
        self._history = ResponseHistory(database, limits.max_request_bytes)
        # The default and the routes' models were chosen when the batch was created, so that they
        # are the same for every line.
        self._catalog = replace(
            Fleet(database).catalog((), as_of=batch.created_at, is_for_retry=bool(batch.retry_of)),
            default=batch.default_model,
            default_by_kind={},
            routed=batch.routed,
        )
        self._total = batch.total
        self._errors = list(batch.errors)

    def steps(self) -> Iterator[None]:
        """Ingest the unread lines, and then start or fail the batch. Yield between commits.

        This stops early if another task has got further, or the batch is no longer validating.
        """
        batch = self._batch
        source = unread_lines(self._database, batch, self._limits, self._readers)
        position = batch.bytes_read, batch.lines_read
        try:
            while self._store(group := self._read_group(source, position)):
                if group.is_last:
                    return finish_validation(self._database, self._signals, self._limits, batch.id)
                position = group.end
                yield
        except DiskFull:
            if not self._fail_if_unwanted():
                raise

    def _fail_if_unwanted(self) -> bool:
        """Fail a batch that is cancelled or late, which erases its lines. Others wait for room."""
        is_unwanted = sa.select(batches.c.id).where(
            batches.c.id == self._batch.id,
            (batches.c.status == BatchStatus.CANCELLING) | (batches.c.expires_at <= now()),
        )
        with finish_transaction(self._database, self._signals) as transaction:
            connection = transaction.connection
            if not connection.scalar(is_unwanted):
                return False
            if row := lifecycle.lock_unvalidated(connection, self._batch.id):
                transaction.fail_batch(row, [NO_ROOM.as_json()])
        return True

    def _read_group(self, source: Source, start: tuple[int, int]) -> LineGroup:
        group, limits = LineGroup(start, start), self._limits
        for item, bytes_read in () if self._should_stop_reading() else source:
            if isinstance(item, BatchLine):
                if self._total == limits.max_batch_requests:
                    item = too_many_requests(item.number, limits)
                else:
                    item = check_endpoint(item, self._batch.endpoint) or item
            if isinstance(item, BatchLine):
                self._add_line(group, item)
                group.end, self._total = (bytes_read, item.number), self._total + 1
            else:
                self._errors.append(item.as_json())
                group.end = bytes_read, item.line or group.end[1]
                if self._should_stop_reading():
                    break
            size = bytes_read - start[0] + group.history_bytes
            if len(group.rows) == GROUP_LINES or size >= GROUP_BYTES:
                return group
        group.is_last = True
        return group

    def _should_stop_reading(self) -> bool:
        is_fatal = bool(self._errors) and self._errors[-1]["code"] in FATAL_CODES
        return is_fatal or len(self._errors) >= self._limits.max_validation_errors

    def _add_line(self, group: LineGroup, line: BatchLine) -> None:
        batch, catalog, text = self._batch, self._catalog, to_json(line.body)
        job_id = line_id(batch.id, line.number)
        try:
            given = self._history.add_to(line.body, batch.endpoint, batch.tenant, ("body",))
            if given is not line.body:
                line, text = line._replace(body=given), to_json(given)
                group.history_bytes += len(text)
            body = line.read_body(batch.endpoint, self._limits, catalog, batch.model_override)
            if name := batch.model_override:
                model = catalog.routed.get(name, name)
            else:
                model = catalog.resolve(name := body.model, endpoint=batch.endpoint)
        except Refusal as refusal:
            error = {"code": refusal.code, "message": refusal.message, "param": refusal.param}
            group.rows.append(LineRow(text, job_id, line.custom_id, ""))
            group.refusals[job_id] = error
        else:
            digest = digest_of(batch.tenant, batch.endpoint, body) if batch.cache else None
            route = catalog.route_of(name, batch.endpoint)
            group.rows.append(
                LineRow(text, job_id, line.custom_id, model, *body.estimate, digest, route)
            )

    def _store(self, group: LineGroup) -> bool:
        """Commit the lines and the read position.

        Return False if another task got there first, or the batch is no longer validating.
        """
        if group.rows:
            # This is the same test as that of /readyz, which therefore explains a waiting batch.
            self._database.space.require_room()
        batch, (bytes_read, lines_read) = self._batch, group.end
        advance = (
            batches.update()
            .where(batches.c.id == batch.id, UNVALIDATED, batches.c.bytes_read == group.start[0])
            .values(bytes_read=bytes_read, lines_read=lines_read)
            .values(total=self._total, errors=self._errors)
        )
        with finish_transaction(self._database, self._signals) as transaction:
            if not transaction.connection.execute(advance).rowcount:
                return False
            if group.rows:
                self._insert(transaction.connection, group.rows)
            if group.refusals:
                self._refuse(transaction, group.refusals)
        return True

    def _insert(self, connection: sa.Connection, rows: list[LineRow]) -> None:
        batch = self._batch
        shared = (
            Status.QUEUED.value,
            batch.tenant,
            batch.id,
            batch.endpoint,
            batch.created_at,
            0,
            "{}",
        )
        values = [(*row[1:], *shared, inline_body(row.body), len(row.body)) for row in rows]
        bulk_insert(connection, jobs, COLUMNS, values)
        insert_large_bodies(connection, {row.id: row.body for row in rows})
        for model in {row.model for row in rows if row.model}:
            sizes = [row.tokens for row in rows if row.model == model]
            more = {"lines": len(sizes), "tokens": sum(sizes)}
            insert = self._database.insert(sub_batches).values(
                batch_id=batch.id, model=model, **more
            )
            sums = {name: sub_batches.c[name] + count for name, count in more.items()}
            connection.execute(
                insert.on_conflict_do_update(index_elements=sub_batches.primary_key, set_=sums)
            )

    def _refuse(self, transaction: FinishTransaction, refusals: dict[str, Json]) -> None:
        rows = transaction.connection.execute(LOCK_REFUSED, {"ids": list(refusals)}).all()
        transaction.end(
            [(LockedJob(*row), Ending(Transition.REFUSE, error=refusals[row.id])) for row in rows]
        )
