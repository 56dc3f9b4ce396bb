"""Retires a model. It takes no new jobs from then on, and is forgotten once its work has gone.

A job may be accepted at the very moment at which its model is retired. So the model's workers stay
for as long as it has any work, and `jobs/dispatch/moving.py` keeps moving or cancelling what comes.
"""

from collections import defaultdict
from dataclasses import dataclass

import sqlalchemy as sa

from jobs.batches.pins import count_stranded
from jobs.db.database import Database, now
from jobs.db.tables.batches import INGESTING, batches, sub_batches
from jobs.db.tables.fleet import models, pauses, routes
from jobs.db.tables.jobs import ALL_DISPATCHED, ALL_RUNNING, SINGLE, SPILLED, WAITING_SINGLE, jobs
from jobs.messaging.signals import BacklogChanged, SignalBus
from jobs.model.catalog import ModelKind
from jobs.model.errors import Refusal

# This is ample time for a submission that found the model in the catalog to commit its job.
SETTLE_SECONDS = 5
# A worker that is loading, or cut off from the database, has this long to learn of a retirement.
# The model's row is deleted by the first retirement after that.
REMEMBERED_SECONDS = 7 * 86_400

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
_HAS_WORK = sa.or_(
    sa.exists().where(sub_batches.c.model == models.c.name, sub_batches.c.lines > 0),
    sa.exists().where(sub_batches.c.moving_to == models.c.name, sub_batches.c.lines > 0),
    *(sa.exists().where(state, jobs.c.model == models.c.name) for state in _SINGLES),
)
_IS_RETIRED = models.c.retired_at.is_not(None)
# A model whose work is to be cancelled has no successor.
TO_CLEAR = sa.select(models.c.name, models.c.successor).where(
    _IS_RETIRED, models.c.successor.is_not(None) | models.c.cancels_work, _HAS_WORK
)
# A file that is still being read may name the model.
_IS_FINISHED = ~_HAS_WORK & ~sa.exists().where(
    INGESTING, batches.c.created_at <= models.c.retired_at
)
HAS_RETIRED = sa.select(
    sa.exists().where(
        models.c.name == sa.bindparam("name"),
        models.c.retired_at < now() - SETTLE_SECONDS,
        _IS_FINISHED,
    )
)
FORGET = (
    models.delete()
    .where(models.c.retired_at < now() - REMEMBERED_SECONDS, _IS_FINISHED)
    .returning(models.c.name)
)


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
        return bool(connection.scalar(HAS_RETIRED, {"name": model}))


def retire(
    database: Database, signals: SignalBus, name: str, *, successor: str | None, cancel: bool
) -> int:
    """Retire a model, or raise Refusal. Its waiting work moves to `successor`, or is cancelled.

    Return the number of batches that will wait, because they are pinned to weights that the
    successor lacks.
    """
    if successor is not None and cancel:
        raise Refusal("Give move_to or cancel, not both.", code="invalid_value", param="cancel")
    with database.write() as connection:
        known = {row.name: row for row in connection.execute(LOCK_MODELS)}
        unfinished = count_unfinished(connection)
        _refuse_if_routed(connection, name, is_model=name in known or name in unfinished)
        if successor is not None:
            others = {n: row.kind for n, row in known.items() if n != name and not row.retired_at}
            kind = (name in known and known[name].kind) or _kind_needed(connection, name)
            _check_successor(successor, others, kind)
        elif not cancel:
            predecessors = [each for each, row in known.items() if row.successor == name]
            _refuse_if_it_has_work(connection, name, predecessors, unfinished)
        outcome = {"successor": successor, "cancels_work": cancel}
        connection.execute(models.update().filter_by(successor=name).values(outcome))
        state = outcome | {"retired_at": now()}
        insert = database.insert(models).values(name=name, created_at=now(), **state)
        connection.execute(insert.on_conflict_do_update(index_elements=["name"], set_=state))
        forgotten = connection.scalars(FORGET).all()
        connection.execute(pauses.delete().where(pauses.c.model.in_(forgotten)))
        pinned = count_stranded(connection, name, successor) if successor else 0
    signals.send(BacklogChanged())
    return pinned


def _kind_needed(connection: sa.Connection, name: str) -> str | None:
    """Tell a model's kind from its work, for a model that no worker has loaded."""
    of_lines = sa.select(batches.c.endpoint).join(
        sub_batches, batches.c.id == sub_batches.c.batch_id
    )
    for query in (
        of_lines.where(sub_batches.c.model == name, sub_batches.c.lines > 0),
        sa.select(jobs.c.endpoint).where(WAITING_SINGLE, jobs.c.model == name),
    ):
        if endpoint := connection.scalar(query.limit(1)):
            return ModelKind.needed_by(endpoint)
    return None


def _refuse_if_routed(connection: sa.Connection, name: str, *, is_model: bool) -> None:
    shares_by_route = dict(connection.execute(sa.select(routes.c.name, routes.c.shares)).all())
    if not is_model:
        message = f"There is no model {name[:200]!r}."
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


def _refuse_if_it_has_work(
    connection: sa.Connection,
    name: str,
    predecessors: list[str],
    unfinished: dict[str, UnfinishedWork],
) -> None:
    # The work of a model that was retired earlier may still be on its way to this one.
    names = [name, *predecessors]
    own = [unfinished[each] for each in names if each in unfinished]
    arriving = sa.select(sa.func.sum(sub_batches.c.lines)).where(
        sub_batches.c.moving_to == name, sub_batches.c.model.not_in(names)
    )
    # A line that has spilled to a fallback model may yet return.
    spilled = sa.select(sa.func.count()).where(SPILLED, jobs.c.fallback == name)
    num_spilled = sum(
        connection.scalar(spilled.where(s)) or 0 for s in (ALL_DISPATCHED, ALL_RUNNING)
    )
    chosen = sa.func.coalesce(batches.c.model_override, batches.c.default_model)
    unread = connection.execute(sa.select(chosen, batches.c.routed).where(INGESTING))
    lines = _counted(sum(work.lines for work in own), "line", "lines")
    counts = [
        _counted(sum(work.jobs for work in own), "job", "jobs"),
        lines and f"{lines} in {_counted(sum(work.batches for work in own), 'batch', 'batches')}",
        _counted(int(connection.scalar(arriving) or 0), "line on its way", "lines on their way"),
        _counted(num_spilled, "line on a fallback model", "lines on fallback models"),
        _counted(
            sum(routed.get(model, model) in names for model, routed in unread),
            "batch that is being validated",
            "batches that are being validated",
        ),
    ]
    if any(counts):
        raise Refusal(
            f"{name} still has {' and '.join(filter(None, counts))}. Wait for that work, "
            "move it to another model (--move-to, or move_to in the API), or cancel it (--cancel).",
            code="model_has_work",
            status=409,
        )


def _counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}" if count else ""
