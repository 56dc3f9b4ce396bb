"""The broker's queues of job ids, one per model and tier (priority level), used through kombu."""

import contextlib
import re
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import kombu

from jobs.messaging.connector import Connector, check_connection
from jobs.model.job import Tier

# A connection that is in use is checked this often.
CHECK_SECONDS = 5

JOB_ID = re.compile("job_[0-9a-f]{32}")
SIZE_FIELD = re.compile("bytes=([0-9]{1,18})")

JobIds = list[str]


class JobMessage(NamedTuple):
    """The ids of jobs that go to the same worker, and the total size of those jobs' bodies."""

    job_ids: JobIds
    body_bytes: int = 0

    @classmethod
    def read(cls, text: str) -> Self:
        return cls(JOB_ID.findall(text), sum(map(int, SIZE_FIELD.findall(text))))

    @property
    def text(self) -> bytes:
        return f"{' '.join(self.job_ids)} bytes={self.body_bytes}".encode()


class Queue(NamedTuple):
    model: str
    tier: Tier
    # While a model's workers differ in their weights, pinned lines go through a queue that only
    # the workers with this fingerprint pull from.
    fingerprint: str = ""

    @property
    def name(self) -> str:
        pin = f"@{self.fingerprint}" if self.fingerprint else ""
        return f"jobs.{self.tier.name.lower()}{pin}.{self.model}"


class Broker:
    """A broker connection that opens on first use, and reopens after a failure.

    It is not thread-safe, so each thread needs its own `Broker`.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self._connector = Connector(url)
        self._connection: kombu.Connection | None = None
        self._check_at = 0.0
        self._declared: set[Queue] = set()

    @property
    def is_shared(self) -> bool:
        """Say whether other processes can reach this broker."""
        return self._connector.is_shared

    def publish(self, queue: Queue, messages: list[JobMessage]) -> None:
        with self._channel_for(queue) as channel:
            # The default exchange is used because it needs no bindings. Another exchange would lose
            # its bindings if Redis were flushed.
            producer = kombu.Producer(channel, routing_key=queue.name, auto_declare=False)
            with producer.batch():
                for message in messages:
                    producer.publish(message.text, content_type="text/plain", delivery_mode=1)

    def pop(self, queue: Queue) -> JobMessage | None:
        """Take the queue's oldest message, if it has any.

        No acknowledgement is needed, because the database records which worker holds a job.
        """
        with self._channel_for(queue) as channel:
            if (message := channel.basic_get(queue.name, no_ack=True)) is None:
                return None
        body = message.body
        return JobMessage.read(body if isinstance(body, str) else body.decode("latin-1"))

    def depth(self, queue: Queue) -> int:
        with self.connected() as connection:
            return _declare(connection.default_channel, queue)

    def ping(self) -> None:
        with self.connected() as connection:
            check_connection(connection)

    def close(self) -> None:
        if self._connection is not None:
            self._connector.discard(self._connection)
        self._connection = None
        self._declared.clear()

    @contextlib.contextmanager
    def connected(self) -> Iterator[kombu.Connection]:
        connection = self._connection = self._connection or self._connector.connect()
        try:
            if time.monotonic() >= self._check_at:
                check_connection(connection)
                self._check_at = time.monotonic() + CHECK_SECONDS
            yield connection
        except self._connector.errors as error:
            self.close()
            raise self._connector.explain(error) from error

    @contextlib.contextmanager
    def _channel_for(self, queue: Queue) -> Iterator[Any]:
        with self.connected() as connection:
            if queue not in self._declared:
                _declare(connection.default_channel, queue)
                self._declared.add(queue)
            yield connection.default_channel


def _declare(channel: Any, queue: Queue) -> int:
    """Make sure that the queue exists, and return its depth."""
    return int(channel.queue_declare(queue.name, durable=True, auto_delete=False).message_count)
