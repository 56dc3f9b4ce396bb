"""What a worker does with jobs: claim them, and finish or return them, always in groups."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import sqlalchemy as sa

from jobs.batches.feeds import MAY_RUN
from jobs.batches.tables import batches
from jobs.bulk import BulkUpdate, among
from jobs.checkpoints import Checkpoint, Delta
from jobs.database import Database, now
from jobs.ending import Ending, LockedJob, ending_jobs, locking
from jobs.job import Json, Tier
from jobs.monitoring.journal import TokenTimes
from jobs.pauses import IS_PAUSED
from jobs.signals import Signals, Topic
from jobs.states import Move
from jobs.tables import RUNNING, SINGLE, deltas, jobs, moving, to_json, workers
from jobs.usage import Usage

log = logging.getLogger(__name__)

_ME = sa.select(workers.c.revision).where(
    workers.c.id == sa.bindparam("worker"), workers.c.model == jobs.c.model
)
_BATCH_MAY_RUN = sa.exists().where(batches.c.id == jobs.c.batch_id, MAY_RUN)
CLAIM = (
    moving(Move.CLAIM)
    .where(among(jobs.c.id, "ids"), jobs.c.expires_at.is_(None) | (jobs.c.expires_at > now()))
    .where(_ME.exists(), jobs.c.tier.is_not(None), SINGLE | _BATCH_MAY_RUN, ~IS_PAUSED)
    .values(worker_id=sa.bindparam("worker"), attempts=jobs.c.attempts + 1)
    .values(started_at=now(), dispatched_at=None, revision=_ME.scalar_subquery())
    .returning(*jobs.c["id", "attempts", "tenant", "endpoint", "tier", "body"])
    .returning(*jobs.c["crashes", "checkpoint", "tokens", "prefix", "model"])
)
LOCK_MINE = locking(
    RUNNING & (jobs.c.worker_id == sa.bindparam("worker")) & among(jobs.c.id, "ids")
)
HELD = sa.select(jobs.c.id, jobs.c.attempts).where(
    RUNNING, jobs.c.worker_id == sa.bindparam("worker")
)
STREAMED = (
    sa.select(deltas.c.job_id, deltas.c.checkpoint)
    .where(among(deltas.c.job_id, "ids"))
    .order_by(deltas.c.job_id, deltas.c.number)
)
SAVE = BulkUpdate(jobs.update(), "checkpoint")
SAVE_AND_ACQUIT = BulkUpdate(jobs.update().values(crashes=0), "checkpoint")


class Attempt(NamedTuple):
    """One run of a job. Only the latest may store a result."""

    job_id: str
    number: int


@dataclass(frozen=True, slots=True)
class Claim:
    attempt: Attempt
    tenant: str
    endpoint: str
    tier: Tier
    body: Json
    crashes: int = 0
    checkpoint: Checkpoint | None = None
    estimated_tokens: int = 0
    num_deltas: int = 0  # that have been streamed

    @classmethod
    def read(cls, row: sa.Row[*tuple[Any, ...]]) -> Self:
        job_id, number, tenant, endpoint, tier, body, crashes, saved, tokens, *_ = row
        attempt, checkpoint = Attempt(job_id, number), saved and Checkpoint.read(saved)
        return cls(attempt, tenant, endpoint, Tier(tier), body, crashes, checkpoint, tokens)

    def after_streaming(self, steps: list[Checkpoint]) -> Self:
        """A streamed answer goes on from exactly what its readers may have seen."""
        if not steps:
            return self
        whole = steps[0]._replace(progress=[each for step in steps for each in step.progress])
        return replace(self, checkpoint=whole, num_deltas=len(steps))


@dataclass(frozen=True, slots=True)
class Outcome:
    attempt: Attempt
    result: Json | None = None
    error: Json | None = None
    pace: TokenTimes | None = None

    @property
    def ending(self) -> Ending:
        return Ending(
            Move.FAIL if self.error else Move.COMPLETE, self.result, self.error, self.pace
        )


class Claims:
    def __init__(self, database: Database, signals: Signals, worker_id: str) -> None:
        self._database = database
        self._signals = signals
        self._worker_id = worker_id

    def claim(self, job_ids: list[str]) -> list[Claim]:
        """Ids that are repeated, cancelled, expired, paused, moved or already taken drop out here.

        So do all, while the worker counts as dead.
        """
        with self._database.write() as connection:
            rows = connection.execute(CLAIM, {"ids": job_ids, "worker": self._worker_id}).all()
            streamed = defaultdict(list)
            if streaming := [row.id for row in rows if "stream" in row.body]:
                for job_id, step in connection.execute(STREAMED, {"ids": streaming}):
                    streamed[job_id].append(Checkpoint.read(step))
        for row in rows:
            ids = {"job_id": row.id, "worker_id": self._worker_id}
            level = logging.INFO if row.crashes else logging.DEBUG
            log.log(level, "%s starts attempt %d", row.id, row.attempts, extra=ids)
        held = {f"{self._worker_id} {r.tenant} {r.prefix} {r.model}" for r in rows if r.prefix}
        self._signals.send(Topic.CLAIMED, list(held))
        by_id = {row.id: Claim.read(row).after_streaming(streamed[row.id]) for row in rows}
        return [by_id[job_id] for job_id in dict.fromkeys(job_ids) if job_id in by_id]

    def finish(self, outcomes: list[Outcome]) -> None:
        endings = {outcome.attempt: outcome.ending for outcome in outcomes}
        with ending_jobs(self._database, self._signals) as transaction:
            mine = self._fence(transaction.connection, endings)
            transaction.end(ended := [(job, endings[attempt]) for attempt, job in mine.items()])
        estimated, used = Counter[str](), Counter[str]()
        for job, ending in ended:
            if total := Usage.of(ending.result).total:
                estimated[job.tenant] += job.tokens
                used[job.tenant] += total
        self._signals.send(Topic.USED, [f"{name} {estimated[name]} {used[name]}" for name in used])

    def save(
        self, checkpoints: Mapping[Attempt, Checkpoint], steady: Collection[Attempt] = ()
    ) -> None:
        """The earlier crashes of those that are `steady` no longer count against them."""
        with self._database.write() as connection:
            mine = self._fence(connection, checkpoints).keys()
            for update, attempts in ((SAVE, mine - steady), (SAVE_AND_ACQUIT, mine & steady)):
                if rows := [(a.job_id, to_json(checkpoints[a])) for a in attempts]:
                    update.run(connection, rows)

    def stream(self, pieces: Mapping[Attempt, list[Delta]]) -> None:
        """It may be repeated, if the reply to a commit was lost."""
        with self._database.write() as connection:
            mine = self._fence(connection, pieces)
            if rows := [{"job_id": a.job_id, **d._asdict()} for a in mine for d in pieces[a]]:
                connection.execute(self._database.insert(deltas).on_conflict_do_nothing(), rows)
        self._signals.send(Topic.GREW, [attempt.job_id for attempt in mine])

    def requeue(self, attempts: Collection[Attempt], *, has_crashed: bool) -> None:
        with self._database.write() as connection:
            job_ids = [attempt.job_id for attempt in self._fence(connection, attempts)]
            update = requeueing(has_crashed=has_crashed).where(among(jobs.c.id, "ids"))
            connection.execute(update, {"ids": job_ids})
        self._signals.send(Topic.BACKLOG)

    def held(self) -> set[Attempt]:
        with self._database.read() as connection:
            return {Attempt(*row) for row in connection.execute(HELD, {"worker": self._worker_id})}

    def _fence(
        self, connection: sa.Connection, attempts: Collection[Attempt]
    ) -> dict[Attempt, LockedJob]:
        """Locks those that are still this worker's. No other may change anything."""
        wanted = {"ids": [attempt.job_id for attempt in attempts], "worker": self._worker_id}
        locked = map(LockedJob._make, connection.execute(LOCK_MINE, wanted).all())
        latest = ((Attempt(job.id, job.attempts), job) for job in locked)
        return {attempt: job for attempt, job in latest if attempt in attempts}


def requeueing(*, has_crashed: bool) -> sa.Update:
    """A job that has started once has met its `expires_in`, so it cannot expire afterwards.
    Nor has it waited for its model while it ran.

    An attempt that is handed back is not counted. Its number can be used again, since only the
    worker that gave it up has ever held it.
    """
    update = moving(Move.REQUEUE).values(worker_id=None, started_at=None, expires_at=None)
    update = update.values(fallback_at=jobs.c.fallback_at + now() - jobs.c.started_at)
    if has_crashed:
        return update.values(crashes=jobs.c.crashes + 1)
    return update.values(attempts=jobs.c.attempts - 1)
