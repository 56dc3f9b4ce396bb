"""Counts each queue's work, and says when it is due. This reads every waiting single job."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import sqlalchemy as sa

from jobs.batches.sub_batches import SubBatch, runnable_sub_batches
from jobs.db.tables.batches import PRIORITY
from jobs.db.tables.jobs import DISPATCHED, IN_LANE, LOAD, RUNNING, SINGLE, WAITING_SINGLE, jobs
from jobs.model.job import Priority
from jobs.policies.scaling import Demand

NO_DEADLINE_SECONDS = 86_400  # a batch without one is always planned to take this long

_QUEUE = jobs.c.model, jobs.c.priority
_ARRIVALS = sa.func.min(jobs.c.id), sa.func.max(jobs.c.id)  # the index has ids, and not times
_DEADLINES = sa.func.min(jobs.c.expires_at), sa.func.max(jobs.c.expires_at)
WAITING = sa.select(*_QUEUE, *LOAD, *_ARRIVALS).where(WAITING_SINGLE).group_by(*_QUEUE)
EXPIRING = (
    sa.select(*_QUEUE, LOAD[1], *_DEADLINES)
    .where(WAITING_SINGLE, jobs.c.expires_at.is_not(None))
    .group_by(*_QUEUE)
)
_OWN = jobs.c.model, PRIORITY.label("priority"), SINGLE.label("is_single")
_ALL_RUNNING, _ALL_SENT = (
    sa.select(
        *_OWN, sa.literal(state is RUNNING).label("runs"), *jobs.c["tokens", "created_at"]
    ).where(state)
    for state in (RUNNING, DISPATCHED)
)
_FLYING = sa.union_all(_ALL_RUNNING, _ALL_SENT).subquery()
_KIND = _FLYING.c["model", "priority", "is_single", "runs"]
IN_FLIGHT = sa.select(
    *_KIND,
    sa.func.count(),
    sa.func.sum(_FLYING.c.tokens),
    sa.func.min(_FLYING.c.created_at),
    sa.func.max(_FLYING.c.created_at),
).group_by(*_KIND)
CREATED_AT = sa.select(jobs.c.created_at).where(jobs.c.id == sa.bindparam("id"))
NEXT_BEHIND = (
    sa.select(jobs.c.created_at)
    .where(WAITING_SINGLE, IN_LANE, jobs.c.place > sa.bindparam("place"))
    .order_by(jobs.c.place)
    .limit(1)
)


@dataclass
class QueueDemand:
    waiting: float = 0
    waiting_tokens: float = 0
    running: int = 0
    oldest: float = 0  # in seconds, of those that wait
    single_tokens: float = 0  # of single jobs that wait or run
    demands: list[Demand] = field(default_factory=list)

    def add_waiting(self, count: float, tokens: float, age: float) -> None:
        self.waiting, self.waiting_tokens = self.waiting + count, self.waiting_tokens + tokens
        self.oldest = max(self.oldest, age)


def count_backlogs(
    connection: sa.Connection, now: float, targets: Mapping[Priority, float]
) -> dict[tuple[str, Priority], QueueDemand]:
    found: dict[tuple[str, Priority], QueueDemand] = defaultdict(QueueDemand)
    expiring = {(model, p): rest for model, p, *rest in connection.execute(EXPIRING)}
    for model, priority, count, tokens, *ids in connection.execute(WAITING).all():
        backlog = found[model, Priority(priority)]
        ages = [now - (connection.scalar(CREATED_AT, {"id": each}) or now) for each in ids]
        backlog.add_waiting(count, tokens, ages[0])
        backlog.single_tokens += tokens
        due = [targets[priority] - age for age in ages]
        if (model, priority) in expiring:
            hurried, *deadlines = expiring[model, priority]
            sooner = (min(each, at - now) for each, at in zip(due, deadlines, strict=True))
            backlog.demands.append(Demand(hurried, *sooner))
            tokens = max(0, tokens - hurried)
        backlog.demands.append(Demand(tokens, *due))

    for sub_batch in runnable_sub_batches(connection):
        backlog, left = found[sub_batch.lane.model, sub_batch.lane.priority], sub_batch.unfinished
        if left.jobs:
            due_at = sub_batch.expires_at or now + NO_DEADLINE_SECONDS
            if backlog.single_tokens and (since := _holds_up_since(connection, sub_batch)):
                due_at = min(due_at, since + targets[sub_batch.lane.priority])
            backlog.add_waiting(left.jobs, left.tokens, now - sub_batch.created_at)
            backlog.demands.append(Demand(left.tokens, due_at - now, due_at - now))

    for model, priority, is_single, runs, count, tokens, *times in connection.execute(IN_FLIGHT):
        backlog = found[model, Priority(priority)]
        backlog.running += count * runs
        if is_single:
            backlog.single_tokens += tokens
            backlog.demands.append(Demand(tokens, *(at + targets[priority] - now for at in times)))
            if not runs:
                backlog.add_waiting(count, tokens, now - times[0])
        elif runs:  # its batch has counted it as unfinished
            backlog.add_waiting(-count, -tokens, 0)
    return found


def _holds_up_since(connection: sa.Connection, sub_batch: SubBatch) -> float | None:
    """When the next single job came that must wait for the whole feed."""
    since: float | None = connection.scalar(
        NEXT_BEHIND, sub_batch.lane.as_parameters() | {"place": sub_batch.place}
    )
    return since
