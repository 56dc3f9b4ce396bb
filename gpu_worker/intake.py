"""Takes jobs from the broker, the highest tier first."""

import math
import time
from collections import Counter
from collections.abc import Collection

from gpu_worker.room import Room, SmallShare
from jobs.broker import Broker, Message, Queue
from jobs.claims import Claim, Claims
from jobs.job import Tier
from jobs.outage import Outage

POLL_SECONDS = 1.0  # in case a signal is lost
HEAD_START_SECONDS = 0.05  # for a worker that holds a job's prefix


class Intake:
    def __init__(self, broker: Broker, claims: Claims, model: str, worker_id: str) -> None:
        self._broker = broker
        self._claims = claims
        self._worker_id = worker_id
        self._queues = [Queue(model, tier) for tier in Tier]
        self._outage = Outage("Taking jobs")
        self._share = SmallShare()
        # A queue that was lately seen empty is left alone, to spare the broker a visit each step.
        self._look_at = dict.fromkeys(self._queues, 0.0)
        self._seen_empty: set[Queue] = set()
        self._steered: dict[str, list[Message]] = {}  # by the name of their queue

    def expect_jobs(self, queue_names: Collection[str], delay: float = 0) -> None:
        for queue in self._queues:
            if queue.name in queue_names:
                self._look_at[queue] = min(self._look_at[queue], time.monotonic() + delay)
                if queue in self._seen_empty:
                    self._seen_empty.remove(queue)
                    self._share.note(queue.tier, 0)  # it had nothing to overtake until now

    def follow(self, hints: Collection[str]) -> None:
        """Those of `Topic.STEERED`."""
        for hint in hints:
            worker_id, job_ids, queue_name = hint.split(maxsplit=2)
            self.expect_jobs([queue_name], HEAD_START_SECONDS)
            if worker_id == self._worker_id:
                self._steered.setdefault(queue_name, []).append(job_ids.split(","))

    def pass_dispatcher(self, hints: Collection[str]) -> None:
        """Those of `Topic.URGENT`. Only for an idle worker: then they overtake nothing."""
        for job_id, queue_name in (hint.split(maxsplit=1) for hint in hints):
            if queue_name == self._queues[Tier.HIGH].name:
                self._steered.setdefault(queue_name, []).append([job_id])

    def seconds_until_due(self, room: Room) -> float:
        wanting = (queue for queue in self._queues if self._wanted(queue, room))
        times = (0 if queue.name in self._steered else self._look_at[queue] for queue in wanting)
        return max(0, min(times, default=math.inf) - time.monotonic())

    def take(self, room: Room) -> list[Claim]:
        """Ids that are pulled and then not claimed are published again by the dispatcher."""
        job_ids: list[str] = []
        steered, self._steered = self._steered, {}
        with self._outage:
            for queue in self._queues:
                if wanted := self._wanted(queue, room):
                    hinted = _leading(steered.get(queue.name, []), wanted)
                    taken = hinted or self._pull(queue, wanted)
                    room, job_ids = room.after(queue.tier, len(taken)), job_ids + taken
            return self._claim(job_ids) if job_ids else []
        self._look_at = dict.fromkeys(self._queues, time.monotonic() + POLL_SECONDS)
        return []

    def close(self) -> None:
        self._broker.close()

    def _pull(self, queue: Queue, wanted: int) -> list[str]:
        if time.monotonic() < self._look_at[queue]:
            return []
        pulled = self._broker.pull(queue, wanted)
        if len(pulled) < wanted:
            self._look_at[queue] = time.monotonic() + POLL_SECONDS
            self._seen_empty.add(queue)
            self._share.note(queue.tier, 0)
        else:
            self._seen_empty.discard(queue)
        return pulled

    def _claim(self, job_ids: list[str]) -> list[Claim]:
        """Only claims count toward a share: an id may be cancelled, or taken already."""
        claims = self._claims.claim(job_ids)
        for tier, count in sorted(Counter(claim.tier for claim in claims).items()):
            self._share.note(tier, count)
        return claims

    def _wanted(self, queue: Queue, room: Room) -> int:
        return max(room.free(queue.tier), self._share.owed(queue.tier, room))


def _leading(messages: list[Message], wanted: int) -> list[str]:
    """Whole messages, as from the broker."""
    job_ids: list[str] = []
    for message in messages:
        if len(job_ids) < wanted:
            job_ids += message
    return job_ids
