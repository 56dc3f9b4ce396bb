"""Takes jobs from the broker: high before normal before low."""

import time

from jobs.broker import Broker, Queue
from jobs.claims import Claim, Claims
from jobs.job import Priority
from jobs.outage import Outage

POLL_SECONDS = 1.0  # in case a signal is lost


class Intake:
    def __init__(self, broker: Broker, claims: Claims, model: str) -> None:
        self._broker = broker
        self._claims = claims
        self._queues = [Queue(model, priority) for priority in Priority]
        self._outage = Outage("Taking jobs")
        self._look_at = 0.0

    def expect_jobs(self) -> None:
        self._look_at = 0.0

    @property
    def is_due(self) -> bool:
        """False while the queues were lately seen empty, to spare the broker a visit each step."""
        return time.monotonic() >= self._look_at

    def take(self, room: int) -> list[Claim]:
        """Ids that are pulled and then not claimed are published again by the dispatcher."""
        job_ids: list[str] = []
        claimed: list[Claim] = []
        with self._outage:
            for queue in self._queues:
                job_ids += self._broker.pull(queue, room - len(job_ids))
            if job_ids:
                claimed = self._claims.claim(job_ids)
        if len(job_ids) < room or self._outage.ongoing:
            self._look_at = time.monotonic() + POLL_SECONDS
        return claimed

    def close(self) -> None:
        self._broker.close()
