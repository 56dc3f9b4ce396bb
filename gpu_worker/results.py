"""Writes a worker's output to the database. What fails to be written is kept for the next flush."""

import time
from collections.abc import Iterable

from gpu_worker.runtime.base import RuntimeOutput
from jobs.model.attempt import Attempt, Checkpoint, Delta, Outcome
from jobs.queue.claim import Claims

# While a worker has more jobs to claim, its results may wait this long to share one transaction.
MAX_DELAY_SECONDS = 0.05


class ResultWriter:
    def __init__(self, claims: Claims) -> None:
        self._claims = claims
        self._deltas: dict[Attempt, list[Delta]] = {}
        self._outcomes: list[Outcome] = []
        self._checkpoints: dict[Attempt, Checkpoint] = {}
        self._stable: set[Attempt] = set()
        self._crashed: set[Attempt] = set()
        self._handed_back: set[Attempt] = set()
        self._flushed_at = 0.0

    @property
    def has_unwritten(self) -> bool:
        waiting = self._deltas, self._outcomes, self._checkpoints, self._crashed, self._handed_back
        return any(waiting)

    @property
    def may_be_delayed(self) -> bool:
        """Whether all that waits is outcomes, and others were written only a moment ago."""
        others = self._deltas, self._checkpoints, self._crashed, self._handed_back
        return not any(others) and time.monotonic() < self._flushed_at + MAX_DELAY_SECONDS

    def add(self, output: RuntimeOutput) -> None:
        for attempt, deltas in output.deltas.items():
            self._deltas.setdefault(attempt, []).extend(deltas)
        self._outcomes += output.outcomes
        self._checkpoints |= output.checkpoints
        self._stable |= output.stable & output.checkpoints.keys()
        self._crashed |= output.crashed
        self._handed_back |= output.declined

    def finish(self, outcome: Outcome) -> None:
        self._outcomes.append(outcome)

    def hand_back(self, attempts: Iterable[Attempt]) -> None:
        """Requeue these jobs at the next flush, without counting an attempt or a crash."""
        self._handed_back.update(attempts)

    def flush(self) -> None:
        """Write everything that is waiting. Raise Unavailable if the database is down."""
        # Deltas go before outcomes, because a client's stream closes as soon as its job has ended.
        if self._deltas:
            self._claims.save_deltas(self._deltas)
            self._deltas = {}
        if self._outcomes:
            self._claims.finish(self._outcomes)
            self._outcomes, self._flushed_at = [], time.monotonic()
        # Checkpoints go before requeues, because this worker cannot write to a job it has requeued.
        if self._checkpoints:
            self._claims.save_checkpoints(self._checkpoints, self._stable)
            self._checkpoints, self._stable = {}, set()
        if self._crashed:
            self._claims.requeue(self._crashed, has_crashed=True)
            self._crashed = set()
        if self._handed_back:
            self._claims.requeue(self._handed_back, has_crashed=False)
            self._handed_back = set()
