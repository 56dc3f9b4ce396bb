"""Releases a batch's lines to the queues, a few at a time.

Until then a line has no priority and is in no queue. So a million of them cost the dispatcher
nothing, and one change to the batch's row stops them all.
"""

from collections import defaultdict
from typing import NamedTuple

import sqlalchemy as sa

from jobs.batches.batch import BatchStatus, line_number
from jobs.batches.tables import batches, feeds, lines_of
from jobs.broker import Queue
from jobs.database import Database, now
from jobs.job import Priority
from jobs.tables import QUEUED, jobs

OPEN_FEEDS = (
    sa.select(feeds.c.model, batches.c.priority, feeds.c.batch_id, feeds.c.last_line)
    .join(batches, batches.c.id == feeds.c.batch_id)
    .where(batches.c.status == BatchStatus.IN_PROGRESS)
    .where(batches.c.expires_at.is_(None) | (batches.c.expires_at > now()))
    .order_by(feeds.c.batch_id)
)


class Feed(NamedTuple):
    queue: Queue
    batch_id: str
    last_line: int


class Feeds:
    def __init__(self, database: Database) -> None:
        self._database = database

    def open(self) -> defaultdict[Queue, list[Feed]]:
        found = defaultdict(list)
        with self._database.read() as connection:
            for model, priority, batch_id, last_line in connection.execute(OPEN_FEEDS):
                queue = Queue(model, Priority(priority))
                found[queue].append(Feed(queue, batch_id, last_line))
        return found

    def release(self, feed: Feed, limit: int) -> list[str]:
        """Marks the next lines as being on the broker."""
        model, priority = feed.queue
        held = sa.select(jobs.c.id).where(
            lines_of(feed.batch_id, feed.last_line),
            QUEUED,
            jobs.c.priority.is_(None),
            jobs.c.model == model,
        )
        held = held.order_by(jobs.c.id).limit(limit).with_for_update().correlate(None)
        update = jobs.update().where(jobs.c.id.in_(held)).returning(jobs.c.id)
        this = (feeds.c.batch_id == feed.batch_id) & (feeds.c.model == model)
        with self._database.write() as connection:
            released = connection.scalars(
                update.values(priority=priority.value, dispatched_at=now())
            )
            job_ids = sorted(released)
            if len(job_ids) < limit:
                connection.execute(feeds.delete().where(this))
            else:
                last_line = line_number(job_ids[-1])
                connection.execute(feeds.update().where(this).values(last_line=last_line))
        return job_ids
