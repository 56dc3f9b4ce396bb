"""Releases a batch's lines to the queues, a few at a time.

Until then a line has no priority and is in no queue. So a million of them cost the dispatcher
nothing, and one change to the batch's row stops them all.
"""

from collections import defaultdict
from typing import NamedTuple

import sqlalchemy as sa

from jobs.batches.batch import BatchStatus, line_id, line_number
from jobs.batches.tables import LAST_LINE, batches, feeds
from jobs.broker import Message, Queue
from jobs.bulk import BulkUpdate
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
HELD_LINES = (
    sa.select(jobs.c.id)
    .where(jobs.c.id > sa.bindparam("after"), jobs.c.id <= sa.bindparam("through"))
    .where(QUEUED, jobs.c.priority.is_(None), jobs.c.model == sa.bindparam("model"))
    .order_by(jobs.c.id)
    .limit(sa.bindparam("limit"))
)
RELEASE = BulkUpdate(
    jobs.update().where(QUEUED).values(dispatched_at=now()), "priority", "message_id"
)
_THIS = (feeds.c.batch_id == sa.bindparam("of_batch")) & (feeds.c.model == sa.bindparam("of_model"))
ADVANCE_FEED, CLOSE_FEED = feeds.update().where(_THIS), feeds.delete().where(_THIS)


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

    def release(self, feed: Feed, limit: int, group: int) -> list[Message]:
        """Marks the next lines as being on the broker."""
        (model, priority), batch_id = feed.queue, feed.batch_id
        first, last = line_id(batch_id, feed.last_line), line_id(batch_id, LAST_LINE)
        wanted = {"after": first, "through": last, "model": model, "limit": limit}
        this = {"of_batch": batch_id, "of_model": model}
        with self._database.write() as connection:
            job_ids = list(connection.scalars(HELD_LINES, wanted))
            messages = [job_ids[start : start + group] for start in range(0, len(job_ids), group)]
            if rows := [(i, priority.value, ids[0]) for ids in messages for i in ids]:
                RELEASE.run(connection, rows)
            if len(job_ids) < limit:
                connection.execute(CLOSE_FEED, this)
            else:
                connection.execute(ADVANCE_FEED, this | {"last_line": line_number(job_ids[-1])})
        return messages
