"""The background tasks. Each is short, and may be lost, repeated or killed at any point."""

import time
from collections.abc import Iterator

import sqlalchemy as sa

from jobs.background.retention import Retention
from jobs.batches import lifecycle
from jobs.db.bulk import delete_in_groups
from jobs.db.database import Database, now
from jobs.db.groups import GroupQuery, size_of
from jobs.db.leases import RowLease
from jobs.db.tables.batches import BATCH, batches, lines_of
from jobs.db.tables.jobs import has_status, jobs
from jobs.ingest.ingestion import Ingestion
from jobs.ingest.sources import GzipReaders
from jobs.messaging.signals import SignalBus, TasksDue
from jobs.model.batch import Batch, BatchStatus, line_number
from jobs.model.errors import DiskFull
from jobs.model.job import Transition
from jobs.model.limits import Limits
from jobs.queue.finish import Ending, finish_transaction
from jobs.webhooks.delivery import Deliverer
from jobs.webhooks.sender import WebhookSender

# After this long, a batch or retention task finishes its current step and leaves the rest to a
# later task. Otherwise a large batch would keep a small batch waiting.
TIME_SLICE_SECONDS = 2.0
DISK_RETRY_SECONDS = 2.0
# One transaction ends at most this many lines of a batch that has been cancelled or has expired.
SWEEP_LINES = 1000
TOO_LATE = {"code": "batch_expired", "message": "The completion window ended before the request."}
ENDING_OF_REMAINING_LINES = {
    BatchStatus.CANCELLING: Ending(Transition.CANCEL),
    BatchStatus.FINALIZING: Ending(Transition.EXPIRE_WITH_BATCH, error=TOO_LATE),
}


class Tasks:
    def __init__(
        self,
        database: Database,
        signals: SignalBus,
        sender: WebhookSender,
        limits: Limits,
        retention_seconds: float,
    ) -> None:
        self.all = (self.advance_batch, self.deliver_webhook, self.erase_expired)
        self.delivery_seconds = sender.timeout
        self._database = database
        self._signals = signals
        self._limits = limits
        self._readers = GzipReaders()
        self._deliverer = Deliverer(database, sender)
        self._retention = Retention(database, retention_seconds)

    def advance_batch(self, batch_id: str, leased_until: float) -> None:
        is_leased = RowLease(batch_id, leased_until).holds(batches)
        with self._database.read() as connection:
            if connection.scalar(sa.select(batches.c.id).where(is_leased)) is None:
                return
        delay = 0.0
        try:
            _run_time_slice(
                batch_steps(self._database, self._signals, self._limits, batch_id, self._readers)
            )
        except DiskFull:
            # Other batches must get their turn, since cancelling or erasing them may make room.
            delay = DISK_RETRY_SECONDS
        # If the batch is still due, moving `due_at` up to now lets the other due batches go first.
        due_at = sa.case((batches.c.due_at <= now(), now() + delay), else_=batches.c.due_at)
        with self._database.write() as connection:
            release = batches.update().where(is_leased)
            connection.execute(release.values(leased_until=None, due_at=due_at))
        self._signals.send(TasksDue())

    def deliver_webhook(self, delivery_id: str, leased_until: float) -> None:
        self._deliverer.deliver(RowLease(delivery_id, leased_until))
        # Wake the task scheduler, since another delivery may be waiting for a free connection.
        self._signals.send(TasksDue())

    def erase_expired(self) -> None:
        _run_time_slice(self._retention.steps())


def batch_steps(
    database: Database,
    signals: SignalBus,
    limits: Limits,
    batch_id: str,
    readers: GzipReaders | None = None,
) -> Iterator[None]:
    """Do a due batch's background work in short steps: read its file, or end or erase its lines.

    The caller may stop at any yield, and a later call resumes from there.
    """
    with database.read() as connection:
        query = sa.select(*BATCH.columns).where(batches.c.id == batch_id)
        if (row := connection.execute(query).first()) is None:
            return
    batch = BATCH.read(row)
    if batch.status == BatchStatus.FAILED:
        yield from delete_in_groups(database, jobs.c.id, lines_of(batch_id))
        with database.write() as connection:
            connection.execute(batches.update().filter_by(id=batch_id).values(due_at=None))
    elif batch.validated_at is None:
        yield from Ingestion(database, signals, limits, batch, readers or GzipReaders()).steps()
    elif batch.status in ENDING_OF_REMAINING_LINES:
        yield from _end_remaining_lines(database, signals, batch)
    else:
        with database.write() as connection:
            lifecycle.expire_if_late(connection, batch_id)


def _end_remaining_lines(database: Database, signals: SignalBus, batch: Batch) -> Iterator[None]:
    ending, after = ENDING_OF_REMAINING_LINES[batch.status], batch.lines_swept
    remaining = sa.select(jobs.c.id).where(has_status(*ending.transition.sources))
    while after < batch.lines_read:
        query = remaining.where(lines_of(batch.id, after, after + SWEEP_LINES)).order_by(jobs.c.id)
        with database.read() as connection:
            rows, is_full = GroupQuery(query, size_of(jobs.c), SWEEP_LINES).read(connection)
        through = line_number(rows[-1].id) if is_full else after + SWEEP_LINES
        with finish_transaction(database, signals) as transaction:
            transaction.end_matching(lines_of(batch.id, after, through), ending)
            progress = batches.update().filter_by(id=batch.id).values(lines_swept=through)
            transaction.connection.execute(progress)
        after = through
        yield


def _run_time_slice(steps: Iterator[None]) -> None:
    deadline = time.monotonic() + TIME_SLICE_SECONDS
    for _ in steps:
        if time.monotonic() > deadline:
            break
