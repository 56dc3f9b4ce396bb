"""Gets a worker's next jobs: pulls their ids from the broker, and claims them in the database.

A model has one broker queue for each tier (priority level). The highest tier is pulled first.
"""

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
from jobs.model.limits import GROUP_BYTES
from jobs.queue.claim import Claims

# An empty queue is polled this often, in case a `Published` signal for the queue was lost.
POLL_SECONDS = 1.0
# New jobs may be assigned to workers that have their prompt prefixes cached. To give those workers
# a head start, a worker that is waiting on an empty queue delays its pull by up to this long.
HEAD_START_SECONDS = 0.05
# So that it does not starve, a priority tier earns one claim per this many claims of higher tiers.
OVERTAKES_PER_JOB = 16


class Intake:
    def __init__(
        self, broker: Broker, claims: Claims, model: str, clock: Clock = time.monotonic
    ) -> None:
        self._broker = broker
        self._claims = claims
        self._clock = clock
        self._model = model
        self._outage = Outage("Taking jobs")
        self._starvation = StarvationGuard()
        # This is when each queue may next be pulled, so an empty one is not asked at every step.
        self._pull_at: dict[Queue, float] = {}
        self._seen_empty: set[Queue] = set()
        # These job ids came in signals, and this worker claims them without a pull from the broker.
        self._assigned: dict[Queue, list[JobIds]] = {}
        self.set_fingerprint(None)

    def set_fingerprint(self, fingerprint: str | None) -> None:
        """Also pull the lines that are pinned to these weights, which other workers may lack."""
        pins = (fingerprint, "") if fingerprint else ("",)
        self._queues = [Queue(self._model, tier, pin) for tier in Tier for pin in pins]
        self._pull_at = dict.fromkeys(self._queues, 0.0)

    def on_published(self, signal: Published) -> None:
        if (queue := signal.queue) not in self._pull_at:
            return
        delay = HEAD_START_SECONDS if signal.assignments else 0
        self._pull_at[queue] = min(self._pull_at[queue], self._clock() + delay)
        self._note_if_empty(queue.tier)
        self._seen_empty.discard(queue)
        for worker_id, job_ids in signal.assignments:
            if worker_id == self._claims.worker_id:
                self._assigned.setdefault(queue, []).append(list(job_ids))

    def on_urgent_job(self, signal: UrgentJob) -> None:
        """Have the next `take` claim this high-priority job without a pull from the broker.

        Call this only on an idle worker. On a busy one, the job could overtake waiting jobs.
        """
        # The signal does not give the job's size, so further jobs are left to the dispatcher.
        if (queue := Queue(signal.model, Tier.HIGH)) in self._pull_at:
            self._assigned.setdefault(queue, [[signal.job_id]])

    def seconds_until_due(self, capacity: Capacity) -> float:
        """Return how long the worker can wait before it is worth calling `take`."""
        wanting = (queue for queue in self._queues if self._wanted(queue, capacity))
        times = (0 if queue in self._assigned else self._pull_at[queue] for queue in wanting)
        return max(0, min(times, default=math.inf) - self._clock())

    def take(self, capacity: Capacity) -> list[Claim]:
        """Claim jobs to fill the free capacity, the highest priority tier first.

        The claims can exceed the capacity: the job ids in one broker message are taken together,
        and a tier that is often overtaken may get jobs with no slot free. If the broker or the
        database is down, nothing is returned, and the dispatcher later republishes any lost ids.
        """
        job_ids: list[str] = []
        assigned, self._assigned = self._assigned, {}
        with self._outage:
            self._claims.require_room()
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
        pulled, body_bytes = JobIds(), 0
        self._seen_empty.discard(queue)
        while len(pulled) < wanted and body_bytes < GROUP_BYTES:
            if (message := self._broker.pop(queue)) is None:
                self._pull_at[queue] = self._clock() + POLL_SECONDS
                self._seen_empty.add(queue)
                self._note_if_empty(queue.tier)
                break
            pulled, body_bytes = pulled + message.job_ids, body_bytes + message.body_bytes
        return pulled

    def _note_if_empty(self, tier: Tier) -> None:
        """While a tier has no jobs, the claims of higher tiers overtake none."""
        if self._seen_empty.issuperset(queue for queue in self._queues if queue.tier == tier):
            self._starvation.note(tier, 0)

    def _claim(self, job_ids: list[str]) -> list[Claim]:
        claims = self._claims.claim(job_ids)
        # Count the claims, not the ids: a job that was cancelled or already taken gives no claim.
        for tier, count in sorted(Counter(claim.tier for claim in claims).items()):
            self._starvation.note(tier, count)
        return claims

    def _wanted(self, queue: Queue, capacity: Capacity) -> int:
        return max(capacity.free(queue.tier), self._starvation.owed(queue.tier, capacity))


class StarvationGuard:
    """Gives each priority tier a small share of the claims, however busy the higher tiers are."""

    def __init__(self) -> None:
        self._overtaken: Counter[Tier] = Counter()

    def note(self, tier: Tier, taken: int) -> None:
        """Reset the count of jobs that overtook this tier, and add `taken` to each lower tier's.

        Call this when `taken` jobs of the tier are claimed, or with 0 when its queue is empty.
        """
        self._overtaken[tier] = 0
        self._overtaken.update({lower: taken for lower in Tier if lower > tier})

    def owed(self, tier: Tier, capacity: Capacity) -> int:
        """Return how many jobs the tier may claim, even with no free slot, so as not to starve."""
        if capacity.held_bytes[tier] >= GROUP_BYTES:
            return 0
        most = -(-capacity.slots // OVERTAKES_PER_JOB) - capacity.held[tier]
        return max(0, min(self._overtaken[tier] // OVERTAKES_PER_JOB, most))


def _first_messages(messages: list[JobIds], wanted: int) -> list[str]:
    """Return the ids of the first messages, adding whole messages until `wanted` is reached."""
    job_ids: list[str] = []
    for message in messages:
        if len(job_ids) < wanted:
            job_ids += message
    return job_ids
