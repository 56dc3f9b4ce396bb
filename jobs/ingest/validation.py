"""Ends a batch's validation: checks for duplicate `custom_id`s, then starts or fails the batch."""

import sqlalchemy as sa

from jobs.batches import lifecycle
from jobs.batches.output import search_timeout
from jobs.db.database import Database
from jobs.db.tables.batches import lines_of
from jobs.db.tables.jobs import jobs
from jobs.ingest.parser import EMPTY, ValidationFailure, duplicate_custom_id
from jobs.messaging.signals import BacklogChanged, SignalBus
from jobs.model.batch import line_number
from jobs.model.limits import Limits
from jobs.queue.finish import finish_transaction


def finish_validation(
    database: Database, signals: SignalBus, limits: Limits, batch_id: str
) -> None:
    duplicates = _duplicate_custom_ids(database, batch_id, limits.max_validation_errors)
    with finish_transaction(database, signals) as transaction:
        if (batch := lifecycle.lock_unvalidated(transaction.connection, batch_id)) is None:
            return
        errors = [*batch.errors, *(failure.as_json() for failure in duplicates)]
        if errors or not batch.total:
            errors.sort(key=lambda error: error["line"] or 0)
            errors = errors[: limits.max_validation_errors] or [EMPTY.as_json()]
            transaction.fail_batch(batch, errors)
            return
        transaction.start_batch(batch)
    signals.send(BacklogChanged())


def _duplicate_custom_ids(database: Database, batch_id: str, limit: int) -> list[ValidationFailure]:
    """Return failures for the first `limit` lines that repeat an earlier line's `custom_id`.

    The database finds them, because a set in this process's memory would grow with the file.
    """
    first = sa.func.min(jobs.c.id).over(partition_by=jobs.c.custom_id).label("first")
    lines = sa.select(jobs.c.id, jobs.c.custom_id, first).where(lines_of(batch_id)).subquery()
    query = sa.select(lines).where(lines.c.id != lines.c.first).order_by(lines.c.id).limit(limit)
    with database.read(search_timeout(database, batch_id)) as connection:
        rows = connection.execute(query).all()
    return [
        duplicate_custom_id(line_number(row.id), row.custom_id, line_number(row.first))
        for row in rows
    ]
