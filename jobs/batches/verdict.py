"""Starts or fails a batch whose lines have all been read."""

import sqlalchemy as sa

from jobs.batches.batch import BatchStatus, line_number
from jobs.batches.lines import EMPTY, Fault, repeated
from jobs.batches.tables import UNJUDGED, batches, feeds, lines_of
from jobs.database import Database, now
from jobs.ending import ending_jobs
from jobs.job import Priority
from jobs.limits import Limits
from jobs.monitoring.journal import note_totals
from jobs.monitoring.totals import ENDED, Totals
from jobs.signals import Signals, Topic
from jobs.states import Status
from jobs.tables import jobs
from jobs.webhooks.outbox import Event


def conclude(database: Database, signals: Signals, limits: Limits, batch_id: str) -> None:
    repeats = _repeated_ids(database, batch_id, limits.max_validation_errors)
    this, its_feeds = batches.c.id == batch_id, feeds.c.batch_id == batch_id
    with ending_jobs(database, signals) as transaction:
        connection, update = transaction.connection, batches.update().where(this)
        batch = connection.execute(
            sa.select(batches).where(this, UNJUDGED).with_for_update()
        ).first()
        if batch is None:
            return
        errors = [*batch.errors, *(fault.as_json() for fault in repeats)]
        if errors or not batch.total:
            errors.sort(key=lambda error: error["line"] or 0)
            errors = errors[: limits.max_validation_errors] or [EMPTY.as_json()]
            connection.execute(
                update.values(status=BatchStatus.FAILED, finished_at=now(), errors=errors)
            )
            connection.execute(feeds.delete().where(its_feeds))
            transaction.ended_ids.append(batch_id)
            transaction.announce([Event(batch.tenant, "batch.failed", batch_id, batch.webhook_url)])
            return
        models = connection.scalars(sa.select(feeds.c.model).where(its_feeds)).all()
        update = update.values(validated_at=now(), model=models[0] if len(models) == 1 else None)
        if batch.status == BatchStatus.VALIDATING:  # else it has been cancelled meanwhile
            update = update.values(status=BatchStatus.IN_PROGRESS, due_at=batch.expires_at)
        connection.execute(update)
        if batch.failed:  # only now are the refused lines sure to stay
            refused = Totals()
            refused.count(ENDED, "", Priority(batch.priority).label, Status.FAILED, by=batch.failed)
            note_totals(connection, refused)
        transaction.finish_batch(batch_id)  # every line may have been refused
    signals.send(Topic.BACKLOG)


def _repeated_ids(database: Database, batch_id: str, limit: int) -> list[Fault]:
    """The database sorts on disk, where a set of our own would grow with the file."""
    first = sa.func.min(jobs.c.id).over(partition_by=jobs.c.custom_id).label("first")
    lines = sa.select(jobs.c.id, jobs.c.custom_id, first).where(lines_of(batch_id)).subquery()
    query = sa.select(lines).where(lines.c.id != lines.c.first).order_by(lines.c.id).limit(limit)
    with database.read() as connection:
        rows = connection.execute(query).all()
    return [repeated(line_number(row.id), row.custom_id, line_number(row.first)) for row in rows]
