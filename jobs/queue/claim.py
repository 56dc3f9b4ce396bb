"""A worker's queries: it claims jobs, saves their progress, and finishes or returns them.

Each query handles a group of jobs. A worker's writes after the claim are fenced: they change only
the jobs whose latest attempt still belongs to that worker.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from jobs.batches.line_moves import take_back
from jobs.batches.sub_batches import MAY_RUN
from jobs.db.bulk import BulkUpdate, in_list
from jobs.db.database import Database, now
from jobs.db.groups import split_by_bytes
from jobs.db.tables.batches import batches, sub_batches
from jobs.db.tables.fleet import workers
from jobs.db.tables.jobs import (
    ALL_RUNNING,
    BODY,
    BODY_BYTES,
    CURRENT_EPOCH,
    RUNNING,
    SINGLE,
    UNEXPIRED,
    deltas,
    jobs,
    transition_update,
)
from jobs.messaging.signals import (
    BacklogChanged,
    CachedPrefix,
    Claimed,
    SignalBus,
    Streamed,
    TokensUsed,
)
from jobs.model.attempt import Attempt, Checkpoint, Claim, Delta, Outcome
from jobs.model.job import WORKER_ERROR, Json, Tier, Transition
from jobs.model.strict_json import to_json
from jobs.queue.finish import Ending, LockedJob, finish_transaction, lock_jobs
from jobs.queue.pauses import IS_PAUSED

log = logging.getLogger(__name__)

UNWRITABLE = {
    "code": WORKER_ERROR,
    "message": "The result could not be stored; the worker's log has the cause.",
}


class ClaimedRow(NamedTuple):
    """The columns that a claim returns. SQLAlchemy's own rows are slow to read by name."""

    id: str
    attempts: int
    tenant: str
    endpoint: str
    model: str
    tier: int
    crashes: int
    checkpoint: list[Any] | None
    tokens: int
    prefix: str
    via: str | None
    fallback: object
    created_at: float
    body: Json
    body_bytes: int


_WORKER_MODEL, _WORKER_CACHE_TAG, _WORKER_WEIGHTS = (
    sa.select(column).filter_by(id=sa.bindparam("worker")).scalar_subquery()
    for column in workers.c["model", "cache_tag", "fingerprint"]
)
# Each batch is looked up once, and not for each of its lines, because its row changes so often that
# PostgreSQL may have many versions of it to pass over.
_THEIR_BATCHES = sa.select(jobs.c.batch_id).where(in_list(jobs.c.id, "ids")).distinct()
_IS_PINNED_TO_WORKER = sa.exists().where(
    sub_batches.c.batch_id == batches.c.id,
    sub_batches.c.model == _WORKER_MODEL,
    sub_batches.c.pin == _WORKER_WEIGHTS,
)
_BATCH_MAY_RUN = jobs.c.batch_id.in_(
    sa.select(batches.c.id)
    .where(batches.c.id.in_(_THEIR_BATCHES.correlate(None)), MAY_RUN)
    .where(~batches.c.pin_weights | _IS_PINNED_TO_WORKER)
)
_IS_WORKERS = jobs.c.worker_id == sa.bindparam("worker")
CLAIM = (
    transition_update(Transition.CLAIM)
    .where(in_list(jobs.c.id, "ids"), UNEXPIRED)
    .where(jobs.c.model == _WORKER_MODEL, jobs.c.tier.is_not(None))
    .where(SINGLE & ~IS_PAUSED | _BATCH_MAY_RUN)
    .values(worker_id=sa.bindparam("worker"), attempts=jobs.c.attempts + 1)
    .values(started_at=now(), dispatched_at=None)
    .values(cache_tag=_WORKER_CACHE_TAG, weights=_WORKER_WEIGHTS)
    # A job that skips the dispatcher counts as its own message. See `CACHE_SOURCE`.
    .values(message_id=sa.func.coalesce(jobs.c.message_id, jobs.c.id))
    .values(epoch=sa.case((jobs.c.dispatched_at.is_(None), CURRENT_EPOCH), else_=jobs.c.epoch))
    .returning(*jobs.c[ClaimedRow._fields[:-2]], BODY, BODY_BYTES)
)
LOCK_HELD = lock_jobs(RUNNING & _IS_WORKERS & in_list(jobs.c.id, "ids"))
HELD_ATTEMPTS = sa.select(jobs.c.id, jobs.c.attempts).where(ALL_RUNNING, _IS_WORKERS)
STREAMED_CHECKPOINTS = (
    sa.select(deltas.c.job_id, deltas.c.checkpoint)
    .where(in_list(deltas.c.job_id, "ids"))
    .order_by(deltas.c.job_id, deltas.c.number)
)
SAVE = BulkUpdate(jobs.update(), "checkpoint")
SAVE_AND_RESET_CRASHES = BulkUpdate(jobs.update().values(crashes=0), "checkpoint")


class Claims:
    def __init__(self, database: Database, signals: SignalBus, worker_id: str) -> None:
        self.worker_id = worker_id
        self._database = database
        self._signals = signals

    def require_room(self) -> None:
        """Raise DiskFull if the results of more jobs might not fit in the database."""
        self._database.space.require_room_for_results()

    def claim(self, job_ids: list[str]) -> list[Claim]:
        """Start a new attempt at each of these jobs that this worker may run, in the given order.

        A job is skipped if, for example, it has ended, expired, been paused, moved to another
        model, been pinned to other weights or been claimed already. Every job is skipped if this
        worker has been removed as dead.
        """
        with self._database.write_one() as connection:
            wanted = {"ids": job_ids, "worker": self.worker_id}
            rows = list(map(ClaimedRow._make, connection.execute(CLAIM, wanted).all()))
        streamed = defaultdict(list)
        if streaming := [row.id for row in rows if "stream" in row.body]:
            with self._database.read() as connection:
                for job_id, saved in connection.execute(STREAMED_CHECKPOINTS, {"ids": streaming}):
                    streamed[job_id].append(Checkpoint.read(saved))
        for row in rows:
            if log.isEnabledFor(level := logging.INFO if row.crashes else logging.DEBUG):
                ids = {"job_id": row.id, "worker_id": self.worker_id}
                log.log(level, "%s starts attempt %d", row.id, row.attempts, extra=ids)
        cached = {(row.model, row.tenant, row.prefix) for row in rows if row.prefix}
        self._signals.send(Claimed(tuple(CachedPrefix(self.worker_id, *each) for each in cached)))
        by_id = {row.id: _read_claim(row).after_streaming(streamed[row.id]) for row in rows}
        return [by_id[job_id] for job_id in dict.fromkeys(job_ids) if job_id in by_id]

    def finish(self, outcomes: list[Outcome]) -> None:
        """End the jobs. A spilled line that has failed goes back to its own model instead."""
        if failed := {outcome.attempt for outcome in outcomes if outcome.error}:
            self._return_spilled_lines(failed)
        endings = ((outcome.attempt, _ending_of(outcome)) for outcome in outcomes)
        for group in split_by_bytes(endings, lambda pair: len(pair[1].result_text or "")):
            self._end(dict(group))

    def save_checkpoints(
        self, checkpoints: Mapping[Attempt, Checkpoint], stable: Collection[Attempt] = ()
    ) -> None:
        """Store the checkpoints of the attempts that this worker still holds.

        The attempts in `stable` have run long enough not to be blamed for earlier crashes, so their
        jobs' crash counts are reset too.
        """
        with self._database.write() as connection:
            held = self._fence(connection, checkpoints).keys()
            for update, attempts in (
                (SAVE, held - stable),
                (SAVE_AND_RESET_CRASHES, held & stable),
            ):
                if rows := [(a.job_id, to_json(checkpoints[a])) for a in attempts]:
                    update.run(connection, rows)

    def save_deltas(self, new: Mapping[Attempt, list[Delta]]) -> None:
        """Store new pieces of streamed answers. A retry is safe: repeated pieces are skipped."""
        with self._database.write() as connection:
            held = self._fence(connection, new)
            if rows := [{"job_id": a.job_id, **d._asdict()} for a in held for d in new[a]]:
                connection.execute(self._database.insert(deltas).on_conflict_do_nothing(), rows)
        self._signals.send(Streamed(tuple(attempt.job_id for attempt in held)))

    def requeue(self, attempts: Collection[Attempt], *, has_crashed: bool) -> None:
        with self._database.write() as connection:
            job_ids = [attempt.job_id for attempt in self._fence(connection, attempts)]
            update = requeue_update(has_crashed=has_crashed).where(in_list(jobs.c.id, "ids"))
            connection.execute(update, {"ids": job_ids})
        self._signals.send(BacklogChanged())

    def held(self) -> set[Attempt]:
        """Return the attempts that the database says this worker is running."""
        with self._database.read() as connection:
            rows = connection.execute(HELD_ATTEMPTS, {"worker": self.worker_id})
            return {Attempt(*row) for row in rows}

    def _end(self, endings: Mapping[Attempt, Ending]) -> None:
        with finish_transaction(self._database, self._signals) as transaction:
            held = self._fence(transaction.connection, endings)
            transaction.end(ended := [(job, endings[attempt]) for attempt, job in held.items()])
        estimated, used = Counter[str](), Counter[str]()
        for job, ending in ended:
            if total := ending.usage.total:
                estimated[job.tenant] += job.tokens
                used[job.tenant] += total
        for tenant in used:
            self._signals.send(TokensUsed(tenant, estimated[tenant], used[tenant]))

    def _return_spilled_lines(self, failed: Collection[Attempt]) -> None:
        # This is a transaction of its own, so that each transaction locks its batches in id order.
        with self._database.write() as connection:
            job_ids = [attempt.job_id for attempt in self._fence(connection, failed)]
            returned = take_back(connection, job_ids, has_failed=True)
        if returned:
            self._signals.send(BacklogChanged())

    def _fence(
        self, connection: sa.Connection, attempts: Collection[Attempt]
    ) -> dict[Attempt, LockedJob]:
        """Lock and return the jobs that this worker still holds under one of these attempts."""
        wanted = {"ids": [attempt.job_id for attempt in attempts], "worker": self.worker_id}
        locked = map(LockedJob._make, connection.execute(LOCK_HELD, wanted).all())
        latest = ((Attempt(job.id, job.attempts), job) for job in locked)
        return {attempt: job for attempt, job in latest if attempt in attempts}


def requeue_update(*, has_crashed: bool) -> sa.Update:
    """Return an update that puts running jobs back in the queue."""
    update = transition_update(Transition.REQUEUE).values(worker_id=None, started_at=None)
    # Postpone the move to a fallback model by the running time, since only waiting counts.
    update = update.values(fallback_at=jobs.c.fallback_at + now() - jobs.c.started_at)
    if has_crashed:
        # `expires_in` only limits the wait for a first start, so the job no longer expires.
        return update.values(crashes=jobs.c.crashes + 1, expires_at=None)
    # An attempt that a worker hands back is not counted. Reusing its number is safe, because the
    # only worker that ever held it has given it up. Unless that worker has saved part of an answer,
    # the job has yet to start, and still expires.
    has_output = jobs.c.checkpoint.is_not(None) | sa.exists().where(deltas.c.job_id == jobs.c.id)
    expires_at = sa.case((~has_output, jobs.c.expires_at))
    return update.values(attempts=jobs.c.attempts - 1, expires_at=expires_at)


def _read_claim(row: ClaimedRow) -> Claim:
    return Claim(
        Attempt(row.id, row.attempts),
        row.tenant,
        row.endpoint,
        Tier(row.tier),
        row.body,
        crashes=row.crashes,
        checkpoint=Checkpoint.read(row.checkpoint) if row.checkpoint else None,
        estimated_tokens=row.tokens,
        prefix=row.prefix,
        via=row.via,
        has_fallback=row.fallback is not None,
        created_at=row.created_at,
        body_bytes=row.body_bytes,
    )


def _ending_of(outcome: Outcome) -> Ending:
    transition = Transition.FAIL if outcome.error else Transition.COMPLETE
    try:
        return Ending(transition, outcome.result, outcome.error, outcome.token_times)
    except (TypeError, ValueError, RecursionError):
        log.exception("The result of %s cannot be written as JSON", outcome.attempt.job_id)
        return Ending(Transition.FAIL, error=UNWRITABLE)
