"""Pauses and resumes a queue, which is the jobs of one model at one priority.

A paused queue starts no jobs. It still accepts new jobs, and its running jobs finish.
"""

import sqlalchemy as sa

from jobs.db.database import Database
from jobs.db.tables.fleet import pauses
from jobs.db.tables.jobs import jobs
from jobs.messaging.signals import BacklogChanged, SignalBus
from jobs.model.job import Priority

PAUSED = sa.select(pauses.c.model, pauses.c.priority)
# This condition never matches a batch line, whose `priority` column is null. The dispatcher stops a
# paused queue's lines instead, by marking them as not dispatched.
IS_PAUSED = sa.exists().where(pauses.c.model == jobs.c.model, pauses.c.priority == jobs.c.priority)


def paused_queues(connection: sa.Connection) -> set[tuple[str, Priority]]:
    return {(model, Priority(priority)) for model, priority in connection.execute(PAUSED)}


def set_paused(
    database: Database, signals: SignalBus, model: str, priorities: list[Priority], *, paused: bool
) -> None:
    with database.write() as connection:
        for priority in priorities:
            queue = {"model": model, "priority": priority.value}
            pause = database.insert(pauses).values(queue).on_conflict_do_nothing()
            connection.execute(pause if paused else pauses.delete().filter_by(**queue))
    signals.send(BacklogChanged())
