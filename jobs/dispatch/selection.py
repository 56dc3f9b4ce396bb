"""Chooses the waiting jobs that go to the broker next, so that tenants share each queue fairly."""

from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import chain, islice, product

import sqlalchemy as sa

from jobs.dispatch.lanes import Bookmarks, LaneReader
from jobs.dispatch.round import Group, Round, WorkerPool
from jobs.messaging.broker import Queue
from jobs.messaging.signals import SignalBus, TokensUsed
from jobs.model.job import Lane, Priority, Tier
from jobs.policies.fairness import Calibration, FairQueue, priority_order
from jobs.policies.grouping import MAX_PREFIX_GROUP, Candidate, split_into_groups, total_bytes
from jobs.policies.window import WINDOW_BYTES, DispatchRate, Window
from jobs.queue.backlog_stats import BacklogStats


class Selector:
    def __init__(self, stats: BacklogStats, signals: SignalBus, bookmarks: Bookmarks) -> None:
        self._stats = stats
        self._fair_queues: dict[Queue, FairQueue] = defaultdict(FairQueue)
        self._rates: dict[Queue, DispatchRate] = defaultdict(DispatchRate)
        self._calibration = Calibration()
        self._bookmarks = bookmarks
        self._productive_rounds = 0
        signals.listen(
            TokensUsed, lambda s: self._calibration.record(s.tenant, s.estimated, s.used)
        )

    def select(self, connection: sa.Connection, round_: Round) -> dict[Queue, list[Group]]:
        self._bookmarks.refresh()
        lanes = LaneReader(connection, self._bookmarks, round_)
        self._grant_first_picks(round_)
        selected: dict[Queue, list[Group]] = defaultdict(list)
        # A tenant's `max_running` covers all models, so the models take turns to go first.
        rotation = deque(round_.pools)
        rotation.rotate(self._productive_rounds)
        for priority, pool in product(priority_order(self._productive_rounds), rotation):
            if pool.slots and (pool.model, priority) not in round_.paused:
                reserved = list(self._for_reserved_slots(lanes, pool, priority, round_))
                shared = self._for_window(lanes, pool, priority, round_)
                round_.first_pick.pop((pool.model, priority), None)
                selected[pool.queue(min(priority.tier, Tier.RESERVED))] += reserved
                selected[pool.queue(priority.tier)] += shared
        for queue in sorted(selected):
            for job in chain.from_iterable(selected[queue]):
                if job.batch_id:
                    self._bookmarks.lines[job.batch_id, job.model] = job.prefix, job.id
        self._productive_rounds += any(selected.values())
        return {queue: groups for queue, groups in selected.items() if groups}

    def window(self, pool: WorkerPool, tier: Tier, now: float) -> Window:
        return Window(pool.slots, self._rates[pool.queue(tier)].at(now))

    def rewind(self) -> None:
        """Read each lane from its start next time, to find jobs that have been requeued."""
        self._bookmarks.clear()

    def _grant_first_picks(self, round_: Round) -> None:
        served = {pool.model: pool for pool in round_.pools if not pool.fingerprint}
        for name, priority, _ in {overflow.source.lane for overflow in round_.overflows}:
            if name in served and (name, priority) not in round_.paused:
                size = self.window(served[name], priority.tier, round_.now).size
                free = size - round_.on_broker[Queue(name, priority.tier)]
                round_.first_pick[name, priority] = max(0, free)

    def _for_reserved_slots(
        self, lanes: LaneReader, pool: WorkerPool, priority: Priority, round_: Round
    ) -> Iterator[Group]:
        """Select jobs to fill each tenant's `reserved_slots` quota, however full the broker is."""
        for tenant, quota in round_.quotas.items():
            used = round_.reserved_slots_used[pool.model, tenant]
            if (free := min(quota.reserved_slots, pool.slots) - used) > 0:
                lane = Lane(pool.model, priority, tenant)
                waiting = self._waiting(lanes, pool, lane, round_, free)
                free_bytes = WINDOW_BYTES
                for group in split_into_groups(islice(waiting, free), 1, _largest_group(pool)):
                    round_.reserved_slots_used[pool.model, tenant] += len(group)
                    round_.take(tenant, group)
                    yield group
                    if (free_bytes := free_bytes - total_bytes(group)) <= 0:
                        round_.has_full_window = True
                        break

    def _for_window(
        self, lanes: LaneReader, pool: WorkerPool, priority: Priority, round_: Round
    ) -> list[Group]:
        """Select jobs, fairly among tenants, until the broker queue reaches its target length.

        Each group of jobs becomes one message and is taken whole, so the last may overshoot.
        """
        queue = pool.queue(priority.tier)
        window = self.window(pool, queue.tier, round_.now)
        free = window.size - round_.on_broker[queue]
        free_bytes = WINDOW_BYTES * pool.workers - round_.bytes_on_broker[queue]
        if free <= 0 or free_bytes <= 0:
            round_.has_full_window = True
            return []
        tenants = {
            lane.tenant
            for lane, pin in round_.sub_batches
            if (lane.model, lane.priority, pin) == (pool.model, priority, pool.fingerprint)
        }
        if not pool.fingerprint:
            tenants |= lanes.tenants_with_single_jobs(pool.model, priority)

        def groups_of(tenant: str) -> Iterator[tuple[int, Group]]:
            lane = Lane(pool.model, priority, tenant)
            fetch_size = free // len(tenants) + window.group + 1
            waiting = self._waiting(lanes, pool, lane, round_, fetch_size)
            largest = max(window.group, _largest_group(pool))
            for group in split_into_groups(waiting, window.group, largest):
                yield sum(job.tokens for job in group), group

        def cost_per_token(tenant: str) -> float:
            return self._calibration.ratio(tenant) / round_.quota(tenant).weight

        groups, count = [], 0
        by_tenant = {tenant: groups_of(tenant) for tenant in tenants}
        for tenant, group in self._fair_queues[queue].interleave(by_tenant, cost_per_token):
            groups.append(group)
            round_.take(tenant, group)
            count, free_bytes = count + len(group), free_bytes - total_bytes(group)
            if count >= free or free_bytes <= 0:
                round_.has_full_window = True
                break
        if count:
            self._rates[queue].record(round_.now, count)
        return groups

    def _waiting(
        self, lanes: LaneReader, pool: WorkerPool, lane: Lane, round_: Round, fetch_size: int
    ) -> Iterator[Candidate]:
        """Return the lane's next jobs that are not yet taken, as many as `max_running` allows."""
        if (allowance := round_.allowance(lane.tenant)) == 0:
            return iter(())
        sub_batches, horizon = round_.sub_batches.get((lane, pool.fingerprint), []), None
        if lanes.may_have_deadlines(lane, sub_batches):
            horizon = self._stats.estimator(lane.model, may_be_old=True).risk_horizon(lane)
        in_order = lanes.read(
            lane, sub_batches, horizon, fetch_size, only_lines=bool(pool.fingerprint)
        )
        return islice((job for job in in_order if job.id not in round_.taken), allowance)


def _largest_group(pool: WorkerPool) -> int:
    return min(MAX_PREFIX_GROUP, 2 * pool.slots // pool.workers)
