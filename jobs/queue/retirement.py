"""Retires a model. It takes no new jobs from then on, and is forgotten once its work has gone.

A job may be accepted at the very moment at which its model is retired. So the model's workers stay
for as long as it has any work, and `jobs/dispatch/moving.py` keeps moving or cancelling what comes.
"""

from collections import defaultdict
from dataclasses import dataclass

import sqlalchemy as sa

from jobs.db.database import Database, now
from jobs.db.tables.batches import UNVALIDATED, batches, sub_batches
from jobs.db.tables.fleet import models, routes
from jobs.db.tables.jobs import ALL_DISPATCHED, ALL_RUNNING, SINGLE, WAITING_SINGLE, jobs
from jobs.messaging.signals import BacklogChanged, SignalBus
from jobs.model.errors import Refusal

# This is ample time for a submission that found the model in the catalog to commit its job.
SETTLE_SECONDS = 5

# Every change to the routes and every retirement takes this lock, so that they happen one by one.
LOCK_MODELS = sa.select(models).order_by(models.c.name).with_for_update()

_SINGLES = [WAITING_SINGLE, ALL_DISPATCHED & SINGLE, ALL_RUNNING & SINGLE]
# One statement counts every state, so a job that changes its state meanwhile is counted once.
COUNT_UNFINISHED = sa.union_all(
    sa.select(sub_batches.c.model, sa.literal(0), sa.func.sum(sub_batches.c.lines), sa.func.count())
    .where(sub_batches.c.lines > 0)
    .group_by(sub_batches.c.model),
    *(
        sa.select(jobs.c.model, sa.func.count(), sa.literal(0), sa.literal(0))
        .where(state)
        .group_by(jobs.c.model)
        for state in _SINGLES
    ),
)
_MAY_HAVE_WORK = sa.or_(
    sa.exists().where(sub_batches.c.model == models.c.name, sub_batches.c.lines > 0),
    *(sa.exists().where(state, jobs.c.model == models.c.name) for state in _SINGLES),
    # A file that is still being read may name the model. `due_at` lets the query use an index.
    sa.exists().where(
        batches.c.due_at.is_not(None), UNVALIDATED, batches.c.created_at <= models.c.retired_at
    ),
)
RETIRED = sa.select(*models.c["name", "successor", "cancels_work"]).where(
    models.c.retired_at.is_not(None)
)
IS_FINISHED = (models.c.retired_at < now() - SETTLE_SECONDS) & ~_MAY_HAVE_WORK


@dataclass
class UnfinishedWork:
    """One model's waiting and running work, including what is paused."""

    jobs: int = 0
    lines: int = 0
    batches: int = 0

    @property
    def total(self) -> int:
        return self.jobs + self.lines


def count_unfinished(connection: sa.Connection) -> dict[str, UnfinishedWork]:
    """Return the work of each model that has any. This reads an index of all waiting jobs."""
    found: dict[str, UnfinishedWork] = defaultdict(UnfinishedWork)
    for model, num_jobs, num_lines, num_batches in connection.execute(COUNT_UNFINISHED):
        found[model].jobs += int(num_jobs)
        found[model].lines += int(num_lines)
        found[model].batches += int(num_batches)
    return dict(found)


def has_retired(database: Database, model: str) -> bool:
    """Say whether the model is retired and has no work left, so that its workers may unload it."""
    with database.read() as connection:
        if model not in connection.scalars(RETIRED).all():
            return False
        return bool(connection.scalar(sa.select(IS_FINISHED).where(models.c.name == model)))


def retire(
    database: Database, signals: SignalBus, name: str, *, successor: str | None, cancel: bool
) -> None:
    """Retire a model, or raise Refusal. Its waiting work moves to `successor`, or is cancelled."""
    if successor is not None and cancel:
        raise Refusal("Give move_to or cancel, not both.", code="invalid_value", param="cancel")
    with database.write() as connection:
        known = {row.name: row for row in connection.execute(LOCK_MODELS)}
        work = count_unfinished(connection).get(name)
        _refuse_if_routed(connection, name, is_model=name in known or work is not None)
        if successor is not None:
            others = {n: row.kind for n, row in known.items() if n != name and not row.retired_at}
            _check_successor(successor, others, known[name].kind if name in known else None)
        elif work and not cancel:
            raise _has_work(name, work)
        state = {"retired_at": now(), "successor": successor, "cancels_work": cancel}
        insert = database.insert(models).values(name=name, created_at=now(), **state)
        connection.execute(insert.on_conflict_do_update(index_elements=["name"], set_=state))
    signals.send(BacklogChanged())


def _refuse_if_routed(connection: sa.Connection, name: str, *, is_model: bool) -> None:
    shares_by_route = dict(connection.execute(sa.select(routes.c.name, routes.c.shares)).all())
    if not is_model:
        message = "There is no such model."
        if name in shares_by_route:
            message = (
                f"{name} is a route, not a model. Remove it with `headrace models route --remove`."
            )
        raise Refusal(message, code="model_not_found", param="model", status=404)
    for route, shares in shares_by_route.items():
        if name in shares:
            message = f"The route {route} sends jobs to {name}. Give that route other shares first."
            raise Refusal(message, code="model_in_route", status=409)


def _check_successor(successor: str, kinds: dict[str, str | None], needed: str | None) -> None:
    if successor not in kinds:
        message = f"move_to should be another model, and {successor[:200]!r} is not one."
        raise Refusal(message, code="model_not_found", param="move_to", status=404)
    if needed and kinds[successor] not in (None, needed):
        message = f"move_to should be a model of the kind {needed}, and {successor} is not."
        raise Refusal(message, code="invalid_value", param="move_to")


def _has_work(name: str, work: UnfinishedWork) -> Refusal:
    counts = [_counted(work.jobs, "job", "jobs")] if work.jobs else []
    if work.lines:
        lines = _counted(work.lines, "line", "lines")
        counts.append(f"{lines} in {_counted(work.batches, 'batch', 'batches')}")
    return Refusal(
        f"{name} still has {' and '.join(counts)} to finish. Wait for that work, move it to "
        "another model (--move-to, or move_to in the API), or cancel it (--cancel, or cancel).",
        code="model_has_work",
        status=409,
    )


def _counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"
