"""Pulls job ids from the broker, the highest tier first, and claims them."""

import math
import time
from collections import Counter

from gpu_worker.runtime.base import Capacity
from jobs.messaging.broker import Broker, JobIds, Queue
from jobs.messaging.signals import Published, UrgentJob
from jobs.model.attempt import Claim
from jobs.model.clock import Clock
from jobs.model.errors import Outage
from jobs.model.job import Tier
from jobs.queue.claim import Claims

# An empty queue is polled this often, in case the signal that it has grown was lost.
POLL_SECONDS = 1.0
# When jobs are assigned to the workers that hold their prefixes, pulling waits this long.
HEAD_START_SECONDS = 0.05
# A lower tier is owed one job for this many that are taken from higher tiers while it waits.
OVERTAKES_PER_JOB = 16


class Intake:
    def __init__(
        self, broker: Broker, claims: Claims, model: str, clock: Clock = time.monotonic
    ) -> None:
        self._broker = broker
        self._claims = claims
        self._clock = clock
        self._queues = [Queue(model, tier) for tier in Tier]
        self._outage = Outage("Taking jobs")
        self._starvation = StarvationGuard()
        # A queue that was just seen empty is not asked again at every step of the engine.
        self._pull_at = dict.fromkeys(self._queues, 0.0)
        self._seen_empty: set[Queue] = set()
        # Signals named these jobs for this worker, so it claims them without asking the broker.
        self._assigned: dict[Queue, list[JobIds]] = {}

    def on_published(self, signal: Published) -> None:
        if (queue := signal.queue) not in self._pull_at:
            return
        delay = HEAD_START_SECONDS if signal.assignments else 0
        self._pull_at[queue] = min(self._pull_at[queue], self._clock() + delay)
        if queue in self._seen_empty:
            self._seen_empty.remove(queue)
            # The queue was empty until now, so no job that was taken before has overtaken it.
            self._starvation.note(queue.tier, 0)
        for worker_id, job_ids in signal.assignments:
            if worker_id == self._claims.worker_id:
                self._assigned.setdefault(queue, []).append(list(job_ids))

    def on_urgent_job(self, signal: UrgentJob) -> None:
        """Plan to claim the job directly. Only an idle worker may, or it would jump the queue."""
        if (queue := Queue(signal.model, Tier.HIGH)) in self._pull_at:
            self._assigned.setdefault(queue, []).append([signal.job_id])

    def seconds_until_due(self, capacity: Capacity) -> float:
        """Return how long the worker can wait before it is worth calling `take`."""
        wanting = (queue for queue in self._queues if self._wanted(queue, capacity))
        times = (0 if queue in self._assigned else self._pull_at[queue] for queue in wanting)
        return max(0, min(times, default=math.inf) - self._clock())

    def take(self, capacity: Capacity) -> list[Claim]:
        """Claim as many jobs as fit. If claiming fails, the dispatcher publishes the ids again."""
        job_ids: list[str] = []
        assigned, self._assigned = self._assigned, {}
        with self._outage:
            for queue in self._queues:
                if wanted := self._wanted(queue, capacity):
                    own = _first_messages(assigned.get(queue, []), wanted)
                    taken = own or self._pull(queue, wanted)
                    capacity, job_ids = capacity.after(queue.tier, len(taken)), job_ids + taken
            return self._claim(job_ids) if job_ids else []
        # This is only reached when the broker or the database is down.
        self._pull_at = dict.fromkeys(self._queues, self._clock() + POLL_SECONDS)
        return []

    def close(self) -> None:
        self._broker.close()

    def _pull(self, queue: Queue, wanted: int) -> list[str]:
        if self._clock() < self._pull_at[queue]:
            return []
        pulled = self._broker.pull(queue, wanted)
        if len(pulled) < wanted:
            self._pull_at[queue] = self._clock() + POLL_SECONDS
            self._seen_empty.add(queue)
            self._starvation.note(queue.tier, 0)
        else:
            self._seen_empty.discard(queue)
        return pulled

    def _claim(self, job_ids: list[str]) -> list[Claim]:
        claims = self._claims.claim(job_ids)
        # Claims are counted and not ids, because an id's job may be cancelled or taken already.
        for tier, count in sorted(Counter(claim.tier for claim in claims).items()):
            self._starvation.note(tier, count)
        return claims

    def _wanted(self, queue: Queue, capacity: Capacity) -> int:
        return max(capacity.free(queue.tier), self._starvation.owed(queue.tier, capacity))


class StarvationGuard:
    """Gives each tier a small share of the claims, however many jobs the higher tiers have."""

    def __init__(self) -> None:
        self._overtaken: Counter[Tier] = Counter()

    def note(self, tier: Tier, taken: int) -> None:
        """Record how many jobs were taken from the tier's queue, which is 0 if it was empty."""
        self._overtaken[tier] = 0
        self._overtaken.update({lower: taken for lower in Tier if lower > tier})

    def owed(self, tier: Tier, capacity: Capacity) -> int:
        """Return how many jobs the tier may take even though no slot is free for it."""
        most = -(-capacity.slots // OVERTAKES_PER_JOB) - capacity.held[tier]
        return max(0, min(self._overtaken[tier] // OVERTAKES_PER_JOB, most))


def _first_messages(messages: list[JobIds], wanted: int) -> list[str]:
    """Return the ids of whole messages until there are enough, as a pull from the broker would."""
    job_ids: list[str] = []
    for message in messages:
        if len(job_ids) < wanted:
            job_ids += message
    return job_ids
