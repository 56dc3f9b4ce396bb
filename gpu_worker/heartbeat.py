"""Renews a worker's lease, and detects a hung engine. If a lease expires, its jobs are requeued."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from gpu_worker.timing import WorkerTiming
from jobs.model.errors import Outage, Unavailable
from jobs.queue.fleet import BEATS_PER_LEASE, Fleet, WorkerStatus

log = logging.getLogger(__name__)


class Heartbeat:
    """Renews a worker's lease from a thread, so a slow broker or a long step delays no renewal.

    If `note_progress` is not called for `timing.stall` seconds, the worker counts as hung: renewals
    stop until the next such call, and `on_stall` is called if the hang lasts.
    """

    def __init__(
        self,
        fleet: Fleet,
        worker_id: str,
        status: Callable[[], WorkerStatus],
        timing: WorkerTiming,
        on_stall: Callable[[], None],
    ) -> None:
        self._fleet = fleet
        self._worker_id = worker_id
        self._status = status
        self._timing = timing
        self._on_stall = on_stall
        self._stopping = threading.Event()
        self._renewing = threading.Lock()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self.note_progress()

    @property
    def has_started(self) -> bool:
        return self._thread.is_alive()

    @property
    def has_stalled(self) -> bool:
        return time.monotonic() > self._stalls_at

    def note_progress(self) -> None:
        self._stalls_at = time.monotonic() + self._timing.stall

    def beat(self) -> None:
        """Report the status now. The first call registers the worker, and starts the thread."""
        self._renew()
        if not self.has_started:
            self.note_progress()
            self._thread.start()

    def stop(self) -> None:
        if self.has_started:
            self._stopping.set()
            self._thread.join()
            with contextlib.suppress(Unavailable):
                self._fleet.leave(self._worker_id)

    def _run(self) -> None:
        outage, stalled_beats = Outage("The heartbeat"), 0
        while not self._stopping.wait(self._timing.lease / BEATS_PER_LEASE):
            stalled_beats = stalled_beats + 1 if self.has_stalled else 0
            if stalled_beats == 0:
                with outage:
                    self._renew()
            # Act only on the second beat in a row that finds no recent progress. At the first, this
            # whole process may just have resumed from a pause, with nothing hung.
            elif stalled_beats == 2:
                log.error("No step has ended in %g seconds (--stall-seconds)", self._timing.stall)
                self._on_stall()

    def _renew(self) -> None:
        # Two threads renew the lease, and an older status must not overwrite a newer one.
        with self._renewing:
            self._fleet.heartbeat(self._worker_id, self._status(), self._timing.lease)
