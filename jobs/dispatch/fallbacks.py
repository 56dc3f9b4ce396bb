"""Moves jobs that have waited long enough to the next of their fallback models."""

from collections import defaultdict

import sqlalchemy as sa

from jobs.database import Database, now
from jobs.dispatch.backlog import unlocked
from jobs.fleet import Fleet
from jobs.policies.fallback import Fallback
from jobs.tables import FALLING_BACK, jobs

GROUP = 1000
RECHECK_SECONDS = 5  # for one that has nowhere to go yet
LAST_RECHECK_SECONDS = 120  # for one that moves only if the workers of its last model go

DUE = (
    sa.select(jobs.c.id, jobs.c.model, jobs.c.fallback)
    .where(FALLING_BACK, jobs.c.fallback_at <= now())
    .order_by(jobs.c.fallback_at)
    .limit(GROUP)
)


def fall_back(database: Database) -> None:
    """A job keeps its place, so it is among the first in its new queue."""
    with database.read() as connection:
        if not (rows := connection.execute(DUE).all()):
            return
    served = {model.name for model in Fleet(database).models() if model.slots}
    moves: dict[tuple[str | None, float], list[str]] = defaultdict(list)
    for job_id, current, stored in rows:
        fallback = Fallback(*stored)
        model = fallback.next_model(current, served)
        if model == current:
            is_settled = current == fallback.models[-1] and current in served
            moves[None, LAST_RECHECK_SECONDS if is_settled else RECHECK_SECONDS].append(job_id)
        else:
            moves[model, fallback.seconds].append(job_id)
    for (target, seconds), job_ids in moves.items():
        update = jobs.update().where(unlocked(FALLING_BACK & jobs.c.id.in_(job_ids)))
        if target:
            update = update.values(model=target, dispatched_at=None)
        with database.write() as connection:
            connection.execute(update.values(fallback_at=now() + seconds))
