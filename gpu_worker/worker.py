"""The worker's loop: hear from the engine, store what has ended, take more while there is room."""

import contextlib
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gpu_worker.bookkeeper import Bookkeeper
from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.request import Activity
from gpu_worker.engine_process import EngineEvent, EngineProcess, Exited, Ready, Report
from gpu_worker.heartbeat import Heartbeat, Timing
from gpu_worker.intake import Intake
from gpu_worker.loaded_model import LoadedModel
from gpu_worker.tokenizer import Tokenizer
from gpu_worker.workload import Workload
from jobs.broker import Broker
from jobs.claims import Claims
from jobs.database import Database
from jobs.errors import Unavailable
from jobs.fleet import Fleet, Offer
from jobs.ids import new_id
from jobs.monitoring.journal import Notebook
from jobs.monitoring.totals import BATCH_SIZE, COLD_START, COMPUTED, PREEMPTIONS
from jobs.outage import Outage
from jobs.signals import Signals, Topic

log = logging.getLogger(__name__)

IDLE_SECONDS = 0.25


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
        timing: Timing,
    ) -> None:
        self.id = new_id("worker_")
        self._model = model
        self._loaded: LoadedModel | None = None  # None while the engine loads
        self._revision, self._kv_use = "", 0.0
        self._notebook = Notebook(database)
        self._inbox: queue.SimpleQueue[EngineEvent | Signal] = queue.SimpleQueue()
        claims = Claims(database, signals, self.id)
        self._intake = Intake(broker, claims, model.name, self.id)
        self._workload = Workload()
        self._bookkeeper = Bookkeeper(claims, self._workload, timing.checkpoint)
        self._heartbeat = Heartbeat(
            Fleet(database), self.id, self._offer, timing, on_stall=lambda: self._engine.kill()
        )
        self._grace_seconds = timing.grace
        self._outage = Outage("Storing results")
        self._signals = signals
        for topic in (Topic.PUBLISHED, Topic.STEERED, Topic.URGENT, Topic.ENDED):
            signals.listen(topic, partial(self._hear, topic))

    @property
    def is_ready(self) -> bool:
        heartbeat = self._heartbeat
        return self._loaded is not None and heartbeat.has_started and not heartbeat.has_stalled

    def run(self, stopping: threading.Event) -> None:
        with self._notebook.flushing():  # through the drain, whose steps count too
            self._serve(stopping)

    def _serve(self, stopping: threading.Event) -> None:
        log.info("Loading %s", self._model.name)
        self._start_engine()
        try:
            while not stopping.is_set():
                self._turn(wait=min(self._seconds_until_intake(), IDLE_SECONDS))
                if self._loaded and not stopping.is_set():
                    self._feed_engine(self._loaded)
            self._drain()
            self._hand_back()  # not after an error, which a job may have caused
        finally:
            self._leave()

    def _turn(self, wait: float) -> None:
        start, was_idle = time.monotonic(), self._workload.is_idle
        with contextlib.suppress(queue.Empty):
            self._handle(self._inbox.get(timeout=wait))
        if was_idle:
            self._workload.meter.note_idle(time.monotonic() - start)
        for _ in range(self._inbox.qsize()):
            self._handle(self._inbox.get())
        self._tell_engine()
        if self._workload.is_idle:
            self._heartbeat.note_progress()
        with self._outage:
            if self._loaded and not self._heartbeat.has_started:
                self._heartbeat.start()
                self._signals.send(Topic.BACKLOG)
            self._bookkeeper.update()
        if self._outage.ongoing:
            time.sleep(IDLE_SECONDS)

    def _seconds_until_intake(self) -> float:
        is_able = self.is_ready and not self._outage.ongoing
        return self._intake.seconds_until_due(self._workload.room) if is_able else math.inf

    def _offer(self) -> Offer:
        workload = self._workload
        return Offer(
            model=self._model.name,
            slots=workload.slots,
            revision=self._revision,
            rates=workload.meter.rates,
            kv_use=0 if workload.is_idle else self._kv_use,
        )

    def _feed_engine(self, model: LoadedModel) -> None:
        if self._seconds_until_intake() == 0:
            for claim in self._intake.take(self._workload.room):
                if not self._workload.is_swamped(claim.tier):  # or the bookkeeper hands it back
                    self._workload.add(claim, model)
        if self._workload.can_try_suspect:
            with self._outage:
                self._bookkeeper.settle()  # it may take the whole worker down, and must fall alone
                self._workload.try_suspect(model)
        self._tell_engine()

    def _tell_engine(self) -> None:
        requests, aborts = self._workload.take_messages()
        if self._loaded and (requests or aborts):
            self._engine.send(requests, aborts)

    def _hear(self, topic: Topic, names: Sequence[str]) -> None:
        self._inbox.put(Signal(topic, names))

    def _hear_engine(self, event: EngineEvent) -> None:
        self._heartbeat.note_progress()
        self._inbox.put(event)

    def _handle(self, event: EngineEvent | Signal) -> None:
        match event:
            case Report():
                self._workload.apply(event)
                self._note_step(event.activity)
            case Signal(Topic.PUBLISHED, queue_names):
                self._intake.expect_jobs(queue_names)
            case Signal(Topic.STEERED, hints):
                self._intake.follow(hints)
            case Signal(Topic.URGENT, hints) if self.is_ready and self._workload.is_idle:
                self._intake.pass_dispatcher(hints)
            case Signal(Topic.ENDED, job_ids):
                ended = set(job_ids)
                self._workload.drop(a for a in self._workload.attempts if a.job_id in ended)
            case Ready():
                self._begin_serving(event)
            case Exited(code):
                self._restart_engine(code)
            case SetupError():
                raise event

    def _note_step(self, step: Activity) -> None:
        self._kv_use, name = step.kv_use, self._model.name
        if step.sequences:
            with self._notebook.writing() as totals:
                totals.observe(BATCH_SIZE, name, value=step.sequences)
                totals.count(COMPUTED, name, by=step.tokens)
                totals.count(PREEMPTIONS, name, by=step.preemptions)

    def _begin_serving(self, ready: Ready) -> None:
        model = self._model
        tokenizer = model.load_tokenizer(ready.folder, ready.capacity.max_context)
        self._workload.slots = ready.capacity.slots
        self._loaded = LoadedModel.of(model.name, ready, tokenizer, model.default_max_tokens)
        self._revision = self._loaded.revision
        with self._notebook.writing() as totals:
            totals.observe(COLD_START, model.name, value=time.monotonic() - self._loading_since)
        log.info("Serving %s: %s", model.name, ready.description)

    def _restart_engine(self, exit_code: int | None) -> None:
        if self._loaded is None:
            raise SetupError(f"The engine ended with status {exit_code} while it loaded the model")
        log.error(
            "The engine ended with status %s; requeueing its jobs and restarting it", exit_code
        )
        self._bookkeeper.give_up(has_crashed=True)
        self._loaded = None
        self._engine.stop()
        self._start_engine()

    def _start_engine(self) -> None:
        self._loading_since = time.monotonic()
        self._engine: EngineProcess = self._model.start_engine(self._hear_engine)

    def _drain(self) -> None:
        deadline = time.monotonic() + self._grace_seconds
        if self._grace_seconds and (count := len(self._workload.in_engine)):
            log.info("Giving %d jobs %g seconds to finish", count, self._grace_seconds)
        while (left := deadline - time.monotonic()) > 0 and (
            self._workload.outcomes or not self._workload.is_idle
        ):
            self._turn(wait=min(left, IDLE_SECONDS))

    def _hand_back(self) -> None:
        self._bookkeeper.give_up(has_crashed=False)
        with contextlib.suppress(Unavailable):  # then the lease runs out, and the jobs run again
            self._bookkeeper.update()

    def _leave(self) -> None:
        self._loaded = None
        self._heartbeat.stop()
        self._intake.close()
        self._engine.stop()
