"""Hints that save the parts from waiting for their next poll of SQL. Any of them may be lost."""

import contextlib
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import StrEnum

import kombu

from jobs.broker import Broker
from jobs.ids import new_id
from jobs.job import Json
from jobs.outage import Outage

FANOUT = kombu.Exchange("headrace.signals", type="fanout", durable=True, delivery_mode=1)
PAUSE_SECONDS = 0.5
MERGE_SECONDS = 0.015  # every process reads every message, so those that follow closely share one

Listener = Callable[[Sequence[str]], None]


class Topic(StrEnum):
    BACKLOG = "backlog"  # there may be something to dispatch
    PUBLISHED = "published"  # names queues that have grown
    STEERED = "steered"  # "WORKER ID,ID QUEUE": it has grown, and that worker is to claim first
    URGENT = "urgent"  # "ID QUEUE": an idle worker need not wait for it to be dispatched
    CLAIMED = "claimed"  # "WORKER TENANT PREFIX MODEL", for any prefixes among a worker's claims
    ENDED = "ended"  # names jobs and batches
    GREW = "grew"  # names streamed jobs that have new deltas
    USED = "used"  # "TENANT ESTIMATED USED", in tokens, for jobs that have completed
    DUE = "due"  # there may be background work


class Signals:
    """Reaches this process's listeners at once, and other processes through the broker's fanout."""

    def __init__(self, broker_url: str) -> None:
        self._id = new_id("signals_")
        self._sender, self._receiver = Broker(broker_url), Broker(broker_url)
        self._listeners: dict[str, list[Listener]] = {topic: [] for topic in Topic}
        self._outgoing: queue.Queue[tuple[Topic, Sequence[str]]] = queue.Queue(maxsize=10_000)

    def listen(self, topic: Topic, listener: Listener) -> None:
        """The listener may be called from any thread, and must not block."""
        self._listeners[topic].append(listener)

    def send(self, topic: Topic, names: Sequence[str] = ()) -> None:
        """Never waits for the broker."""
        self._deliver(topic, names)
        if self._sender.is_shared:
            with contextlib.suppress(queue.Full):
                self._outgoing.put_nowait((topic, names))

    def wake_all_at_stop(self, stopping: threading.Event) -> None:
        """So that no part of this process sleeps on until its next poll."""
        stopping.wait()
        for topic in Topic:
            self._deliver(topic, ())

    def run_sender(self, stopping: threading.Event) -> None:
        outage = Outage("Sending signals")
        while not (stopping.is_set() and self._outgoing.empty()):
            if topics := self._gather():
                with outage, self._sender.connected() as connection:
                    producer = kombu.Producer(connection.default_channel, FANOUT, serializer="json")
                    producer.publish({"sender": self._id, "topics": topics})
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
                outage.ongoing = False
                while not stopping.is_set():
                    with contextlib.suppress(TimeoutError):
                        connection.drain_events(timeout=PAUSE_SECONDS)
                consumer.cancel()
                inbox(connection.default_channel).delete()
            stopping.wait(PAUSE_SECONDS)
        self._receiver.close()

    def _gather(self) -> dict[str, list[str]]:
        """Wait for a signal, and merge into it all that are waiting behind it."""
        topics: dict[str, list[str]] = defaultdict(list)
        with contextlib.suppress(queue.Empty):
            for _ in range(self._outgoing.maxsize):
                topic, names = self._outgoing.get(block=not topics, timeout=PAUSE_SECONDS)
                topics[topic] += names
        return topics

    def _receive(self, message: Json) -> None:
        if message["sender"] != self._id:
            for topic, names in message["topics"].items():
                self._deliver(topic, names)

    def _deliver(self, topic: str, names: Sequence[str]) -> None:
        for listener in self._listeners.get(topic, ()):  # a newer release may have more topics
            listener(names)
