"""Queues from which no job starts. They go on accepting, and what runs is left to end."""

import sqlalchemy as sa
from pydantic import Field

from jobs.database import Database
from jobs.job import Priority, PriorityName
from jobs.schema import Schema
from jobs.signals import Signals, Topic
from jobs.tables import jobs, pauses

PAUSED = sa.select(pauses.c.model, pauses.c.priority)
# For a single job. The dispatcher takes back the lines of a batch.
IS_PAUSED = sa.exists().where(pauses.c.model == jobs.c.model, pauses.c.priority == jobs.c.priority)


class QueueChoice(Schema):
    model: str | None = None
    priority: PriorityName | None = Field(None, description="All three, if left out.")

    @property
    def priorities(self) -> list[Priority]:
        return [Priority.named(self.priority)] if self.priority else list(Priority)


def paused_queues(connection: sa.Connection) -> set[tuple[str, Priority]]:
    return {(model, Priority(priority)) for model, priority in connection.execute(PAUSED)}


def set_paused(
    database: Database, signals: Signals, model: str, priorities: list[Priority], *, paused: bool
) -> None:
    with database.write() as connection:
        for priority in priorities:
            queue = {"model": model, "priority": priority.value}
            pause = database.insert(pauses).values(queue).on_conflict_do_nothing()
            connection.execute(pause if paused else pauses.delete().filter_by(**queue))
    signals.send(Topic.BACKLOG)
