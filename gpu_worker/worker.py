"""The worker's loop: collect the runtime's output, store it, and claim more jobs."""

import contextlib
import logging
import math
import queue
import threading
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from gpu_worker.heartbeat import Heartbeat
from gpu_worker.intake import Intake
from gpu_worker.results import ResultWriter
from gpu_worker.runtime.base import Capacity, Runtime
from gpu_worker.timing import WorkerTiming
from jobs.db.database import Database
from jobs.messaging.broker import Broker
from jobs.messaging.signals import (
    BacklogChanged,
    Ended,
    Published,
    Signal,
    SignalBus,
    Stopping,
    UrgentJob,
)
from jobs.metrics.journal import MetricsBuffer
from jobs.model.attempt import Attempt, Claim, Outcome
from jobs.model.clock import Clock
from jobs.model.errors import Outage, Unavailable
from jobs.model.ids import new_id
from jobs.model.job import ENGINE_CRASHED, Tier
from jobs.queue.claim import Claims
from jobs.queue.fleet import STILL_LOADING, Fleet
from jobs.queue.retirement import has_retired

log = logging.getLogger(__name__)

IDLE_SECONDS = 0.25
RECONCILE_SECONDS = 2.0

# A job that has been through SUSPECT_AFTER crashes may be their cause. Such a "suspect" runs alone,
# so that its next crash counts against no other job. After FAIL_AFTER crashes, the job fails.
SUSPECT_AFTER, FAIL_AFTER = 2, 5
TOO_MANY_CRASHES = {
    "code": ENGINE_CRASHED,
    "message": f"The engine or its worker went down {FAIL_AFTER} times with this job, which was to "
    f"run alone for the last {FAIL_AFTER - SUSPECT_AFTER}. The worker's log has the cause.",
}


class Worker:
    def __init__(
        self,
        runtime: Runtime,
        database: Database,
        broker: Broker,
        signals: SignalBus,
        timing: WorkerTiming,
        clock: Clock = time.monotonic,
    ) -> None:
        self.id = new_id("worker_")
        self._runtime = runtime
        self._database = database
        self._signals = signals
        self._timing = timing
        self._clock = clock
        self._claims = Claims(database, signals, self.id)
        self._intake = Intake(broker, self._claims, runtime.model, clock)
        self._results = ResultWriter(self._claims)
        self._metrics = MetricsBuffer(database)
        self._heartbeat = Heartbeat(
            Fleet(database), self.id, lambda: runtime.status, timing, on_stall=runtime.interrupt
        )
        self._outage = Outage("Storing results")
        self._running: dict[Attempt, Claim] = {}
        self._held_bytes: Counter[Tier] = Counter()
        self._waiting_suspect: Claim | None = None
        self._running_suspect: Attempt | None = None
        self._reported_state: tuple[int, str | None, str | None] | None = None
        self._checkpoint_at = self._reconcile_at = 0.0
        self._has_retired = False
        # The worker's loop sleeps on this queue. A None wakes the loop to poll the runtime.
        self._inbox: queue.SimpleQueue[Signal | None] = queue.SimpleQueue()
        for kind in (Published, UrgentJob, Ended, Stopping):
            signals.listen(kind, self._on_signal)

    @property
    def is_ready(self) -> bool:
        heartbeat = self._heartbeat
        return self._runtime.is_ready and heartbeat.has_started and not heartbeat.has_stalled

    @property
    def unready_reason(self) -> str | None:
        if self.is_ready or self._has_retired:
            return None
        return self._runtime.unready_reason or STILL_LOADING

    def run(self, stopping: threading.Event) -> None:
        with self._metrics.flushing():
            self._runtime.start(self._wake, self._heartbeat.note_progress, self._metrics)
            try:
                while not (stopping.is_set() or self._has_retired):
                    self._step(timeout=min(self._seconds_until_intake(), IDLE_SECONDS))
                    if self._runtime.is_ready and not stopping.is_set():
                        self._take_jobs()
                self._drain()
                # This is not in `finally`: a job may have caused the exception, so the jobs are
                # then left to be requeued as crashed.
                self._hand_back_all()
            finally:
                self._heartbeat.stop()
                self._intake.close()
                self._runtime.stop()
        if self._has_retired:
            # The process goes on, or else a service manager would start it and its model again.
            log.info("%s has been retired, and is no longer served", self._runtime.model)
            stopping.wait()

    def _on_signal(self, signal: Signal) -> None:
        if not self._has_retired:
            self._inbox.put(signal)

    def _wake(self) -> None:
        self._inbox.put(None)

    def _step(self, timeout: float) -> None:
        """Wait up to `timeout` for runtime output or signals, handle them, and store results."""
        has_unwritten = self._results.has_unwritten and not self._outage.ongoing
        received = self._receive(0 if has_unwritten else timeout)
        self._poll_runtime()
        for signal in received:
            self._handle(signal)
        if not self._running:
            self._heartbeat.note_progress()
        with self._outage:
            self._report_status()
            if self._clock() >= self._reconcile_at:
                self._results.flush()
                self._reconcile()
                self._has_retired = has_retired(self._database, self._runtime.model)
            elif not (self._results.may_be_delayed and self._seconds_until_intake() == 0):
                self._results.flush()
        if self._outage.ongoing:
            time.sleep(IDLE_SECONDS)

    def _report_status(self) -> None:
        """Join the fleet, and tell the dispatcher at once whenever the slots or weights change."""
        runtime = self._runtime
        if not (runtime.is_ready or runtime.unready_reason or self._heartbeat.has_started):
            return
        fingerprint = (status := runtime.status).weights.fingerprint
        if (state := (status.slots, runtime.unready_reason, fingerprint)) != self._reported_state:
            self._heartbeat.beat()
            self._intake.set_fingerprint(fingerprint)
            self._reported_state = state
            self._signals.send(BacklogChanged())

    def _receive(self, timeout: float) -> list[Signal]:
        received = []
        with contextlib.suppress(queue.Empty):
            received.append(self._inbox.get(timeout=timeout))
        received += [self._inbox.get() for _ in range(self._inbox.qsize())]
        return [signal for signal in received if signal is not None]

    def _poll_runtime(self) -> None:
        # No checkpoints are requested during a database outage, because they could not be written.
        if is_due := self._clock() >= self._checkpoint_at and not self._outage.ongoing:
            self._checkpoint_at = self._clock() + self._timing.checkpoint
        self._collect(with_checkpoints=is_due)
        if self._waiting_suspect and not self._runtime.is_ready:
            self._hand_back([self._waiting_suspect.attempt])

    def _collect(self, *, with_checkpoints: bool = False) -> None:
        output = self._runtime.poll(with_checkpoints=with_checkpoints)
        self._release(output.released)
        self._results.add(output)

    def _handle(self, signal: Signal) -> None:
        match signal:
            case Published():
                self._intake.on_published(signal)
            case UrgentJob() if self.is_ready and not self._running:
                self._intake.on_urgent_job(signal)
            case Ended(ids):
                ended = set(ids)
                self._drop([attempt for attempt in self._held() if attempt.job_id in ended])

    def _seconds_until_intake(self) -> float:
        can_claim = self.is_ready and not self._outage.ongoing
        return self._intake.seconds_until_due(self._capacity()) if can_claim else math.inf

    def _capacity(self) -> Capacity:
        if self._waiting_suspect or self._running_suspect in self._running:
            return Capacity(slots=0)
        return replace(self._runtime.capacity, held_bytes=self._held_bytes)

    def _take_jobs(self) -> None:
        if self._seconds_until_intake() == 0:
            ordinary = []
            for claim in self._intake.take(self._capacity()):
                if claim.crashes < SUSPECT_AFTER:
                    ordinary.append(claim)
                elif claim.crashes >= FAIL_AFTER:
                    self._results.finish(Outcome(claim.attempt, error=TOO_MANY_CRASHES))
                elif self._waiting_suspect:
                    self._results.hand_back([claim.attempt])
                else:
                    self._waiting_suspect = claim
            if ordinary:
                self._submit(ordinary)
        if self._waiting_suspect and not self._running:
            with self._outage:
                self._start_suspect()

    def _submit(self, claims: list[Claim]) -> None:
        self._running_suspect = None
        for claim in claims:
            self._running[claim.attempt] = claim
            self._held_bytes[claim.tier] += claim.body_bytes
        self._runtime.submit(claims)
        # Poll now: the runtime fails or declines some jobs at once, without waking the worker.
        self._collect()

    def _start_suspect(self) -> None:
        # A suspect is a job that may have caused crashes, and it may kill this worker. The database
        # must first show no other job running here. Otherwise those jobs would be blamed too.
        self._results.flush()
        self._reconcile()
        if suspect := self._waiting_suspect:
            self._waiting_suspect = None
            self._submit([suspect])
            self._running_suspect = suspect.attempt

    def _held(self) -> set[Attempt]:
        suspect = self._waiting_suspect
        return self._running.keys() | ({suspect.attempt} if suspect else set())

    def _reconcile(self) -> None:
        """Make this worker and the database agree on which jobs the worker holds.

        They can disagree if a cancel's signal was lost, if the worker's lease ran out, or if a
        claim committed but its reply never arrived. The caller must flush the results first.
        """
        in_database, here = self._claims.held(), self._held()
        self._drop(here - in_database)
        if unknown := in_database - here:
            self._claims.requeue(unknown, has_crashed=False)
        self._reconcile_at = self._clock() + RECONCILE_SECONDS

    def _drop(self, attempts: Collection[Attempt]) -> None:
        """Stop working on these jobs, without telling the database."""
        if self._waiting_suspect and self._waiting_suspect.attempt in attempts:
            self._waiting_suspect = None
        if running := self._running.keys() & attempts:
            self._release(running)
            self._runtime.abort(running)

    def _release(self, attempts: Collection[Attempt]) -> None:
        for attempt in attempts:
            if claim := self._running.pop(attempt, None):
                self._held_bytes[claim.tier] -= claim.body_bytes

    def _hand_back(self, attempts: Collection[Attempt]) -> None:
        self._drop(attempts)
        self._results.hand_back(attempts)

    def _drain(self) -> None:
        """Wait up to `--grace-seconds` for running jobs to finish and results to be stored."""
        grace = self._timing.grace
        if grace and self._running:
            log.info("Giving %d jobs %g seconds to finish", len(self._running), grace)
        deadline = time.monotonic() + grace
        while (left := deadline - time.monotonic()) > 0 and (
            self._running or self._results.has_unwritten
        ):
            self._step(timeout=min(left, IDLE_SECONDS))

    def _hand_back_all(self) -> None:
        if self._running:
            self._collect(with_checkpoints=True)
        self._hand_back(self._held())
        # If the database is down, the worker's lease runs out and the jobs are requeued anyway.
        with contextlib.suppress(Unavailable):
            self._results.flush()
            self._reconcile()
