"""A sub-batch is the lines of one batch that name one model.

A line has no priority or deadline of its own. The dispatcher finds it through its sub-batch, so one
change to the batch's row can reprioritize or pause a million lines.
"""

from typing import NamedTuple

import sqlalchemy as sa

from jobs.db.database import now
from jobs.db.tables.batches import batches, sub_batches
from jobs.model.batch import BatchStatus
from jobs.model.job import Lane, Priority
from jobs.policies.wait_estimator import BacklogSpan, Load

MAY_RUN = (
    (batches.c.status == BatchStatus.IN_PROGRESS)
    & ~batches.c.paused
    & (batches.c.expires_at.is_(None) | (batches.c.expires_at > now()))
)
RUNNABLE = (
    sa.select(*sub_batches.c["batch_id", "model", "lines", "tokens"])
    .add_columns(*batches.c["priority", "tenant", "place", "created_at", "expires_at"])
    .join(batches, batches.c.id == sub_batches.c.batch_id)
    .where(MAY_RUN)
)


class SubBatch(NamedTuple):
    batch_id: str
    lane: Lane
    place: float
    created_at: float
    expires_at: float | None
    unfinished: Load

    @property
    def span(self) -> BacklogSpan:
        return BacklogSpan(self.unfinished, self.place, self.place, self.batch_id, self.expires_at)


def runnable_sub_batches(connection: sa.Connection) -> list[SubBatch]:
    return [
        SubBatch(
            row.batch_id,
            Lane(row.model, Priority(row.priority), row.tenant),
            row.place,
            row.created_at,
            row.expires_at,
            Load(row.lines, row.tokens),
        )
        for row in connection.execute(RUNNABLE)
    ]
