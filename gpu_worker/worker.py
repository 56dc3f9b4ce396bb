"""The worker's loop: hear from the engine, store what has ended, take more while there is room."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gpu_worker.answer import Answer
from gpu_worker.engine.errors import SetupError
from gpu_worker.engine_process import EngineEvent, EngineProcess, Exited, Ready, Report
from gpu_worker.heartbeat import Heartbeat
from gpu_worker.intake import Intake
from gpu_worker.tokenizer import Tokenizer
from gpu_worker.workload import Workload
from jobs.broker import Broker
from jobs.claims import Claim, Claims
from jobs.database import Database
from jobs.errors import Unavailable
from jobs.fleet import Fleet
from jobs.ids import new_id
from jobs.outage import Outage
from jobs.signals import Signals, Topic

log = logging.getLogger(__name__)

IDLE_SECONDS = 0.25
RECONCILE_SECONDS = 2.0


@dataclass(frozen=True)
class Signal:
    topic: Topic
    names: Sequence[str]


@dataclass(frozen=True)
class ServedModel:
    name: str
    start_engine: Callable[[Callable[[EngineEvent], None]], EngineProcess]
    load_tokenizer: Callable[[Path, int], Tokenizer]
    default_max_tokens: int | None = None


class Worker:
    def __init__(
        self,
        model: ServedModel,
        database: Database,
        broker: Broker,
        signals: Signals,
        *,
        lease_seconds: float,
    ) -> None:
        self.id = new_id("worker_")
        self._model = model
        self._inbox: queue.SimpleQueue[EngineEvent | Signal] = queue.SimpleQueue()
        self._start_engine = partial(model.start_engine, self._inbox.put)
        self._claims = Claims(database, signals, self.id)
        self._intake = Intake(broker, self._claims, model.name)
        self._workload = Workload()
        self._heartbeat = Heartbeat(Fleet(database), self.id, model.name, lease_seconds)
        self._signals = signals
        self._begin: Callable[[Claim], Answer] | None = None  # None while the engine loads
        self._reconcile_at = 0.0
        for topic in (Topic.PUBLISHED, Topic.ENDED):
            signals.listen(topic, partial(self._hear, topic))

    @property
    def is_ready(self) -> bool:
        return self._begin is not None and self._heartbeat.has_started

    def run(self, stopping: threading.Event) -> None:
        log.info("Loading %s", self._model.name)
        self._engine, outage = self._start_engine(), Outage("Storing results")
        try:
            while not stopping.is_set():
                self._handle_events(wait=0 if self._wants_jobs() else IDLE_SECONDS)
                self._tell_engine()
                with outage:
                    self._update_database()
                if outage.ongoing:
                    stopping.wait(IDLE_SECONDS)
                elif self._begin and self._wants_jobs():
                    for claim in self._intake.take(self._workload.room):
                        self._workload.add(claim, self._begin)
                    self._tell_engine()
        finally:
            self._leave()

    def _wants_jobs(self) -> bool:
        return self.is_ready and self._workload.room > 0 and self._intake.is_due

    def _hear(self, topic: Topic, names: Sequence[str]) -> None:
        self._inbox.put(Signal(topic, names))

    def _handle_events(self, wait: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._handle(self._inbox.get(timeout=wait))
        for _ in range(self._inbox.qsize()):
            self._handle(self._inbox.get())

    def _handle(self, event: EngineEvent | Signal) -> None:
        match event:
            case Report():
                self._workload.apply(event)
            case Signal(Topic.PUBLISHED, models) if self._model.name in models:
                self._intake.expect_jobs()
            case Signal(Topic.ENDED, job_ids):
                ended = set(job_ids)
                self._workload.drop(a for a in self._workload.attempts if a.job_id in ended)
            case Ready(folder, max_context, slots, description):
                self._workload.slots = slots
                self._begin = partial(
                    Answer,
                    model=self._model.name,
                    tokenizer=self._model.load_tokenizer(folder, max_context),
                    default_max_tokens=self._model.default_max_tokens,
                )
                log.info("Serving %s: %s", self._model.name, description)
            case Exited(code):
                self._restart_engine(code)
            case SetupError():
                raise event

    def _restart_engine(self, exit_code: int | None) -> None:
        if self._begin is None:
            raise SetupError(f"The engine ended with status {exit_code} while it loaded the model")
        log.error(
            "The engine ended with status %s; requeueing its jobs and restarting it", exit_code
        )
        self._workload.drop(self._workload.attempts)
        self._begin, self._reconcile_at = None, 0.0
        self._engine.stop()
        self._engine = self._start_engine()

    def _tell_engine(self) -> None:
        requests, aborts = self._workload.take_messages()
        if self._begin and (requests or aborts):
            self._engine.send(requests, aborts)

    def _update_database(self) -> None:
        if self._begin and not self._heartbeat.has_started:
            self._heartbeat.start(self._workload.slots)
            self._signals.send(Topic.BACKLOG)
        if outcomes := self._workload.outcomes:
            self._claims.finish(outcomes)
            outcomes.clear()
        if time.monotonic() >= self._reconcile_at:
            self._reconcile()
            self._reconcile_at = time.monotonic() + RECONCILE_SECONDS

    def _reconcile(self) -> None:
        """SQL says which jobs are ours.

        This catches a cancel whose signal was lost, a lease that ran out, a claim whose reply never
        came, and the jobs of an engine that has died.
        """
        ours, known = self._claims.held(), self._workload.attempts
        self._workload.drop(known - ours)
        if abandoned := ours - known:
            self._claims.requeue([attempt.job_id for attempt in abandoned])

    def _leave(self) -> None:
        self._engine.stop()
        self._workload.drop(self._workload.attempts)
        self._begin, self._reconcile_at = None, 0.0
        with contextlib.suppress(Unavailable):  # then the lease runs out, to the same effect
            self._update_database()
        self._heartbeat.stop()
        self._intake.close()
