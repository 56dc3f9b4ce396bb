"""The dispatcher keeps the ids of the next few jobs on the broker, from which workers pull.

SQL owns every job, so the broker may lose or repeat any message. A lease lets one dispatcher act at
a time. Even if two overlap, a job cannot be claimed by two workers at once.
"""

import contextlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping

import sqlalchemy as sa

from jobs.batches.pins import settle_pins
from jobs.batches.sub_batches import SubBatch, runnable_sub_batches
from jobs.db.bulk import BulkUpdate
from jobs.db.database import Database, now
from jobs.db.leases import LeaderLease
from jobs.db.tables.jobs import (
    ALL_DISPATCHED,
    ALL_RUNNING,
    BODY_BYTES,
    CURRENT_EPOCH,
    LOCK_WAITING,
    jobs,
    skip_locked,
)
from jobs.dispatch.affinity import PrefixAffinity
from jobs.dispatch.dead_rows import Epochs, ScanThrottle
from jobs.dispatch.deduplication import Deduplication
from jobs.dispatch.lanes import Bookmarks
from jobs.dispatch.moving import Mover
from jobs.dispatch.repair import TICK_SECONDS, Repair
from jobs.dispatch.round import Group, InFlight, Round, WorkerPool
from jobs.dispatch.selection import Selector
from jobs.dispatch.spilling import Spilling
from jobs.messaging.broker import Broker, JobIds, JobMessage, Queue
from jobs.messaging.signals import (
    BacklogChanged,
    Claimed,
    Ended,
    Published,
    Signal,
    SignalBus,
    Stopping,
)
from jobs.model.clock import Clock
from jobs.model.errors import Outage, Unavailable
from jobs.model.job import Tier
from jobs.model.limits import GROUP_BYTES
from jobs.policies.grouping import Candidate, total_bytes
from jobs.policies.quota import DEFAULT_QUOTA, TenantQuota, overbooking
from jobs.queue.backlog_stats import BacklogStats
from jobs.queue.cache import ResponseCache
from jobs.queue.fleet import Fleet, KnownModel
from jobs.queue.pauses import paused_queues
from jobs.tenants.store import Tenants

log = logging.getLogger(__name__)

REPAIR_SECONDS = 0.5

Pins = Mapping[tuple[str, str], str]  # The key is a batch's id and a model.

# The queries are built once, because building one takes longer than running it.
_GROUP_KEY = jobs.c["tier", "model", "tenant", "batch_id", "weights"]
COUNT_DISPATCHED, COUNT_RUNNING = (
    sa.select(
        *_GROUP_KEY, sa.literal(state is ALL_RUNNING), sa.func.count(), sa.func.sum(BODY_BYTES)
    )
    .where(state)
    .group_by(*_GROUP_KEY)
    for state in (ALL_DISPATCHED, ALL_RUNNING)
)
# One statement counts dispatched and running jobs, so a job claimed meanwhile is counted once.
COUNT_BOTH = sa.union_all(COUNT_DISPATCHED, COUNT_RUNNING)
MARK_DISPATCHED = BulkUpdate(
    jobs.update().values(dispatched_at=now(), epoch=CURRENT_EPOCH), "tier", "message_id", "weights"
)


class Dispatcher:
    def __init__(
        self,
        database: Database,
        broker: Broker,
        signals: SignalBus,
        lease_seconds: float,
        *,
        stats: BacklogStats | None = None,
        clock: Clock = time.monotonic,
    ) -> None:
        self._database = database
        self._broker = broker
        self._signals = signals
        self._clock = clock
        self._lease = LeaderLease(database, "dispatcher", lease_seconds)
        stats = stats or BacklogStats(database)
        throttle = ScanThrottle(database, clock)
        self._selector = Selector(stats, signals, Bookmarks(database, signals, clock))
        self._spilling = Spilling(database, broker, stats, throttle)
        self._repair = Repair(database, broker, signals, lease_seconds, clock)
        self._mover = Mover(database, signals)
        self._cache = ResponseCache(database, signals)
        self._deduplication = Deduplication(database, throttle)
        self._affinity = PrefixAffinity(database, signals)
        self._epochs = Epochs(database, signals)
        self._warnings: set[str] = set()
        self._quotas_count_running_jobs = False
        self._has_full_window = True

    def run(self, stopping: threading.Event) -> None:
        wake, outage, repair_at = threading.Event(), Outage("Dispatching"), 0.0
        received: set[type[Signal]] = set()

        def receive(signal: Signal) -> None:
            received.add(type(signal))
            wake.set()

        for kind in (BacklogChanged, Claimed, Ended, Stopping):
            self._signals.listen(kind, receive)
        # The database may have been down just before this dispatcher first gets the lease, so
        # workers get time to send a heartbeat before any is removed as dead.
        self._repair.assume_outage()
        while not stopping.is_set():
            wake.clear()
            kinds, is_leader = {received.pop() for _ in range(len(received))}, False
            with outage:
                if is_leader := self._lease.hold():
                    if is_due := self._clock() >= repair_at:
                        repair_at = self._clock() + REPAIR_SECONDS
                        self.repair()
                    if is_due or self._could_dispatch_more(kinds):
                        stopping.wait(self.top_up())
            (wake if is_leader and not outage.ongoing else stopping).wait(TICK_SECONDS)
        with contextlib.suppress(Unavailable):
            self._lease.release()

    def repair(self) -> None:
        self._epochs.advance_if_due()
        if self._repair.run():
            self._selector.rewind()
        self._deduplication.release()
        settle_pins(self._database)
        if self._spilling.rebalance() | self._mover.run():
            self._selector.rewind()

    def top_up(self) -> float:
        """Fill the broker queues towards their target lengths. Return the seconds to pause next."""
        # The work of a model that has a successor is about to move there.
        models = {m.name: m for m in Fleet(self._database).models() if m.slots and not m.successor}
        quotas = Tenants(self._database).custom_quotas()
        self._warn_of_overbooking(models.values(), quotas)
        in_flight = self._count_in_flight(quotas)
        with self._database.read() as connection:
            paused = paused_queues(connection)
        runnable = self._runnable_sub_batches()
        pools = {(p.model, p.fingerprint): p for p in self._pools(models.values(), runnable)}
        # A pin that all of a model's workers have needs no queue of its own.
        sub_batches = [
            s if (s.lane.model, s.pin) in pools else s._replace(pin=None)
            for s in runnable
            if s.lane[:2] not in paused
        ]
        unfinished = (s for s in runnable if s.unfinished.jobs)
        overflows = list(self._spilling.overflows(unfinished, models, paused))
        in_flight = list(self._recall_stale(in_flight, sub_batches, models, quotas))
        round_ = Round(
            self._clock(), quotas, paused, sub_batches, overflows, in_flight, list(pools.values())
        )
        with self._database.read() as connection:
            selected = self._selector.select(connection, round_)
        self._has_full_window, pause_seconds = round_.has_full_window, []
        pins = {(s.batch_id, s.lane.model): s.pin for s in runnable if s.pin}
        for queue in sorted(selected):
            pool = pools[queue.model, queue.fingerprint]
            groups = self._spilling.spill(pool.model, selected[queue])
            self._publish(queue, groups, pins, round_.allows_affinity(pool, queue.tier))
            pause_seconds.append(self._selector.window(pool, queue.tier, round_.now).pause_seconds)
        return min(pause_seconds, default=0)

    def _runnable_sub_batches(self) -> list[SubBatch]:
        with self._database.read() as connection:
            runnable = runnable_sub_batches(connection)
        if any(each.needs_pin for each in runnable):
            settle_pins(self._database)
            with self._database.read() as connection:
                runnable = runnable_sub_batches(connection)
        return [each for each in runnable if not each.needs_pin]

    def _pools(
        self, models: Iterable[KnownModel], runnable: list[SubBatch]
    ) -> Iterator[WorkerPool]:
        """Yield each model's pool, and one for each pin that only some of those workers have."""
        yield from (WorkerPool(model.name, model.slots, model.workers) for model in models)
        if pins := {(each.lane.model, each.pin) for each in runnable if each.pin}:
            ready = [worker for worker in Fleet(self._database).workers() if worker.slots]
            for model, pin in sorted(pins):
                own = [worker for worker in ready if worker.model == model]
                slots = [worker.slots for worker in own if worker.fingerprint == pin]
                if len(slots) < len(own):
                    yield WorkerPool(model, sum(slots), len(slots), pin)

    def _could_dispatch_more(self, received: set[type[Signal]]) -> bool:
        """Say whether the received signals could let more jobs be dispatched.

        Trying after every signal would take CPU time from the engine.
        """
        return (
            BacklogChanged in received
            or (Claimed in received and self._has_full_window)
            or (Ended in received and self._quotas_count_running_jobs)
        )

    def _count_in_flight(self, quotas: Mapping[str, TenantQuota]) -> list[InFlight]:
        """Count the dispatched jobs, and the running jobs too if any quota depends on them."""
        with_running = any(quota.max_running or quota.reserved_slots for quota in quotas.values())
        self._quotas_count_running_jobs = with_running
        with self._database.read() as connection:
            rows = connection.execute(COUNT_BOTH if with_running else COUNT_DISPATCHED)
            return [InFlight(Tier(tier), *rest) for tier, *rest in rows]

    def _recall_stale(
        self,
        in_flight: list[InFlight],
        sub_batches: list[SubBatch],
        served_models: Container[str],
        quotas: Mapping[str, TenantQuota],
    ) -> Iterator[InFlight]:
        """Undo the dispatch of jobs that should not start, and yield the rest of `in_flight`.

        This recalls the lines of a batch that has stopped, or changed its priority, model or pin.
        It also recalls jobs whose model has no worker, if they would use up their tenant's
        `max_running` quota or are lines that another model could take.
        """
        tiers = {(s.batch_id, s.lane.model): s.lane.priority.tier for s in sub_batches}
        pins = {(s.batch_id, s.lane.model): s.pin for s in sub_batches}
        with_fallback = {s.batch_id for s in sub_batches if s.fallback}
        for group in in_flight:
            tier = tiers.get((group.batch_id, group.model)) if group.batch_id else group.tier
            is_current = tier is not None and group.tier in (tier, min(tier, Tier.RESERVED))
            if group.batch_id:
                is_current &= group.weights == pins.get((group.batch_id, group.model))
            is_capped = quotas.get(group.tenant, DEFAULT_QUOTA).max_running
            needs_worker = is_capped or group.batch_id in with_fallback
            is_stranded = needs_worker and group.model not in served_models
            if group.is_running or (is_current and not is_stranded):
                yield group
                continue
            # The messages stay on the broker, but no worker can claim a job whose `tier` is null.
            which = sa.and_(ALL_DISPATCHED, *(c == getattr(group, c.name) for c in _GROUP_KEY))
            recall = jobs.update().where(skip_locked(which)).values(dispatched_at=None, tier=None)
            with self._database.write() as connection:
                connection.execute(recall)
            self._selector.rewind()

    def _publish(self, queue: Queue, groups: list[Group], pins: Pins, with_affinity: bool) -> None:
        """Send each group as one message, without the jobs that can reuse another job's result."""
        selected = {job.id: job for group in groups for job in group}
        if reusing := self._reuse_results(queue.model, selected.values(), pins):
            # Jobs that reuse a result are not published, so the dispatcher is woken to publish
            # others in their place.
            self._signals.send(BacklogChanged())
        remaining = [[job.id for job in group if job.id not in reusing] for group in groups]
        if messages := self._mark_dispatched(queue, remaining):
            # If the process dies before it publishes, `Repair` notices the missing messages, and
            # the jobs are dispatched again.
            sizes = [total_bytes(selected[job_id] for job_id in ids) for ids in messages]
            self._broker.publish(queue, list(map(JobMessage, messages, sizes)))
            # A worker claims its assigned jobs without seeing their size.
            with_affinity = with_affinity and sum(sizes) <= GROUP_BYTES
            assignments = self._affinity.assign(queue, messages, selected) if with_affinity else ()
            self._signals.send(Published(queue, assignments))

    def _reuse_results(self, model: str, selected: Collection[Candidate], pins: Pins) -> set[str]:
        """Return the jobs that need not run, because another job's result will do."""
        digests_by_pin: dict[str | None, dict[str, str]] = defaultdict(dict)
        for job in selected:
            if job.digest:
                digests_by_pin[pins.get((job.batch_id or "", model))][job.id] = job.digest
        answered = set[str]()
        for pin, digests in digests_by_pin.items():
            answered.update(self._cache.answer(model, digests, pin))
        others = (job for job in selected if job.id not in answered)
        return answered.union(self._deduplication.hold_back(others))

    def _mark_dispatched(self, queue: Queue, messages: list[JobIds]) -> list[JobIds]:
        """Mark the waiting jobs as dispatched, and return the messages with only those jobs."""
        with self._database.write() as connection:
            job_ids = [job_id for message in messages for job_id in message]
            waiting = set(connection.scalars(LOCK_WAITING, {"ids": job_ids}))
            kept = [ids for message in messages if (ids := [i for i in message if i in waiting])]
            tier, weights = queue.tier.value, queue.fingerprint or None
            if rows := [(job_id, tier, ids[0], weights) for ids in kept for job_id in ids]:
                MARK_DISPATCHED.run(connection, rows)
        return kept

    def _warn_of_overbooking(
        self, models: Iterable[KnownModel], quotas: Mapping[str, TenantQuota]
    ) -> None:
        warnings = {text for m in models if (text := overbooking(quotas, m.name, m.slots))}
        for text in warnings - self._warnings:
            log.warning("%s", text)
        self._warnings = warnings
