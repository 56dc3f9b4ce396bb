"""What the dispatcher knows of the queues during one round of dispatch."""

from collections import Counter
from collections.abc import Container, Mapping
from typing import NamedTuple

from jobs.batches.sub_batches import SubBatch
from jobs.messaging.broker import Queue
from jobs.model.job import Lane, Priority, Tier
from jobs.policies.grouping import Candidate
from jobs.policies.quota import DEFAULT_QUOTA, TenantQuota

# The jobs of a group travel in one broker message, and so reach the same worker.
Group = list[Candidate]


class WorkerPool(NamedTuple):
    """The workers that pull from the same broker queues.

    That is all the workers of a model or, given a fingerprint, those that have these weights.
    """

    model: str
    slots: int
    workers: int
    fingerprint: str = ""

    def queue(self, tier: Tier) -> Queue:
        return Queue(self.model, tier, self.fingerprint)


class InFlight(NamedTuple):
    """A count of the dispatched or running jobs that share a queue, tenant and batch."""

    tier: Tier
    model: str
    tenant: str
    batch_id: str | None
    weights: str | None
    is_running: bool
    jobs: int
    body_bytes: int


class Overflow(NamedTuple):
    """A sub-batch whose lines a fallback model may take."""

    source: SubBatch
    model: str


class Round:
    """The state of the queues during one round of dispatch. Selecting jobs updates its counts."""

    def __init__(
        self,
        now: float,
        quotas: Mapping[str, TenantQuota],
        paused: Container[tuple[str, Priority]],
        sub_batches: list[SubBatch],
        overflows: list[Overflow],
        in_flight: list[InFlight],
        pools: list[WorkerPool],
    ) -> None:
        self.pools = pools
        self.now, self.quotas, self.paused = now, quotas, paused
        # The key is a lane, and the fingerprint of the pool that gets the lines.
        self.sub_batches: dict[tuple[Lane, str], list[SubBatch]] = {}
        self.on_broker: Counter[Queue] = Counter()
        self.bytes_on_broker: Counter[Queue] = Counter()
        self.in_flight_by_tenant: Counter[str] = Counter()
        # The key is (model, tenant).
        self.reserved_slots_used: Counter[tuple[str, str]] = Counter()
        self.has_full_window = False
        self.overflows = overflows
        self.taken: set[str] = set()  # These are the ids of the jobs selected so far.
        # A model has the first pick of its own lines. Until its turn in this round has come,
        # fallback models leave it this many. The key is (model, priority).
        self.first_pick: dict[tuple[str, Priority], int] = {}
        for each in sub_batches:
            self.sub_batches.setdefault((each.lane, each.pin or ""), []).append(each)
        for source, model in overflows:
            self.sub_batches.setdefault((source.lane._replace(model=model), ""), []).append(source)
        for count in in_flight:
            self.in_flight_by_tenant[count.tenant] += count.jobs
            if not count.is_running:
                queue = Queue(count.model, count.tier, count.weights or "")
                self.on_broker[queue] += count.jobs
                self.bytes_on_broker[queue] += count.body_bytes
            if count.tier <= Tier.RESERVED:
                self.reserved_slots_used[count.model, count.tenant] += count.jobs

    def quota(self, tenant: str) -> TenantQuota:
        return self.quotas.get(tenant, DEFAULT_QUOTA)

    def allowance(self, tenant: str) -> int | None:
        """Return how many more jobs the tenant's `max_running` allows, or None for no limit."""
        cap = self.quota(tenant).max_running
        return None if cap is None else max(0, cap - self.in_flight_by_tenant[tenant])

    def take(self, tenant: str, group: Group) -> None:
        self.in_flight_by_tenant[tenant] += len(group)
        self.taken.update(job.id for job in group)

    def allows_affinity(self, pool: WorkerPool, tier: Tier) -> bool:
        """Say whether jobs may be assigned to the workers that have their prompt prefix cached."""
        # A worker claims an assigned job without pulling its message, so the queue has to be empty.
        # Otherwise the job would overtake others, and its leftover message would pad the queue's
        # length, from which `Repair` detects lost messages.
        is_empty = not self.on_broker[pool.queue(tier)]
        return is_empty and pool.workers > 1 and tier != Tier.HIGH and not pool.fingerprint
