"""Runs Celery as a pool of threads in this process, with no result backend and no schedule."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import celery
import kombu
from celery.worker import consumer, state
from kombu.transport import memory

from jobs.messaging.broker import Broker
from jobs.messaging.connector import TIMEOUT_SECONDS, Connector, check_connection
from jobs.model.errors import Outage, Unavailable

log = logging.getLogger(__name__)

QUEUE = "headrace.tasks"
RECONNECT_SECONDS = 0.5
# The in-memory broker blocks for at most this long while it waits for a task.
WAIT_SECONDS = 1.0

Task = Callable[..., None]


class CeleryApp:
    def __init__(self, broker_url: str, tasks: Iterable[Task], threads: int) -> None:
        self._broker = Broker(broker_url)
        self._threads = threads
        self._send_lock = threading.Lock()
        self._app = ConnectedCelery(Connector(broker_url))
        self._app.conf.update(
            broker_heartbeat=TIMEOUT_SECONDS,  # AMQP's heartbeats reveal a silent broker.
            broker_channel_error_retry=True,
            accept_content=["json"],
            task_default_queue=QUEUE,
            task_ignore_result=True,
            task_publish_retry=False,
            worker_enable_remote_control=False,
        )
        for task in (*tasks, _wake_up):
            self._app.task(name=task.__name__, shared=False, lazy=False)(_with_outage_logging(task))
        # Celery imports its parts on first use, and Python may report a deadlock if the sender's
        # and the worker's threads do so at once. So what the sender needs is loaded here.
        _ = self._app.amqp.send_task_message, self._app.backend

    def send(self, task: Task, *arguments: object) -> None:
        with self._send_lock, self._broker.connected() as connection:
            producer = kombu.Producer(connection.default_channel, auto_declare=False)
            self._app.send_task(task.__name__, arguments, producer=producer, ignore_result=True)

    def run_worker(self, stopping: threading.Event) -> None:
        def stop_at_shutdown() -> None:
            stopping.wait()
            state.should_stop = 0
            with contextlib.suppress(Unavailable):
                for _ in range(2):
                    self.send(_wake_up)

        self._app.set_default()  # The pool's threads look up the default app.
        state.should_stop = None
        worker = self._app.WorkController(
            pool_cls="threads",
            consumer_cls=ReconnectingConsumer,
            concurrency=self._threads,
            without_gossip=True,
            without_heartbeat=True,
            without_mingle=True,
        )
        threading.Thread(target=stop_at_shutdown, daemon=True).start()
        worker.start()


class ConnectedCelery(celery.Celery):  # type: ignore[misc]
    """Takes its connections from a `Connector`, whatever CELERY_BROKER_URL may say."""

    def __init__(self, connector: Connector) -> None:
        super().__init__("headrace", set_as_current=False, fixups=[])
        self.connector = connector
        self.overrides = {} if connector.is_shared else {"transport": BlockingMemoryTransport}

    def connection_for_read(self, *_: object, **__: object) -> kombu.Connection:
        return self.connector.template.clone(**self.overrides)

    connection_for_write = connection_for_read


class ReconnectingConsumer(consumer.Consumer):  # type: ignore[misc]
    """Logs an outage once, and retries promptly. Celery's own consumer backs off to 30 seconds."""

    app: ConnectedCelery

    def connection_for_read(self, heartbeat: float | None = None) -> kombu.Connection:
        outage = Outage("Running tasks")
        while True:
            with outage:
                return self.app.connector.connect(heartbeat=heartbeat, **self.app.overrides)
            state.maybe_shutdown()
            time.sleep(RECONNECT_SECONDS)

    def stop(self) -> None:
        # A clean stop takes five round trips, and a silent broker would let each one time out.
        if self.connection:
            try:
                check_connection(self.connection)
            except self.app.connector.errors:
                self.app.connector.discard(self.connection)
        super().stop()


def _wake_up() -> None:
    """Do nothing but wake the Celery worker at shutdown.

    Celery checks `should_stop` only between messages, and then waits for one more message.
    """


def _with_outage_logging(task: Task) -> Task:
    def run(*arguments: object) -> None:
        try:
            task(*arguments)
        except Unavailable as error:
            log.warning("%s will run again. %s", task.__name__, error)

    return run


class BlockingChannel(memory.Channel):  # type: ignore[misc]
    def _get(self, queue: str, timeout: float | None = None) -> Any:
        return self._queue_for(queue).get(timeout=WAIT_SECONDS)


class BlockingMemoryTransport(memory.Transport):  # type: ignore[misc]
    """An in-memory broker that blocks until a task arrives instead of polling.

    Use it only for a consumer of one queue: waiting on an empty queue would delay the others.
    """

    Channel = BlockingChannel
    polling_interval = 0.001
