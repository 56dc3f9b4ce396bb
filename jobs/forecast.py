"""Where a job stands in its queue, and when a job or a batch should end."""

from typing import NamedTuple

import sqlalchemy as sa

from jobs.batches.batch import Batch, BatchStatus
from jobs.batches.tables import feeds
from jobs.census import Census
from jobs.database import Database
from jobs.job import Job
from jobs.policies.outlook import NOTHING, Lane, Load, Outlook
from jobs.tables import DISPATCHED, IN_LANE, WAITING_SINGLE, jobs

MAX_POSITION = 1000  # counting further would make polling slower as the backlog grows

_BEFORE_IN_LANE = (
    sa.select(jobs.c.tokens)
    .where(WAITING_SINGLE, IN_LANE)
    .where(
        sa.tuple_(jobs.c.place, jobs.c.id) < sa.tuple_(sa.bindparam("place"), sa.bindparam("id"))
    )
    .order_by(jobs.c.place, jobs.c.id)
    .limit(MAX_POSITION)
    .subquery()
)
_SENT_BEFORE = sa.select(sa.func.count()).where(
    DISPATCHED,
    jobs.c.model == sa.bindparam("model"),
    sa.tuple_(jobs.c.tier, jobs.c.dispatched_at, jobs.c.id)
    < sa.tuple_(sa.bindparam("tier"), sa.bindparam("sent"), sa.bindparam("id")),
)
AHEAD = sa.select(
    _SENT_BEFORE.scalar_subquery(),
    sa.func.count(),
    sa.func.coalesce(sa.func.sum(_BEFORE_IN_LANE.c.tokens), 0),
)


class Prospect(NamedTuple):
    queue_position: int | None = None  # 1 for the job that is next
    estimated_finish_at: float | None = None


UNKNOWN = Prospect()


class Forecast:
    def __init__(self, database: Database, census: Census) -> None:
        self._database = database
        self._census = census

    def of_job(self, job: Job) -> Prospect:
        if job.status.has_ended or (job.batch_id and not job.started_at):
            return UNKNOWN
        outlook = self._census.outlook(job.model)
        position, start = (None, job.started_at) if job.started_at else self._start(job, outlook)
        duration = outlook.duration(job.tokens)
        if start is None or duration is None:
            return Prospect(position)
        return Prospect(position, max(start + duration, outlook.now))

    def of_batch(self, batch: Batch) -> float | None:
        """When its last line should end."""
        if batch.status != BatchStatus.IN_PROGRESS or batch.paused:
            return None
        unfinished = sa.select(feeds.c.model).where(feeds.c.batch_id == batch.id, feeds.c.lines > 0)
        with self._database.read() as connection:
            models = connection.scalars(unfinished).all()
        ends = []
        for model in models:
            outlook, lane = self._census.outlook(model), Lane(model, batch.priority, batch.tenant)
            stretches = outlook.stretches.get(lane, [])
            own = next((s.load for s in stretches if s.batch_id == batch.id), None)
            if own is None or not outlook.is_moving(lane):
                return None
            before = sum((s.before(batch.place) for s in stretches), own)
            ends.append(outlook.now + (outlook.wait(lane, before) or own.tokens / outlook.rate))
        return max(ends, default=None)

    def _start(self, job: Job, outlook: Outlook) -> tuple[int, float | None]:
        lane, place = Lane(job.model, job.priority, job.tenant), job.place or 0
        sent = job.dispatched_at or outlook.now + 86_400  # after all that have been
        tier = job.tier if job.dispatched_at else job.priority.tier.value
        wanted = lane.as_parameters() | {"place": place, "id": job.id, "tier": tier, "sent": sent}
        with self._database.read() as connection:
            sent_before, count, tokens = connection.execute(AHEAD, wanted).one()
        own, ahead = NOTHING, NOTHING
        if not job.dispatched_at:
            stretches = outlook.stretches.get(lane, [])
            batches = sum((s.before(place) for s in stretches if s.batch_id), NOTHING)
            own = Load(count, tokens) + batches
            if count == MAX_POSITION:
                guess = sum((s.before(place) for s in stretches), NOTHING)
                own = max(own, guess, key=lambda load: load.jobs)
            ahead = own + outlook.rivals(lane, own)
        wait = outlook.wait(lane, own)
        position = min(sent_before + round(ahead.jobs) + 1, MAX_POSITION)
        return position, None if wait is None else outlook.now + wait
