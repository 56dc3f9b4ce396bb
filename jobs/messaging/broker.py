"""The broker's queues of job ids, one per model and tier (priority level), used through kombu."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import kombu

from jobs.model.errors import BrokerUnavailable, ConfigurationError, first_line
from jobs.model.job import Tier

IN_MEMORY = "memory://"
SCHEMES = ("memory", "redis", "rediss", "amqp", "amqps")
TIMEOUT_SECONDS = 5
TRANSPORT_OPTIONS = {
    "global_keyprefix": "headrace:",
    # Message priorities are not used, because they differ from broker to broker. Each priority
    # level has its own queue instead.
    "priority_steps": [0],
    # Without these timeouts, a call to an unresponsive broker could block for ever.
    "socket_connect_timeout": TIMEOUT_SECONDS,
    "socket_timeout": TIMEOUT_SECONDS,
    "read_timeout": TIMEOUT_SECONDS,
    "write_timeout": TIMEOUT_SECONDS,
    "max_retries": 0,  # Callers retry in their own loops, which a shutdown can interrupt.
}

JOB_ID = re.compile("job_[0-9a-f]{32}")

JobIds = list[str]  # A broker message holds one list of job ids.


class Queue(NamedTuple):
    model: str
    tier: Tier

    @property
    def name(self) -> str:
        return f"jobs.{self.tier.name.lower()}.{self.model}"


class Broker:
    """A broker connection that opens on first use, and reopens after a failure.

    It is not thread-safe, so each thread needs its own `Broker`.
    """

    def __init__(self, url: str) -> None:
        if url.partition("://")[0] not in SCHEMES:
            raise ConfigurationError("--broker-url must be redis://…, amqp://… or memory://")
        # A URL without a host gets "localhost", because kombu would otherwise warn.
        self.url = f"{url}localhost" if url.endswith("://") else url
        try:
            self._template = kombu.Connection(
                self.url,
                connect_timeout=TIMEOUT_SECONDS,
                transport_options=TRANSPORT_OPTIONS,
            )
        except ValueError:
            raise ConfigurationError("--broker-url is not a URL") from None
        except TypeError as error:
            raise ConfigurationError(f"--broker-url has an unknown option: {error}") from None
        self._connection: kombu.Connection | None = None
        self._declared: set[Queue] = set()

    @property
    def is_shared(self) -> bool:
        """Say whether other processes can reach this broker."""
        return not self.url.startswith(IN_MEMORY)

    def publish(self, queue: Queue, messages: list[JobIds]) -> None:
        with self._channel_for(queue) as channel:
            # The default exchange is used because it needs no bindings. Another exchange would lose
            # its bindings if Redis were flushed.
            producer = kombu.Producer(channel, routing_key=queue.name, auto_declare=False)
            with producer.batch():
                for job_ids in messages:
                    body = " ".join(job_ids).encode()
                    producer.publish(body, content_type="text/plain", delivery_mode=1)

    def pull(self, queue: Queue, limit: int) -> list[str]:
        """Take whole messages until they hold at least `limit` job ids, or the queue is empty.

        No acknowledgement is needed, because the database records which worker holds a job.
        """
        job_ids: list[str] = []
        with self._channel_for(queue) as channel:
            while len(job_ids) < limit and (message := channel.basic_get(queue.name, no_ack=True)):
                body = message.body
                job_ids += JOB_ID.findall(body if isinstance(body, str) else body.decode("latin-1"))
        return job_ids

    def depth(self, queue: Queue) -> int:
        with self.connected() as connection:
            return _declare(connection.default_channel, queue)

    def ping(self) -> None:
        with self.connected() as connection:
            try:
                # Reading this property opens the channel, which tests the connection.
                connection.default_channel  # noqa: B018
            except (TypeError, ValueError) as error:
                raise ConfigurationError(f"Cannot use --broker-url: {error}") from error

    def close(self) -> None:
        if self._connection is not None:
            self._connection.collect()
        self._connection = None
        self._declared.clear()

    @contextlib.contextmanager
    def connected(self) -> Iterator[kombu.Connection]:
        connection = self._connection = self._connection or self._template.clone()
        failures = (OSError, kombu.exceptions.KombuError)
        try:
            yield connection
        except (*failures, *connection.connection_errors, *connection.channel_errors) as error:
            self.close()
            where = self._template.as_uri()  # `as_uri` hides the password.
            raise BrokerUnavailable(
                f"Cannot use the broker at {where}: {first_line(error)}"
            ) from error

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
