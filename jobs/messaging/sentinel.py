"""A kombu transport for Redis Sentinel, which looks up the master for every new socket.

kombu's own transport starts from the first sentinel after each failure, so a silent one delays
every reconnection. Its errors also bury their cause in a dump of each sentinel's options.
"""

from typing import Any

import redis
from kombu.transport import redis as kombu_redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError, SentinelConnectionPool, SentinelManagedConnection

from jobs.model.errors import first_line

Address = tuple[str, int]

# This is short because the sentinels are asked one after another.
TIMEOUT_SECONDS = 2


class Sentinels:
    def __init__(
        self,
        addresses: list[Address],
        username: str | None,
        password: str | None,
        tls: dict[str, Any],
    ) -> None:
        self._addresses = addresses
        self._options: dict[str, Any] = {
            "username": username,
            "password": password,
            "ssl": bool(tls),
            "socket_connect_timeout": TIMEOUT_SECONDS,
            "socket_timeout": TIMEOUT_SECONDS,
            "retry": Retry(NoBackoff(), retries=0),
            "decode_responses": True,
            **tls,
        }

    def discover_master(self, name: str) -> Address:
        """Return the master's address. The sentinel that knows it is asked first next time."""
        addresses, causes = self._addresses, []
        for index, (host, port) in enumerate(addresses):
            try:
                with redis.Redis(host, port, **self._options) as sentinel:
                    master = sentinel.sentinel_masters().get(name)
            except redis.RedisError as error:
                causes.append(f"{host}:{port}: {first_line(error).rstrip('.')}")
                continue
            if master and not master["is_sdown"]:
                self._addresses = addresses[index:] + addresses[:index]
                return master["ip"], master["port"]
            causes.append(f"{host}:{port}: {'It is down' if master else 'The name is unknown'}")
        raise MasterNotFoundError(f"No sentinel has the master {name!r} ({'; '.join(causes)})")


class SentinelChannel(kombu_redis.Channel):  # type: ignore[misc]
    from_transport_options = (
        *kombu_redis.Channel.from_transport_options,
        "sentinels",
        "master_name",
    )
    connection_class = SentinelManagedConnection
    connection_class_ssl = kombu_redis.SentinelManagedSSLConnection

    def _get_pool(self, asynchronous: bool = False) -> SentinelConnectionPool:
        parameters = self._connparams(asynchronous)
        del parameters["host"], parameters["port"]
        self.keyprefix_fanout: str = self.keyprefix_fanout.format(db=parameters["db"])
        return SentinelConnectionPool(  # type: ignore[no-untyped-call]
            self.master_name, self.sentinels, **parameters
        )


class SentinelTransport(kombu_redis.Transport):  # type: ignore[misc]
    Channel = SentinelChannel
