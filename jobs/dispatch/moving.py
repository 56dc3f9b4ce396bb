"""Moves waiting work to another model, for a batch that was moved or a model that was retired.

Those requests only store what is wanted, since a model may have millions of lines. The dispatcher
then moves a few at each repair, including any that are requeued or accepted later.
"""

import time
from collections.abc import Iterator

import sqlalchemy as sa

from jobs.batches import lifecycle
from jobs.batches.line_moves import LINES, LOCK_BATCH, move_lines
from jobs.db.database import Database, Row
from jobs.db.groups import first_keys
from jobs.db.records import Condition
from jobs.db.tables.batches import batches, sub_batches
from jobs.db.tables.fleet import models, pauses, workers
from jobs.db.tables.jobs import (
    ALL_DISPATCHED,
    QUEUED,
    SINGLE,
    WAITING_LINE,
    WAITING_SINGLE,
    jobs,
    skip_locked,
)
from jobs.messaging.signals import BacklogChanged, SignalBus, TasksDue
from jobs.queue.finish import finish_transaction
from jobs.queue.retirement import IS_FINISHED, RETIRED
from jobs.queue.store import CANCELLED

JOBS_AT_ONCE = 500
# Dispatch waits while work is moved, so each repair spends only about this long on it.
SLICE_SECONDS = 0.1

MOVING = sa.select(*sub_batches.c["batch_id", "model", "moving_to", "pin", "lines"]).where(
    sub_batches.c.moving_to.is_not(None)
)
# A batch's lines can be moved or cancelled only once its whole file has been found valid.
VALIDATED_ON_MODEL = (
    sa.select(batches.c.id, batches.c.model)
    .join(sub_batches, batches.c.id == sub_batches.c.batch_id)
    .where(sub_batches.c.model == sa.bindparam("name"), sub_batches.c.lines > 0)
    .where(sub_batches.c.moving_to.is_(None), batches.c.validated_at.is_not(None))
)
FORGET = (
    models.delete()
    .where(IS_FINISHED, ~sa.exists().where(workers.c.model == models.c.name))
    .returning(models.c.name)
)


class Mover:
    def __init__(self, database: Database, signals: SignalBus) -> None:
        self._database = database
        self._signals = signals

    def run(self) -> bool:
        """Move or cancel some work, and say whether there was any."""
        deadline, has_moved = time.monotonic() + SLICE_SECONDS, False
        for _ in self._steps():
            has_moved = True
            if time.monotonic() > deadline:
                break
        if has_moved:
            self._signals.send(BacklogChanged())
        return has_moved

    def _steps(self) -> Iterator[None]:
        with self._database.read() as connection:
            retired = connection.execute(RETIRED).all()
        for model in retired:
            if model.successor or model.cancels_work:
                yield from self._clear_model(model.name, model.successor)
        if retired:
            with self._database.write() as connection:
                names = connection.scalars(FORGET).all()
                connection.execute(pauses.delete().where(pauses.c.model.in_(names)))
        with self._database.read() as connection:
            moving = connection.execute(MOVING).all()
        for part in moving:
            while part.lines and self._move_lines(part):
                yield
        # A line that runs on a fallback model may yet return to any of its batch's models.
        for batch_id in {p.batch_id for p in moving} - {p.batch_id for p in moving if p.lines}:
            self._end_move(batch_id)

    def _clear_model(self, name: str, successor: str | None) -> Iterator[None]:
        """Move a retired model's waiting work to its successor, or cancel it if there is none."""
        with self._database.read() as connection:
            affected = connection.execute(VALIDATED_ON_MODEL, {"name": name}).all()
        for batch_id, only_model in affected:
            if successor:
                self._begin_move(batch_id, name, successor)
            elif only_model == name:
                with self._database.write() as connection:
                    lifecycle.cancel(connection, batches.c.id == batch_id)
                self._signals.send(TasksDue())
            else:
                for state in (WAITING_LINE, ALL_DISPATCHED):
                    while self._cancel(state & _lines_of(batch_id, name)):
                        yield
        for state in (WAITING_SINGLE, ALL_DISPATCHED & SINGLE):
            which = state & (jobs.c.model == name)
            while self._move_jobs(which, successor) if successor else self._cancel(which):
                yield

    def _begin_move(self, batch_id: str, name: str, successor: str) -> None:
        renamed = {
            column.name: sa.case((column == name, successor), else_=column)
            for column in batches.c["model", "model_override", "default_model"]
        }
        part = sub_batches.update().filter_by(batch_id=batch_id, model=name, moving_to=None)
        with self._database.write() as connection:
            connection.execute(batches.update().filter_by(id=batch_id).values(renamed))
            connection.execute(part.values(moving_to=successor))

    def _move_lines(self, part: Row) -> bool:
        """Move one group of a sub-batch's waiting lines. The dispatcher recalls the others."""
        own = sub_batches.c.batch_id == part.batch_id
        with self._database.write() as connection:
            which = WAITING_LINE & _lines_of(part.batch_id, part.model)
            job_ids = first_keys(connection, jobs.c.id, which, JOBS_AT_ONCE)
            locked = LINES.where(jobs.c.id.in_(job_ids), QUEUED).with_for_update(skip_locked=True)
            if not (lines := connection.execute(locked).all()):
                return False
            # A client may have changed the target or the pin since `part` was read.
            connection.execute(LOCK_BATCH, {"id": part.batch_id})
            latest = connection.execute(MOVING.where(own).filter_by(model=part.model)).first()
            if latest is None:
                return False
            move_lines(connection, lines, latest.moving_to, for_good=True)
            target = sub_batches.update().where(own).filter_by(model=latest.moving_to, pin=None)
            connection.execute(target.values(pin=latest.pin))
        return True

    def _end_move(self, batch_id: str) -> None:
        emptied = sub_batches.update().filter_by(batch_id=batch_id, lines=0)
        with self._database.write() as connection:
            connection.execute(LOCK_BATCH, {"id": batch_id})
            connection.execute(emptied.values(moving_to=None))

    def _move_jobs(self, which: Condition, target: str) -> bool:
        with self._database.write() as connection:
            job_ids = first_keys(connection, jobs.c.id, which, JOBS_AT_ONCE)
            update = jobs.update().where(skip_locked(QUEUED & jobs.c.id.in_(job_ids)))
            return bool(
                connection.execute(update.values(model=target, dispatched_at=None)).rowcount
            )

    def _cancel(self, which: Condition) -> bool:
        with finish_transaction(self._database, self._signals) as transaction:
            job_ids = first_keys(transaction.connection, jobs.c.id, which, JOBS_AT_ONCE)
            return bool(transaction.end_matching(skip_locked(jobs.c.id.in_(job_ids)), CANCELLED))


def _lines_of(batch_id: str, model: str) -> Condition:
    return (jobs.c.batch_id == batch_id) & (jobs.c.model == model)
