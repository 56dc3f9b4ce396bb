"""A chaos trial's PostgreSQL, with only those parts that the trial's faults need."""

import contextlib

from tests.support.postgresql import PgBouncer, ReplicatedPair, url_of
from tests.support.proxy import Proxy
from tests.support.servers import PostgreSQL
from tests.support.small_disk import small_disk

POOL_SIZE = 12


class DatabaseCluster:
    """One server or a replicated pair. Each is behind a proxy, and may have a pooler of its own."""

    def __init__(self, *, has_standby=False, has_poolers=False, disk_bytes=0):
        self._has_standby, self._has_poolers = has_standby, has_poolers
        self._disk_bytes = disk_bytes
        self.pair, self.poolers = None, []

    def __enter__(self):
        with contextlib.ExitStack() as exits:
            enter = exits.enter_context

            def new_disk():
                return enter(small_disk(self._disk_bytes)) if self._disk_bytes else None

            if self._has_standby:
                self.pair = enter(ReplicatedPair([new_disk(), new_disk()]))
            self.servers = self.pair.servers if self.pair else [enter(PostgreSQL(new_disk()))]
            if self._has_poolers:
                self.poolers = [enter(PgBouncer(server, POOL_SIZE)) for server in self.servers]
            self.proxies = [enter(Proxy(host.port)) for host in self.poolers or self.servers]
            self.url = url_of(self.proxies)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *_):
        self._exits.close()

    @property
    def primary(self):
        return self.pair.primary if self.pair else self.servers[0]

    @property
    def pooler(self):
        return self.poolers[self.servers.index(self.primary)]
