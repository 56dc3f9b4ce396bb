"""A batch's lines for one model.

A line has no priority and no deadline of its own. The dispatcher finds it through its batch, so one
change to the batch's row moves or stops a million.
"""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from jobs.batches.batch import BatchStatus
from jobs.batches.tables import batches, feeds
from jobs.database import now
from jobs.job import Priority
from jobs.policies.outlook import Lane, Load, Stretch

MAY_RUN = (
    (batches.c.status == BatchStatus.IN_PROGRESS)
    & ~batches.c.paused
    & (batches.c.expires_at.is_(None) | (batches.c.expires_at > now()))
)
OPEN_FEEDS = (
    sa.select(*feeds.c["batch_id", "model", "lines", "tokens"])
    .add_columns(*batches.c["priority", "tenant", "place", "created_at", "expires_at"])
    .join(batches, batches.c.id == feeds.c.batch_id)
    .where(MAY_RUN)
)
DEDUCT = (
    feeds.update()
    .where(feeds.c.batch_id == sa.bindparam("batch"), feeds.c.model == sa.bindparam("name"))
    .values({name: feeds.c[name] - sa.bindparam(f"ended_{name}") for name in ("lines", "tokens")})
)


class Feed(NamedTuple):
    batch_id: str
    lane: Lane
    place: float
    created_at: float
    expires_at: float | None
    unfinished: Load

    @property
    def stretch(self) -> Stretch:
        return Stretch(self.unfinished, self.place, self.place, self.batch_id, self.expires_at)


def deduct(connection: sa.Connection, batch_id: str, model: str, sizes: Sequence[int]) -> None:
    """Lines of these estimated tokens have ended. The caller has locked their batch."""
    ended = {"ended_lines": len(sizes), "ended_tokens": sum(sizes)}
    connection.execute(DEDUCT, {"batch": batch_id, "name": model, **ended})


def open_feeds(connection: sa.Connection) -> list[Feed]:
    return [
        Feed(
            row.batch_id,
            Lane(row.model, Priority(row.priority), row.tenant),
            row.place,
            row.created_at,
            row.expires_at,
            Load(row.lines, row.tokens),
        )
        for row in connection.execute(OPEN_FEEDS)
    ]
