"""Opens every connection to the broker, for the queues, the signals and Celery alike."""

import contextlib
import re
from typing import Any

import kombu

from jobs.messaging.broker_url import Parameters, parse_broker_url
from jobs.model.errors import BrokerUnavailable, ConfigurationError, first_line

TIMEOUT_SECONDS = 5
TRANSPORT_OPTIONS = {
    "global_keyprefix": "headrace:",
    # Message priorities are not used, because they differ from broker to broker. Each priority
    # level has its own queue instead.
    "priority_steps": [0],
    # Without these timeouts, a call to an unresponsive broker could block for ever.
    "socket_connect_timeout": TIMEOUT_SECONDS,
    "socket_timeout": TIMEOUT_SECONDS,
    "health_check_interval": TIMEOUT_SECONDS,
    "max_retries": 0,  # Callers retry in their own loops, which a shutdown can interrupt.
}
# The clients pass OpenSSL's error on only as text.
VERIFY_FAILED = re.compile(r"certificate verify failed: (.+?)\.? \(_ssl\.c")


class UntrustedBroker(BrokerUnavailable):
    """The broker's TLS certificate fails verification.

    It is a class of its own so that `Outage` logs it even after another error of the broker.
    """


class Connector:
    def __init__(self, url: str) -> None:
        self._servers = {name: _template(given) for name, given in parse_broker_url(url).items()}
        self._name = next(iter(self._servers))
        self.errors: tuple[type[Exception], ...] = (
            OSError,
            kombu.exceptions.KombuError,
            *self.template.connection_errors,
            *self.template.channel_errors,
        )

    @property
    def template(self) -> kombu.Connection:
        """Return the unopened connection of the server that was tried last."""
        return self._servers[self._name]

    @property
    def is_shared(self) -> bool:
        """Say whether other processes can reach this broker."""
        return bool(self.template.transport.driver_type != "memory")

    def connect(self, **overrides: Any) -> kombu.Connection:
        """Connect to the first server that answers, starting with the one that last did."""
        for name in sorted(self._servers, key=lambda name: name != self._name):
            self._name = name
            connection = self.template.clone(**overrides)
            try:
                _open(connection)
            except self.errors as error:
                self.discard(connection)
                failure = error
            except (TypeError, ValueError) as error:
                raise ConfigurationError(f"Cannot use --broker-url: {error}") from error
            else:
                return connection
        raise self.explain(failure) from failure

    def discard(self, connection: kombu.Connection) -> None:
        """Close a connection that may be broken."""
        with contextlib.suppress(*self.errors):
            connection.collect()

    def explain(self, error: Exception) -> BrokerUnavailable:
        """Return an error of one line that says what failed, and holds no password."""
        start = f"Cannot use the broker at {self._name}"
        if not (match := VERIFY_FAILED.search(str(error))):
            return BrokerUnavailable(f"{start}: {first_line(error)}")
        remedy = (
            "Use a name that the certificate has, or add ssl_check_hostname=false"
            if "mismatch" in match[1]
            else "To trust a private authority or a self-signed certificate, add ssl_ca_certs=FILE"
        )
        return UntrustedBroker(
            f"{start}: Its certificate is not trusted ({match[1]}). "
            f"{remedy} to the query of --broker-url"
        )


def check_connection(connection: kombu.Connection) -> None:
    """Make a round trip that fails if the broker is silent, or if it has become a replica.

    Publishing reveals neither: AMQP does not answer it, and a Redis replica accepts a signal but
    does not pass it to the master.
    """
    if connection.transport.driver_type == "amqp":
        connection.default_channel.basic_qos(prefetch_size=0, prefetch_count=0, a_global=False)
    else:
        connection.default_channel.queue_purge("headrace.check")


def _template(parameters: Parameters) -> kombu.Connection:
    options = TRANSPORT_OPTIONS | parameters.pop("transport_options", {})
    return kombu.Connection(
        **parameters, connect_timeout=TIMEOUT_SECONDS, transport_options=options
    )


def _open(connection: kombu.Connection) -> None:
    connection.ensure_connection(max_retries=0)
    if connection.transport.driver_type == "amqp":
        # py-amqp's own `read_timeout` waits for ever on a broker that stops within a frame.
        connection.connection.sock.settimeout(TIMEOUT_SECONDS)
    check_connection(connection)
