"""Tells the fleet that this worker lives. When it falls silent, its jobs run again elsewhere."""

import contextlib
import threading

from jobs.errors import Unavailable
from jobs.fleet import Fleet
from jobs.outage import Outage

BEATS_PER_LEASE = 5


class Heartbeat:
    """It has its own thread, so that a slow broker or a long prompt cannot cost the lease."""

    def __init__(self, fleet: Fleet, worker_id: str, model: str, lease_seconds: float) -> None:
        self._fleet = fleet
        self._worker_id = worker_id
        self._model = model
        self._slots = 0
        self._lease_seconds = lease_seconds
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    @property
    def has_started(self) -> bool:
        return self._thread.is_alive()

    def start(self, slots: int) -> None:
        """Returns once the fleet knows the worker and its model."""
        self._slots = slots
        self._fleet.announce(self._model)
        self._beat()
        self._thread.start()

    def stop(self) -> None:
        if self.has_started:
            self._stopping.set()
            self._thread.join()
            with contextlib.suppress(Unavailable):
                self._fleet.leave(self._worker_id)

    def _run(self) -> None:
        outage = Outage("The heartbeat")
        while not self._stopping.wait(self._lease_seconds / BEATS_PER_LEASE):
            with outage:
                self._beat()

    def _beat(self) -> None:
        self._fleet.heartbeat(self._worker_id, self._model, self._slots, self._lease_seconds)
