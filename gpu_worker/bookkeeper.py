"""Keeps SQL in step with a worker's jobs. What cannot be written now is kept for the next try."""

import time

from gpu_worker.workload import Workload
from jobs.checkpoints import Checkpoint
from jobs.claims import Attempt, Claims

RECONCILE_SECONDS = 2.0


class Bookkeeper:
    def __init__(self, claims: Claims, workload: Workload, checkpoint_seconds: float) -> None:
        self._claims = claims
        self._workload = workload
        self._checkpoint_seconds = checkpoint_seconds
        self._checkpoints: dict[Attempt, Checkpoint] = {}
        self._steady: set[Attempt] = set()
        self._crashed: set[Attempt] = set()
        self._checkpoint_at = self._reconcile_at = 0.0

    def give_up(self, *, has_crashed: bool) -> None:
        """The engine has gone. The next update saves every token, and requeues the jobs."""
        workload = self._workload
        self._take_checkpoints()
        if has_crashed:
            self._crashed |= workload.in_engine
        workload.drop(workload.attempts)
        self._reconcile_at = 0.0

    def settle(self) -> None:
        """Afterwards this worker holds no job but those that its workload has yet to finish."""
        self._reconcile_at = 0.0
        self.update()

    def update(self) -> None:
        if deltas := self._workload.deltas:  # first, since a stream ends when its job does
            self._claims.stream(deltas)
            deltas.clear()
        if outcomes := self._workload.outcomes:
            self._claims.finish(outcomes)
            outcomes.clear()
        if time.monotonic() >= self._checkpoint_at:
            self._take_checkpoints()
            self._checkpoint_at = time.monotonic() + self._checkpoint_seconds
        if self._checkpoints:
            self._claims.save(self._checkpoints, self._steady)
            self._checkpoints, self._steady = {}, set()
        if self._crashed:
            self._claims.requeue(self._crashed, has_crashed=True)
            self._crashed.clear()
        if time.monotonic() >= self._reconcile_at:
            self._reconcile()
            self._reconcile_at = time.monotonic() + RECONCILE_SECONDS

    def _take_checkpoints(self) -> None:
        self._checkpoints |= self._workload.take_checkpoints()
        self._steady |= self._workload.steady

    def _reconcile(self) -> None:
        """SQL says which jobs are ours.

        This catches a cancel whose signal was lost, a lease that ran out, a claim whose reply never
        came, and the jobs that were given up.
        """
        ours, known = self._claims.held(), self._workload.attempts
        self._workload.drop(known - ours)
        if abandoned := ours - known:
            self._claims.requeue(abandoned, has_crashed=False)
