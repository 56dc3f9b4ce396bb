"""Estimates a job's position in its queue, and when a job or a batch will end."""

from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sa

from jobs.batches.sub_batches import RUNNABLE, SubBatch, runnable_sub_batches
from jobs.db.database import Database
from jobs.db.tables.batches import batches
from jobs.db.tables.jobs import ALL_DISPATCHED, IN_LANE, WAITING_SINGLE, jobs
from jobs.model.batch import Batch, BatchStatus
from jobs.model.job import Job, Lane
from jobs.policies.wait_estimator import NO_LOAD, Load, SoloRun, WaitEstimator, seconds_together
from jobs.policies.wait_reasons import WaitReason
from jobs.queue.backlog_stats import BacklogStats
from jobs.queue.waits import Waits

# A reported queue position is capped at this number. Counting further would slow down polls as the
# backlog grows.
MAX_POSITION = 1000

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
_DISPATCHED_BEFORE = sa.select(sa.func.count()).where(
    ALL_DISPATCHED,
    jobs.c.model == sa.bindparam("model"),
    sa.tuple_(jobs.c.tier, jobs.c.dispatched_at, jobs.c.id)
    < sa.tuple_(sa.bindparam("tier"), sa.bindparam("sent"), sa.bindparam("id")),
)
AHEAD = sa.select(
    _DISPATCHED_BEFORE.scalar_subquery(),
    sa.func.count(),
    sa.func.coalesce(sa.func.sum(_BEFORE_IN_LANE.c.tokens), 0),
)


class JobForecast(NamedTuple):
    queue_position: int | None = None  # The job that starts next has position 1.
    estimated_finish_at: float | None = None
    wait_reason: WaitReason | None = None


UNKNOWN = JobForecast()


class Forecaster:
    def __init__(self, database: Database, stats: BacklogStats) -> None:
        self._database = database
        self._stats = stats

    def of_job(self, job: Job) -> JobForecast:
        if job.status.has_ended:
            return UNKNOWN
        if job.batch_id and not job.started_at:
            return JobForecast(wait_reason=Waits(self._database).of_job(job))
        estimator = self._stats.estimator(job.model)
        reason = Waits(self._database, self._stats.wait_reasons).of_job(job)
        position, start = (
            (None, job.started_at) if job.started_at else self._position_and_start(job, estimator)
        )
        duration = estimator.duration(job.tokens)
        if start is None or duration is None:
            return JobForecast(position, wait_reason=reason)
        return JobForecast(position, max(start + duration, estimator.now), reason)

    def of_batch(self, batch: Batch) -> float | None:
        """Estimate when the batch's last line will end, or return None if that is unknown."""
        if batch.status != BatchStatus.IN_PROGRESS or batch.paused:
            return None
        with self._database.read() as connection:
            parts = runnable_sub_batches(connection, RUNNABLE.where(batches.c.id == batch.id))
        ends = []
        for sub_batch in (part for part in parts if part.unfinished.jobs):
            if (end := self._of_sub_batch(sub_batch)) is None:
                return None
            ends.append(end)
        return max(ends, default=None)

    def _of_sub_batch(self, sub_batch: SubBatch) -> float | None:
        """Estimate when the lines will end, on their own model and their fallbacks together."""
        own_model, priority, _ = sub_batch.lane
        models = (own_model, *(sub_batch.fallback.models if sub_batch.fallback else ()))
        estimators = {model: self._stats.estimator(model) for model in models}
        usable = [m for m, each in estimators.items() if each.slots and priority not in each.paused]
        delays = {own_model: 0.0} | spill_delays(sub_batch, usable, estimators[own_model])
        runs = (_solo_run(sub_batch, m, estimators[m], delay) for m, delay in delays.items())
        known = list(filter(None, runs))
        return estimators[own_model].now + seconds_together(known) if known else None

    def _position_and_start(self, job: Job, estimator: WaitEstimator) -> tuple[int, float | None]:
        lane, place = Lane(job.model, job.priority, job.tenant), job.place or 0
        # A job that has not been dispatched gets a dispatch time a day ahead, so that it sorts
        # after the dispatched jobs of its priority.
        sent = job.dispatched_at or estimator.now + 86_400
        tier = job.tier if job.dispatched_at else job.priority.tier.value
        wanted = lane.as_parameters() | {"place": place, "id": job.id, "tier": tier, "sent": sent}
        with self._database.read() as connection:
            sent_before, count, tokens = connection.execute(AHEAD, wanted).one()
        own, ahead = NO_LOAD, NO_LOAD
        if not job.dispatched_at:
            spans = estimator.spans.get(lane, [])
            batches = sum((s.before(place) for s in spans if s.batch_id), NO_LOAD)
            own = Load(count, tokens) + batches
            if count == MAX_POSITION:
                approximate = sum((s.before(place) for s in spans), NO_LOAD)
                own = max(own, approximate, key=lambda load: load.jobs)
            ahead = own + estimator.competing_load(lane, own)
        wait = estimator.wait(lane, own)
        position = min(sent_before + round(ahead.jobs) + 1, MAX_POSITION)
        return position, None if wait is None else estimator.now + wait


def spill_delays(
    sub_batch: SubBatch, usable: Collection[str], own: WaitEstimator
) -> dict[str, float]:
    """Return the seconds until each usable fallback model may take the sub-batch's lines.

    `own` is the estimator of the sub-batch's own model. A deadline at risk ends all the delays.
    """
    if sub_batch.fallback is None:
        return {}
    delays = sub_batch.fallback.delays(sub_batch.lane.model, usable)
    return dict.fromkeys(delays, 0) if _is_at_risk_even_if_first(sub_batch, own) else delays


def _is_at_risk_even_if_first(sub_batch: SubBatch, own: WaitEstimator) -> bool:
    """Say whether the deadline is still at risk once the batch has moved to the front of its lane.

    There, only the batches whose deadlines are no later go before it.
    """
    if not (deadline := sub_batch.expires_at):
        return False
    others = (s for s in own.spans.get(sub_batch.lane, []) if s.batch_id != sub_batch.batch_id)
    earlier = (span.load for span in others if span.expires_at and span.expires_at <= deadline)
    return deadline < own.risk_horizon(sub_batch.lane, sum(earlier, sub_batch.unfinished))


def _solo_run(
    sub_batch: SubBatch, model: str, estimator: WaitEstimator, delay: float
) -> SoloRun | None:
    """Estimate how `model` alone would run the lines, or return None if that is unknown."""
    lane, load = sub_batch.lane._replace(model=model), sub_batch.unfinished
    if not estimator.is_draining(lane):
        return None
    spans = estimator.spans.get(lane, [])
    ahead = sum((span.before(sub_batch.place) for span in spans), NO_LOAD)
    if lane != sub_batch.lane:
        # A fallback model first runs the lines of the batch that it already has.
        ahead = sum((span.load for span in spans if span.batch_id == sub_batch.batch_id), ahead)
    start, end = (estimator.wait(lane, before) or 0 for before in (ahead, ahead + load))
    return SoloRun(max(start, delay), max(end - start, max(load.tokens, 1) / estimator.rate))
