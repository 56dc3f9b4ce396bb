"""Signals are best-effort notifications between components, within and across processes.

Any signal may be lost without harm. A signal either saves its listener from waiting for the next
database poll, or carries a hint that improves scheduling.
"""

import contextlib
import queue
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import kombu
from pydantic import TypeAdapter, ValidationError

from jobs.messaging.broker import Broker, Queue
from jobs.model.errors import Outage
from jobs.model.ids import new_id
from jobs.model.job import Json, Lane

FANOUT = kombu.Exchange("headrace.signals", type="fanout", durable=True, delivery_mode=1)
PAUSE_SECONDS = 0.5
# The sender pauses this long after each message, so that the next signals share one message. That
# matters because every process reads every message.
MERGE_SECONDS = 0.015
# A receiver that has heard nothing for this many pauses sends an empty message, which every
# receiver should hear. After twice as many, it takes its connection for dead.
QUIET_PAUSES = 10


class Signal:
    """The base of all signals. Each is a frozen dataclass, and travels under its class's name."""


@dataclass(frozen=True)
class BacklogChanged(Signal):
    """The dispatcher may have jobs to publish."""


@dataclass(frozen=True)
class Submitted(Signal):
    """This lane has a new job. The dispatcher then need not search for the lanes that have any."""

    lane: Lane


@dataclass(frozen=True)
class TasksDue(Signal):
    """A batch or a webhook delivery may need a background task."""


@dataclass(frozen=True)
class UrgentJob(Signal):
    """An idle worker may claim this new high-priority job without waiting for the dispatcher."""

    model: str
    job_id: str


class Assignment(NamedTuple):
    """The jobs of one broker message, and a worker that probably has their prompt prefix cached."""

    worker_id: str
    job_ids: tuple[str, ...]


@dataclass(frozen=True)
class Published(Signal):
    """A broker queue has new messages. Workers with an assignment get a head start on them."""

    queue: Queue
    assignments: tuple[Assignment, ...] = ()


class CachedPrefix(NamedTuple):
    """A prompt prefix that a worker should soon have cached, as it has claimed a job with it."""

    worker_id: str
    model: str
    tenant: str
    prefix: str


@dataclass(frozen=True)
class Claimed(Signal):
    """A worker has claimed jobs, which leaves room on the broker for more."""

    prefixes: tuple[CachedPrefix, ...]


@dataclass(frozen=True)
class Streamed(Signal):
    """These jobs have new pieces of their streamed answers in the database."""

    ids: tuple[str, ...]


@dataclass(frozen=True)
class Ended(Signal):
    """These jobs and batches have ended."""

    ids: tuple[str, ...]


@dataclass(frozen=True)
class TokensUsed(Signal):
    """Some of a tenant's jobs have completed, with these totals of estimated and real tokens."""

    tenant: str
    estimated: int
    used: int


@dataclass(frozen=True)
class Stopping(Signal):
    """This process is shutting down. The signal never reaches another process."""


SomeSignal = TypeVar("SomeSignal", bound=Signal)
CODECS = {kind.__name__: TypeAdapter[Signal](kind) for kind in Signal.__subclasses__()}


class SignalBus:
    """Delivers a signal to this process's listeners at once, and to others through the broker."""

    def __init__(self, broker_url: str) -> None:
        self._id = new_id("signals_")
        self._sender, self._receiver = Broker(broker_url), Broker(broker_url)
        self._listeners: dict[str, list[Callable[[Any], object]]] = {name: [] for name in CODECS}
        self._outgoing: queue.Queue[Signal] = queue.Queue(maxsize=10_000)

    def listen(self, kind: type[SomeSignal], listener: Callable[[SomeSignal], object]) -> None:
        """Register a listener for `kind`. The listener may run on any thread and must not block."""
        self._listeners[kind.__name__].append(listener)

    def send(self, signal: Signal) -> None:
        """Deliver the signal in this process, and queue it for the other processes.

        This never waits for the broker. If the outgoing queue is full, other processes miss the
        signal.
        """
        self._deliver(signal)
        if self._sender.is_shared:
            with contextlib.suppress(queue.Full):
                self._outgoing.put_nowait(signal)

    def announce_stop(self, stopping: threading.Event) -> None:
        """Wait for shutdown, and then wake the listeners that would sleep until their next poll."""
        stopping.wait()
        self._deliver(Stopping())

    def run_sender(self, stopping: threading.Event) -> None:
        outage = Outage("Sending signals")
        while not (stopping.is_set() and (self._outgoing.empty() or outage.ongoing)):
            if signals := self._take_outgoing():
                with outage, self._sender.connected() as connection:
                    self._publish(connection, signals)
                stopping.wait(MERGE_SECONDS)
        self._sender.close()

    def run_receiver(self, stopping: threading.Event) -> None:
        outage = Outage("Receiving signals")
        while not stopping.is_set():
            with outage, self._receiver.connected() as connection:
                inbox = kombu.Queue(new_id("signals_"), FANOUT, exclusive=True, auto_delete=True)
                consumer = kombu.Consumer(connection.default_channel, [inbox], no_ack=True)
                consumer.accept = {"application/json"}
                consumer.on_decode_error = lambda *_: None
                consumer.register_callback(lambda message, _: self._receive(message))
                consumer.consume()
                outage.end()
                self._drain(connection, stopping)
                consumer.cancel()
                inbox(connection.default_channel).delete()
            stopping.wait(PAUSE_SECONDS)
        self._receiver.close()

    def _drain(self, connection: kombu.Connection, stopping: threading.Event) -> None:
        """Receive messages until shutdown. Raise TimeoutError if the broker goes silent."""
        pauses = 0
        while not stopping.is_set():
            try:
                connection.drain_events(timeout=PAUSE_SECONDS)
                pauses = 0
            except TimeoutError:
                pauses += 1
            if pauses == QUIET_PAUSES:
                self._publish(connection, [])
            elif pauses == 2 * QUIET_PAUSES:
                raise TimeoutError("It has gone silent")

    def _publish(self, connection: kombu.Connection, signals: list[Signal]) -> None:
        producer = kombu.Producer(connection.default_channel, FANOUT, serializer="json")
        producer.publish({"sender": self._id, "topics": _encode(signals)})

    def _take_outgoing(self) -> list[Signal]:
        """Wait briefly for one signal, and return it with all that are queued behind it."""
        signals: list[Signal] = []
        with contextlib.suppress(queue.Empty):
            while len(signals) < self._outgoing.maxsize:
                signals.append(self._outgoing.get(block=not signals, timeout=PAUSE_SECONDS))
        return signals

    def _receive(self, message: Json) -> None:
        if message["sender"] == self._id:
            return
        for name, encoded in message["topics"].items():
            # Unknown or unreadable signals are skipped, as the sender may run another release.
            for fields in encoded if self._listeners.get(name) else ():
                with contextlib.suppress(ValidationError):
                    self._deliver(CODECS[name].validate_python(fields))

    def _deliver(self, signal: Signal) -> None:
        for listener in self._listeners[type(signal).__name__]:
            listener(signal)


def _encode(signals: list[Signal]) -> dict[str, list[Json]]:
    """Group the signals by class name, and drop repeats of a signal that has no fields."""
    topics = defaultdict(list)
    for signal in signals:
        name = type(signal).__name__
        if (fields := CODECS[name].dump_python(signal, mode="json")) or name not in topics:
            topics[name].append(fields)
    return topics
