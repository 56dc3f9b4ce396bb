"""Moves waiting work to another model, for a batch that was moved or a model that was retired.

Those requests only store what is wanted, since a model may have millions of lines. The dispatcher
then moves a few at each repair, including any that are requeued or accepted later. Work that has
only fallen back to such a model belongs to another, and returns there instead.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping

import sqlalchemy as sa

from jobs.batches import lifecycle
from jobs.batches.line_moves import LINES, LOCK_BATCH, begin_move, move_lines
from jobs.batches.pins import carry_pin
from jobs.db.database import Database, Row
from jobs.db.groups import first_keys
from jobs.db.records import Condition
from jobs.db.tables.batches import batches, sub_batches
from jobs.db.tables.jobs import (
    ALL_DISPATCHED,
    DUPLICATE,
    QUEUED,
    SINGLE,
    SPILLED,
    WAITING_LINE,
    WAITING_SINGLE,
    jobs,
    skip_locked,
)
from jobs.messaging.signals import BacklogChanged, SignalBus, TasksDue
from jobs.policies.fallback import Fallback
from jobs.queue.finish import finish_transaction
from jobs.queue.fleet import Fleet, heirs_of
from jobs.queue.retirement import TO_CLEAR
from jobs.queue.store import CANCELLED

JOBS_AT_ONCE = 500
# Dispatch waits while work is moved, so each repair spends only about this long on it.
SLICE_SECONDS = 0.1

MOVING = sa.select(*sub_batches.c["batch_id", "model", "moving_to"]).where(
    sub_batches.c.moving_to.is_not(None), sub_batches.c.lines > 0
)
# A batch's lines can be moved or cancelled only once its whole file has been found valid.
VALIDATED_ON_MODEL = (
    sa.select(batches.c.id, batches.c.model)
    .join(sub_batches, batches.c.id == sub_batches.c.batch_id)
    .where(sub_batches.c.model == sa.bindparam("name"), sub_batches.c.lines > 0)
    .where(sub_batches.c.moving_to.is_(None), batches.c.validated_at.is_not(None))
)


class Mover:
    """Carries out moves. Its generators yield after each group of jobs, where `run` may stop."""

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
            retired = connection.execute(TO_CLEAR).all()
        for name, successor in retired:
            yield from self._clear_batches(name, successor)
            yield from self._clear_single_jobs(name, successor)
        with self._database.read() as connection:
            moving = connection.execute(MOVING).all()
        for part in moving:
            while self._move_lines(part):
                yield

    def _clear_batches(self, name: str, successor: str | None) -> Iterator[None]:
        """Start moving a retired model's lines to its successor, or cancel them if it has none."""
        with self._database.read() as connection:
            affected = connection.execute(VALIDATED_ON_MODEL, {"name": name}).all()
        for batch_id, only_model in affected:
            if successor or only_model not in (None, name):
                self._hand_over(batch_id, name, successor)
            elif only_model == name:
                with self._database.write() as connection:
                    lifecycle.cancel(connection, batches.c.id == batch_id)
                self._signals.send(TasksDue())
            else:
                for state in (WAITING_LINE, ALL_DISPATCHED):
                    while self._cancel(self._first_ids(state & _own_lines(batch_id, name))):
                        yield

    def _hand_over(self, batch_id: str, name: str, successor: str | None) -> None:
        lock = LOCK_BATCH.with_only_columns(batches.c.model)
        with self._database.write() as connection:
            only_model = connection.scalar(lock, {"id": batch_id})
            # The lines of a batch that belongs to another model have only spilled to this one.
            if target := successor if only_model in (None, name) else only_model:
                update = batches.update().filter_by(id=batch_id, model=name)
                connection.execute(update.values(model=target))
                is_leaving = (sub_batches.c.model == name) & sub_batches.c.moving_to.is_(None)
                begin_move(connection, batch_id, is_leaving, target)

    def _move_lines(self, part: Row) -> bool:
        """Move one group of a sub-batch's waiting lines. The dispatcher recalls the others."""
        own = _own_lines(part.batch_id, part.model)
        if not (job_ids := self._first_ids(WAITING_LINE & own) or self._first_ids(DUPLICATE & own)):
            return False
        locked = LINES.where(jobs.c.id.in_(job_ids), QUEUED).with_for_update(skip_locked=True)
        with self._database.write() as connection:
            lines = connection.execute(locked).all()
            # A client may have moved the batch again since `part` was read.
            connection.execute(LOCK_BATCH, {"id": part.batch_id})
            query = MOVING.filter_by(batch_id=part.batch_id, model=part.model)
            if latest := connection.execute(query).first():
                move_lines(connection, lines, latest.moving_to, for_good=True)
                carry_pin(connection, part.batch_id, part.model, latest.moving_to)
        return bool(lines and latest)

    def _clear_single_jobs(self, name: str, successor: str | None) -> Iterator[None]:
        heirs = heirs_of(Fleet(self._database).models())
        for state in (WAITING_SINGLE, ALL_DISPATCHED & SINGLE):
            while job_ids := self._first_ids(state & (jobs.c.model == name)):
                by_target = self._by_target(job_ids, successor, heirs)
                cancelled = self._cancel(by_target.pop(None, []))
                moved = sum(self._move_jobs(ids, str(m)) for m, ids in by_target.items())
                if not (cancelled or moved):
                    break  # Other transactions have locked them.
                yield

    def _by_target(
        self, job_ids: list[str], successor: str | None, heirs: Mapping[str, str]
    ) -> dict[str | None, list[str]]:
        by_target = defaultdict(list)
        query = sa.select(jobs.c.id, jobs.c.fallback).where(jobs.c.id.in_(job_ids))
        with self._database.read() as connection:
            for job_id, fallback in connection.execute(query):
                own_model = fallback and Fallback(*fallback).models[0]
                by_target[heirs.get(own_model, successor)].append(job_id)
        return by_target

    def _first_ids(self, which: Condition) -> list[str]:
        with self._database.read() as connection:
            return first_keys(connection, jobs.c.id, which, JOBS_AT_ONCE)

    def _move_jobs(self, job_ids: list[str], target: str) -> int:
        update = jobs.update().where(skip_locked(QUEUED & jobs.c.id.in_(job_ids)))
        with self._database.write() as connection:
            return connection.execute(update.values(model=target, dispatched_at=None)).rowcount

    def _cancel(self, job_ids: list[str]) -> int:
        if not job_ids:
            return 0
        with finish_transaction(self._database, self._signals) as transaction:
            return transaction.end_matching(skip_locked(QUEUED & jobs.c.id.in_(job_ids)), CANCELLED)


def _own_lines(batch_id: str, model: str) -> Condition:
    return (jobs.c.batch_id == batch_id) & (jobs.c.model == model) & ~SPILLED
