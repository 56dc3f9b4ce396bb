"""The dispatcher's periodic checks for stuck jobs.

They requeue the jobs of dead workers, expire overdue jobs, move jobs to their fallback models, and
find the jobs whose messages the broker has lost.
"""

import logging
import math
from collections import defaultdict

import sqlalchemy as sa

from jobs.db.database import Database, now
from jobs.db.groups import first_keys, split_by_bytes
from jobs.db.tables.fleet import ALIVE, workers
from jobs.db.tables.jobs import (
    ALL_DISPATCHED,
    ALL_RUNNING,
    BODY_BYTES,
    EXPIRING,
    FALLING_BACK,
    QUEUED,
    jobs,
    skip_locked,
)
from jobs.dispatch.dead_rows import ScanThrottle
from jobs.messaging.broker import Broker, JobIds, Queue
from jobs.messaging.signals import SignalBus
from jobs.model.clock import Clock
from jobs.model.job import Tier, Transition
from jobs.policies.fallback import Fallback
from jobs.queue.claim import requeue_update
from jobs.queue.finish import Ending, finish_transaction
from jobs.queue.fleet import BEATS_PER_LEASE, Fleet, heirs_of

log = logging.getLogger(__name__)

# The dispatcher's loop wakes this often even without a signal, so that repairs run regularly.
TICK_SECONDS = 0.5
JOBS_AT_ONCE = 1000
# A job that is due to fall back, but finds no model to move to, is checked again after this long.
RECHECK_SECONDS = 5
# A job on its last fallback model moves only if that model loses its workers. While the model has
# workers, the job is checked at this longer interval.
LAST_RECHECK_SECONDS = 120

EXPIRED = Ending(
    Transition.EXPIRE,
    error={"code": "expired", "message": "The job did not start within its expires_in."},
)
ORPHANED = ALL_RUNNING & jobs.c.worker_id.not_in(sa.select(workers.c.id))
OVERDUE = EXPIRING & (jobs.c.expires_at <= now())
ANY_ORPHANED = sa.select(sa.or_(*(sa.exists().where(w) for w in (~ALIVE, ORPHANED))))
ANY_OVERDUE = sa.select(jobs.c.id).where(OVERDUE).limit(1)
DUE_TO_FALL_BACK = (
    sa.select(jobs.c.id, jobs.c.model, jobs.c.fallback, BODY_BYTES)
    .where(FALLING_BACK, jobs.c.fallback_at <= now())
    .order_by(jobs.c.fallback_at)
    .limit(JOBS_AT_ONCE)
)
ON_THE_BROKER = (
    sa.select(*jobs.c["model", "tier", "weights", "message_id", "id"])
    .where(ALL_DISPATCHED)
    .order_by(jobs.c.dispatched_at, jobs.c.id)
)


class Repair:
    def __init__(
        self,
        database: Database,
        broker: Broker,
        signals: SignalBus,
        lease_seconds: float,
        clock: Clock,
    ) -> None:
        self._database = database
        self._broker = broker
        self._signals = signals
        self._clock = clock
        self._throttle = ScanThrottle(database, clock)
        self._two_heartbeats = 2 * lease_seconds / BEATS_PER_LEASE
        self._database_seen_at = math.inf
        self._grace_ends_at = -math.inf
        self._missing_last_time: set[str] = set()

    def run(self) -> bool:
        """Run the checks once. Say whether they found a job that a worker or the broker lost."""
        # Usually nothing is stuck, and these reads cost far less than trying the two writes below.
        with self._database.read() as connection:
            is_any_orphaned = connection.scalar(ANY_ORPHANED)
            is_any_overdue = self._throttle.rows(connection, ANY_OVERDUE)
        in_grace_period, orphans = self._in_grace_period(), 0
        if is_any_orphaned:
            orphans = self._requeue_orphans(remove_silent_workers=not in_grace_period)
        if is_any_overdue:
            self._expire_overdue()
        self._move_to_fallback_models()
        return self._undo_lost_dispatches() + orphans > 0

    def assume_outage(self) -> None:
        """Make the next run give the workers time to renew their leases, as after an outage."""
        self._database_seen_at = -math.inf

    def _in_grace_period(self) -> bool:
        """Say whether workers may still be renewing their leases after a database outage.

        A long gap between two calls counts as an outage.
        """
        seen_at = self._clock()
        if seen_at - self._database_seen_at > self._two_heartbeats + 2 * TICK_SECONDS:
            self._grace_ends_at = seen_at + self._two_heartbeats
        self._database_seen_at = seen_at
        return seen_at < self._grace_ends_at

    def _requeue_orphans(self, *, remove_silent_workers: bool) -> int:
        """Requeue the running jobs whose worker is no longer in the fleet, and count them."""
        with self._database.write() as connection:
            if remove_silent_workers:
                connection.execute(workers.delete().where(~ALIVE))
            requeue = requeue_update(has_crashed=True).where(skip_locked(ORPHANED))
            count = connection.execute(requeue).rowcount
        if count:
            log.warning("Requeued %d jobs whose worker is gone", count)
        return count

    def _expire_overdue(self) -> None:
        expired = 1
        while expired:
            with finish_transaction(self._database, self._signals) as transaction:
                job_ids = first_keys(transaction.connection, jobs.c.id, OVERDUE, JOBS_AT_ONCE)
                is_overdue = jobs.c.id.in_(job_ids) & (jobs.c.expires_at <= now())
                expired = transaction.end_matching(skip_locked(is_overdue), EXPIRED)

    def _move_to_fallback_models(self) -> None:
        """Move jobs that have waited their `fallback_after` to their next model with a worker.

        A job keeps its sort key (`place`), so it does not start again at the back of the queue.
        """
        with self._database.read() as connection:
            if not (rows := self._throttle.rows(connection, DUE_TO_FALL_BACK)):
                return
        known = Fleet(self._database).models()
        served = {model.name for model in known if model.slots and model.retired_at is None}
        heirs = heirs_of(known)
        moves: dict[tuple[str | None, float], list[str]] = defaultdict(list)
        sizes: dict[str, int] = {}
        for job_id, current, stored, size in rows:
            fallback, sizes[job_id] = Fallback(*stored).after_retirements(heirs), size
            model = fallback.next_model(current, served)
            if model == current:
                is_last = current == fallback.models[-1] and current in served
                moves[None, LAST_RECHECK_SECONDS if is_last else RECHECK_SECONDS].append(job_id)
            else:
                moves[model, fallback.seconds].append(job_id)
        for (target, seconds), job_ids in moves.items():
            for group in split_by_bytes(job_ids, sizes.__getitem__):
                update = jobs.update().where(skip_locked(FALLING_BACK & jobs.c.id.in_(group)))
                if target:
                    update = update.values(model=target, dispatched_at=None)
                with self._database.write() as connection:
                    connection.execute(update.values(fallback_at=now() + seconds))

    def _undo_lost_dispatches(self) -> int:
        """Mark the jobs whose messages the broker has lost as waiting again, and count them.

        If a queue is shorter than SQL expects, its oldest messages are taken to be missing. But a
        worker may have just pulled them and be about to claim them, so a job counts as lost only if
        it is missing in two checks in a row.
        """
        missing: set[str] = set()
        for queue, messages in self._expected_messages().items():
            missing.update(*messages[: max(0, len(messages) - self._broker.depth(queue))])
        if lost := missing & self._missing_last_time:
            log.info("Publishing %d jobs again that are missing from the broker", len(lost))
            update = jobs.update().where(skip_locked(QUEUED & jobs.c.id.in_(lost)))
            with self._database.write() as connection:
                connection.execute(update.values(dispatched_at=None))
        self._missing_last_time = missing - lost
        return len(lost)

    def _expected_messages(self) -> dict[Queue, list[JobIds]]:
        """Return the messages that SQL says are on the broker, the oldest first."""
        found: dict[Queue, dict[str, JobIds]] = defaultdict(lambda: defaultdict(list))
        with self._database.read() as connection:
            for model, tier, weights, message_id, job_id in connection.execute(ON_THE_BROKER):
                found[Queue(model, Tier(tier), weights or "")][message_id].append(job_id)
        return {queue: list(messages.values()) for queue, messages in found.items()}
