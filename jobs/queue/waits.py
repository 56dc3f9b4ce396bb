"""Finds out why jobs and batches wait. `jobs/policies/wait_reasons.py` has the reasons."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

import sqlalchemy as sa

from jobs.db.database import Database, Row
from jobs.db.tables.batches import batches, sub_batches
from jobs.db.tables.fleet import ALIVE, workers
from jobs.db.tables.jobs import ALL_DISPATCHED, ALL_RUNNING, jobs
from jobs.db.tables.tenants import tenants
from jobs.model.batch import Batch, BatchStatus
from jobs.model.job import Job, Lane, Priority, Status
from jobs.policies.wait_reasons import BATCH_IS_PAUSED, WaitReason, WaitReasons
from jobs.queue.pauses import paused_queues

WORKERS = sa.select(
    *workers.c["model", "slots", "is_standby", "unready_reason", "fingerprint"]
).where(ALIVE)
_DISPATCHED, _RUNNING = (
    sa.select(sa.func.count()).where(state, jobs.c.tenant == tenants.c.name).scalar_subquery()
    for state in (ALL_DISPATCHED, ALL_RUNNING)
)
WITH_CAP = sa.select(tenants.c.name, tenants.c.max_running, _DISPATCHED + _RUNNING).where(
    tenants.c.max_running.is_not(None)
)
_PARTS = (
    sa.select(*sub_batches.c["model", "moving_to", "pin"])
    .add_columns(*batches.c["priority", "tenant", "paused"])
    .join(batches, batches.c.id == sub_batches.c.batch_id)
    .where(sub_batches.c.lines > 0)
    .order_by(sub_batches.c.model)
)
PARTS_OF_BATCH = _PARTS.where(batches.c.id == sa.bindparam("id"))
PAUSED_OR_PINNED = _PARTS.where(batches.c.paused | batches.c.pin_weights)


def read_wait_reasons(connection: sa.Connection, *, with_caps: bool = True) -> WaitReasons:
    """Without `with_caps`, this reads no job. Only the reasons of whole queues are then right."""
    caps = connection.execute(WITH_CAP).all() if with_caps else []
    fleet, fingerprints = connection.execute(WORKERS).all(), defaultdict(set)
    for worker in fleet:
        if worker.fingerprint and (worker.slots or worker.is_standby):
            fingerprints[worker.model].add(worker.fingerprint)
    return WaitReasons(
        served={worker.model for worker in fleet if worker.slots},
        on_standby={worker.model for worker in fleet if worker.is_standby},
        failing={w.model for w in fleet if w.unready_reason and not w.is_standby},
        fingerprints=dict(fingerprints),
        loaded={(worker.model, worker.fingerprint) for worker in fleet if worker.slots},
        paused=paused_queues(connection),
        capped={name: cap for name, cap, held in caps if held >= cap},
    )


class Waits:
    """Explains the waits in one response. It reads each thing once, and only if it is needed."""

    def __init__(self, database: Database, known: WaitReasons | None = None) -> None:
        self._database, self._known = database, known
        self._parts: dict[str, Iterable[Row]] = {}

    @cached_property
    def reasons(self) -> WaitReasons:
        if self._known:
            return self._known
        with self._database.read() as connection:
            return read_wait_reasons(connection)

    def of_job(self, job: Job) -> WaitReason | None:
        if job.status != Status.QUEUED:
            return None
        if job.batch_id:
            parts = (part for part in self._parts_of(job.batch_id) if part.model == job.model)
            reason = next(map(self._of_part, parts), None)
        else:
            reason = self.reasons.of_lane(Lane(job.model, job.priority, job.tenant))
        # A dispatched job already counts towards the cap, so the cap does not hold it up.
        return None if reason and reason.code == "capped" and job.dispatched_at else reason

    def of_batch(self, batch: Batch) -> WaitReason | None:
        """Return what holds up the lines of any of the batch's models."""
        if batch.status != BatchStatus.IN_PROGRESS:
            return None
        return next(filter(None, map(self._of_part, self._parts_of(batch.id))), None)

    def of_batches_by_model(self) -> dict[str, WaitReason]:
        """Return a reason for each model that has a paused or pinned batch which cannot run."""
        with self._database.read() as connection:
            parts = connection.execute(PAUSED_OR_PINNED).all()
        return {part.model: reason for part in parts if (reason := self._of_part(part))}

    def _parts_of(self, batch_id: str) -> Iterable[Row]:
        if batch_id not in self._parts:
            with self._database.read() as connection:
                self._parts[batch_id] = connection.execute(PARTS_OF_BATCH, {"id": batch_id}).all()
        return self._parts[batch_id]

    def _of_part(self, part: Row) -> WaitReason | None:
        lane = Lane(part.moving_to or part.model, Priority(part.priority), part.tenant)
        return BATCH_IS_PAUSED if part.paused else self.reasons.of_lane(lane, part.pin)
