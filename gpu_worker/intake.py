"""Takes jobs from the broker, the highest tier first."""

import time
from collections.abc import Collection

from gpu_worker.room import Room, SmallShare
from jobs.broker import Broker, Queue
from jobs.claims import Claim, Claims
from jobs.job import Tier
from jobs.outage import Outage

POLL_SECONDS = 1.0  # in case a signal is lost


class Intake:
    def __init__(self, broker: Broker, claims: Claims, model: str) -> None:
        self._broker = broker
        self._claims = claims
        self._queues = [Queue(model, tier) for tier in Tier]
        self._outage = Outage("Taking jobs")
        self._share = SmallShare()
        # A queue that was lately seen empty is left alone, to spare the broker a visit each step.
        self._look_at = dict.fromkeys(self._queues, 0.0)

    def expect_jobs(self, queue_names: Collection[str]) -> None:
        self._look_at |= {queue: 0.0 for queue in self._queues if queue.name in queue_names}

    def is_due(self, room: Room) -> bool:
        return any(self._wanted(queue, room) for queue in self._queues)

    def take(self, room: Room) -> list[Claim]:
        """Ids that are pulled and then not claimed are published again by the dispatcher."""
        job_ids: list[str] = []
        with self._outage:
            for queue in self._queues:
                if wanted := self._wanted(queue, room):
                    pulled = self._broker.pull(queue, wanted)
                    if len(pulled) < wanted:
                        self._look_at[queue] = time.monotonic() + POLL_SECONDS
                    self._share.note(queue.tier, len(pulled))
                    room, job_ids = room.after(queue.tier, len(pulled)), job_ids + pulled
            return self._claims.claim(job_ids) if job_ids else []
        self._look_at = dict.fromkeys(self._queues, time.monotonic() + POLL_SECONDS)
        return []

    def close(self) -> None:
        self._broker.close()

    def _wanted(self, queue: Queue, room: Room) -> int:
        if time.monotonic() < self._look_at[queue]:
            return 0
        return max(room.free(queue.tier), self._share.owed(queue.tier, room))
