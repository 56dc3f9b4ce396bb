"""Every transition of a batch. No other module changes a batch's status.

    validating ──▶ in_progress ──▶ completed
      │    │         │    └──────▶ finalizing ──▶ expired
      │    └─────────┴───────────▶ cancelling ──▶ cancelled
      └──────────────────────────▶ failed

A batch that is cancelled while it validates is still validated, and may then fail too.
"""

from typing import Any

import sqlalchemy as sa

from jobs.batches.pins import carry_pins_back
from jobs.db.database import now
from jobs.db.records import Condition
from jobs.db.tables.batches import UNVALIDATED, batches, sub_batches
from jobs.db.tables.files import FILE, files
from jobs.model.batch import BatchStatus
from jobs.model.ids import new_id
from jobs.model.job import Json
from jobs.webhooks.outbox import WebhookEvent

BatchRow = sa.Row[*tuple[Any, ...]]

IS_OPEN = batches.c.status.in_((BatchStatus.VALIDATING, BatchStatus.IN_PROGRESS))
# When its last line ends, a batch goes from a key of this table to that key's value.
FINAL_STATUS = {
    BatchStatus.IN_PROGRESS: BatchStatus.COMPLETED,
    BatchStatus.CANCELLING: BatchStatus.CANCELLED,
    BatchStatus.FINALIZING: BatchStatus.EXPIRED,
}


def lock_unvalidated(connection: sa.Connection, batch_id: str) -> BatchRow | None:
    """Lock the batch for `start` or `fail`. Return None if either has been applied already."""
    query = sa.select(batches).where(batches.c.id == batch_id, UNVALIDATED)
    return connection.execute(query.with_for_update()).first()


def start(connection: sa.Connection, batch: BatchRow) -> None:
    """Mark the batch's file as valid, which lets its lines run unless it has been cancelled."""
    models = connection.scalars(sa.select(sub_batches.c.model).filter_by(batch_id=batch.id)).all()
    update = batches.update().filter_by(id=batch.id)
    update = update.values(validated_at=now(), model=models[0] if len(models) == 1 else None)
    update = update.values(waiting_since=now(), paused_at=now() if batch.paused else None)
    if batch.status == BatchStatus.VALIDATING:
        update = update.values(status=BatchStatus.IN_PROGRESS, due_at=batch.expires_at)
    connection.execute(update)


def fail(connection: sa.Connection, batch: BatchRow, errors: list[Json]) -> WebhookEvent:
    """End a batch whose file is invalid.

    Its `due_at` stays set, so that a background task erases the lines that were already stored.
    """
    return _end(connection, batch, BatchStatus.FAILED, errors=errors)


def cancel(connection: sa.Connection, which: Condition) -> None:
    """Mark an open batch as cancelling, which stops dispatch. A task then cancels its lines."""
    update = batches.update().where(which, IS_OPEN)
    connection.execute(
        update.values(status=BatchStatus.CANCELLING, cancelling_at=now(), due_at=now())
    )


def expire_if_late(connection: sa.Connection, batch_id: str) -> None:
    """Move a running batch past its deadline to `finalizing`, where its remaining lines expire."""
    update = batches.update().filter_by(id=batch_id, status=BatchStatus.IN_PROGRESS)
    connection.execute(
        update.where(batches.c.expires_at <= now()).values(status=BatchStatus.FINALIZING)
    )


def finish_if_done(connection: sa.Connection, batch_id: str) -> WebhookEvent | None:
    """End a validated batch if all its lines have ended, and create its output files."""
    done = sa.select(batches).where(
        batches.c.id == batch_id,
        batches.c.validated_at.is_not(None),
        batches.c.finished_at.is_(None),
        batches.c.total == batches.c.completed + batches.c.failed,
    )
    if (batch := connection.execute(done.with_for_update()).first()) is None:
        return None
    return _end(
        connection,
        batch,
        FINAL_STATUS[batch.status],
        due_at=None,
        output_file_id=_add_file(connection, batch, "output", batch.output_bytes),
        error_file_id=_add_file(connection, batch, "error", batch.error_bytes),
    )


def _end(
    connection: sa.Connection, batch: BatchRow, status: BatchStatus, **values: object
) -> WebhookEvent:
    update = batches.update().filter_by(id=batch.id)
    connection.execute(update.values(status=status, finished_at=now(), **values))
    if batch.pin_weights:
        carry_pins_back(connection, batch.id)
    connection.execute(sub_batches.delete().filter_by(batch_id=batch.id))
    return WebhookEvent(batch.tenant, f"batch.{status}", batch.id, batch.webhook_url)


def _add_file(connection: sa.Connection, batch: BatchRow, name: str, size: int) -> str | None:
    if not size:
        return None
    insert = files.insert().values(
        id=(file_id := new_id(FILE.prefix)),
        tenant=batch.tenant,
        created_at=now(),
        expires_at=now() + batch.output_seconds if batch.output_seconds else None,
        filename=f"{batch.id}_{name}.jsonl",
        size=size,
        batch_id=batch.id,
        is_errors=name == "error",
    )
    connection.execute(insert)
    return file_id
