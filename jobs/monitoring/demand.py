"""Counts each queue's work and when it is due, for the snapshot, the autoscaler and `--max-loaded`.

The cost grows with the number of waiting jobs outside batches, because each is read.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import sqlalchemy as sa

from jobs.batches.sub_batches import SubBatch, runnable_sub_batches
from jobs.db.bulk import in_list
from jobs.db.database import Database, read_clock
from jobs.db.tables.batches import batches
from jobs.db.tables.fleet import ALIVE, workers
from jobs.db.tables.jobs import ALL_DISPATCHED, ALL_RUNNING, IN_LANE, LOAD, WAITING_SINGLE, jobs
from jobs.model.job import Priority
from jobs.policies.scaling import TARGETS, Demand
from jobs.policies.swapping import QueuedWork
from jobs.queue.pauses import paused_queues

# For autoscaling, a batch without a deadline is given one this many seconds from now.
NO_DEADLINE_SECONDS = 86_400

_QUEUE = jobs.c.model, jobs.c.priority
# Ids sort by creation time, so the lowest and highest ids are the oldest and newest jobs. Ids are
# used because the index `jobs_waiting` holds `id` but not `created_at`.
_ARRIVALS = sa.func.min(jobs.c.id), sa.func.max(jobs.c.id)
_DEADLINES = sa.func.min(jobs.c.expires_at), sa.func.max(jobs.c.expires_at)
WAITING = sa.select(*_QUEUE, *LOAD, *_ARRIVALS).where(WAITING_SINGLE).group_by(*_QUEUE)
EXPIRING = (
    sa.select(*_QUEUE, LOAD[1], *_DEADLINES)
    .where(WAITING_SINGLE, jobs.c.expires_at.is_not(None))
    .group_by(*_QUEUE)
)
_RUNNING, _DISPATCHED = (
    sa.select(
        *_QUEUE,
        jobs.c.batch_id,
        sa.literal(state is ALL_RUNNING),
        *LOAD,
        sa.func.min(jobs.c.created_at),
        sa.func.max(jobs.c.created_at),
    )
    .where(state)
    .group_by(*_QUEUE, jobs.c.batch_id)
    for state in (ALL_RUNNING, ALL_DISPATCHED)
)
IN_FLIGHT = sa.union_all(_RUNNING, _DISPATCHED)
BATCH_PRIORITIES = sa.select(batches.c.id, batches.c.priority).where(in_list(batches.c.id, "ids"))
CREATED_AT = sa.select(jobs.c.created_at).where(jobs.c.id == sa.bindparam("id"))
RATES = (
    sa.select(workers.c.model, sa.func.max(workers.c.rate)).where(ALIVE).group_by(workers.c.model)
)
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
    oldest_seconds: float = 0  # This is the age of the oldest waiting job.
    oldest_in_flight: float = 0  # This is the age of the oldest dispatched or running job.
    deadline: float = math.inf  # The soonest job or batch expires in this many seconds.
    single_tokens: float = 0  # These are the tokens of waiting and running jobs outside batches.
    demands: list[Demand] = field(default_factory=list)

    def add_waiting(self, count: float, tokens: float, age: float) -> None:
        self.waiting, self.waiting_tokens = self.waiting + count, self.waiting_tokens + tokens
        self.oldest_seconds = max(self.oldest_seconds, age)


DemandByQueue = dict[tuple[str, Priority], QueueDemand]
Targets = Mapping[Priority, float]


def count_demand(connection: sa.Connection, now: float, targets: Targets) -> DemandByQueue:
    found: DemandByQueue = defaultdict(QueueDemand)
    # The order matters, because each step reads or corrects what the one before it has counted.
    _add_waiting_jobs(found, connection, now, targets)
    _add_unfinished_lines(found, connection, now, targets)
    _add_in_flight(found, connection, now, targets)
    return found


def read_waiting_work(database: Database) -> dict[str, dict[Priority, QueuedWork]]:
    """Return each model's work that could start if the model were loaded, as a `defaultdict`."""
    with database.read() as connection:
        demand = count_demand(connection, read_clock(connection), TARGETS)
        paused, rates = paused_queues(connection), dict(connection.execute(RATES).all())
    found: dict[str, dict[Priority, QueuedWork]] = defaultdict(dict)
    for (model, priority), queue in demand.items():
        if queue.waiting >= 1 and (model, priority) not in paused:
            seconds = queue.waiting_tokens / rates[model] if rates.get(model) else 0
            found[model][priority] = QueuedWork(
                queue.oldest_seconds, queue.deadline, seconds, queue.oldest_in_flight
            )
    return found


def _add_waiting_jobs(
    found: DemandByQueue, connection: sa.Connection, now: float, targets: Targets
) -> None:
    expiring = {(model, p): rest for model, p, *rest in connection.execute(EXPIRING)}
    for model, priority, count, tokens, *ids in connection.execute(WAITING).all():
        backlog = found[model, Priority(priority)]
        ages = [now - (connection.scalar(CREATED_AT, {"id": each}) or now) for each in ids]
        backlog.add_waiting(count, tokens, ages[0])
        backlog.single_tokens += tokens
        due = [targets[priority] - age for age in ages]
        if (model, priority) in expiring:
            expiring_tokens, *deadlines = expiring[model, priority]
            backlog.deadline = deadlines[0] - now
            sooner = (min(each, at - now) for each, at in zip(due, deadlines, strict=True))
            backlog.demands.append(Demand(expiring_tokens, *sooner))
            tokens = max(0, tokens - expiring_tokens)
        backlog.demands.append(Demand(tokens, *due))


def _add_unfinished_lines(
    found: DemandByQueue, connection: sa.Connection, now: float, targets: Targets
) -> None:
    for sub_batch in runnable_sub_batches(connection):
        backlog, left = found[sub_batch.lane.model, sub_batch.lane.priority], sub_batch.unfinished
        if left.jobs:
            due_at = sub_batch.expires_at or now + NO_DEADLINE_SECONDS
            if backlog.single_tokens and (since := _blocking_since(connection, sub_batch)):
                due_at = min(due_at, since + targets[sub_batch.lane.priority])
            backlog.deadline = min(backlog.deadline, (sub_batch.expires_at or math.inf) - now)
            backlog.add_waiting(left.jobs, left.tokens, now - sub_batch.created_at)
            backlog.demands.append(Demand(left.tokens, due_at - now, due_at - now))


def _add_in_flight(
    found: DemandByQueue, connection: sa.Connection, now: float, targets: Targets
) -> None:
    in_flight = connection.execute(IN_FLIGHT).all()
    batch_ids = [row.batch_id for row in in_flight if row.batch_id]
    of_batch = {
        row.id: row.priority for row in connection.execute(BATCH_PRIORITIES, {"ids": batch_ids})
    }
    for model, priority, batch_id, is_running, count, tokens, *times in in_flight:
        # A batch may have ended and been erased since its lines were counted.
        priority = of_batch.get(batch_id, Priority.LOW) if batch_id else priority
        backlog = found[model, Priority(priority)]
        backlog.running += count * is_running
        backlog.oldest_in_flight = max(backlog.oldest_in_flight, now - times[0])
        if not batch_id:
            backlog.single_tokens += tokens
            backlog.demands.append(Demand(tokens, *(at + targets[priority] - now for at in times)))
            if not is_running:
                backlog.add_waiting(count, tokens, now - times[0])
        elif is_running:
            # A running line was counted as waiting, among its batch's unfinished lines.
            backlog.add_waiting(-count, -tokens, 0)


def _blocking_since(connection: sa.Connection, sub_batch: SubBatch) -> float | None:
    """Return the creation time of the first non-batch job that waits behind these batch lines.

    Only jobs of the same tenant, model and priority count. Return None if there is no such job.
    """
    since: float | None = connection.scalar(
        NEXT_BEHIND, sub_batch.lane.as_parameters() | {"place": sub_batch.place}
    )
    return since
