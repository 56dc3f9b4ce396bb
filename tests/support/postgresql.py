"""PostgreSQL as people run it: behind a pooler, with a standby, and with a snapshot held open."""

import contextlib
import shutil

import psycopg
import sqlalchemy as sa

from jobs.db.database import Database
from jobs.db.tables.fleet import leases
from jobs.model.errors import Outage
from tests.support.servers import PostgreSQL, Server, program
from tests.support.waiting import eventually

PGBOUNCER_INI = """
[databases]
* = host=127.0.0.1 port={server_port}

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = users
pool_mode = transaction
default_pool_size = {pool_size}
max_client_conn = 500
server_login_retry = 0.2
log_connections = 0
log_disconnections = 0
"""


class PgBouncer(Server):
    """PgBouncer in transaction mode, with `pool_size` connections to each database of `server`."""

    user = PostgreSQL.user
    stop = Server.kill  # What a signal does depends on PgBouncer's version.

    def __init__(self, server, pool_size):
        self._program = program("pgbouncer")
        super().__init__()
        config = PGBOUNCER_INI.format(server_port=server.port, port=self.port, pool_size=pool_size)
        (self.folder / "pgbouncer.ini").write_text(config)
        (self.folder / "users").write_text('"headrace" ""')
        if self.user:
            shutil.chown(self.folder, self.user)

    def command(self):
        return [self._program, "pgbouncer.ini"]

    def ping(self):
        psycopg.connect(url_of([self])).close()


class ReplicatedPair:
    """A primary and a streaming standby. A commit waits for the standby, so none is ever lost."""

    def __init__(self, disks=(None, None)):
        self._disks = disks

    def __enter__(self):
        with contextlib.ExitStack() as exits:
            self.primary = exits.enter_context(PostgreSQL(self._disks[0]))
            self.primary.configure(synchronous_standby_names="*", wal_retrieve_retry_interval=100)
            self.standby = exits.enter_context(PostgreSQL(self._disks[1], self.primary))
            self.servers = self.primary, self.standby
            self.wait_for_standby()
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *_):
        self._exits.close()

    def wait_for_standby(self):
        in_step = (
            "SELECT 1 FROM pg_stat_replication WHERE state = 'streaming' AND sync_state = 'sync'"
        )
        eventually(lambda: self.primary.execute(in_step))

    def promote(self):
        """Promote the standby of a dead primary, and rebuild that server as the new standby."""
        self.primary, self.standby = self.standby, self.primary
        assert self.primary.execute("SELECT pg_promote()") == (True,)
        self.standby.copy_from(self.primary)
        self.standby.start()
        self.wait_for_standby()


def url_of(hosts, name="postgres"):
    """Return the URL of a database on one or more servers, poolers or proxies."""
    return f"postgresql://headrace@{','.join(f'127.0.0.1:{host.port}' for host in hosts)}/{name}"


@contextlib.contextmanager
def open_snapshot(url):
    """Hold a snapshot, as `pg_dump` does. No row version that it can see is vacuumed meanwhile."""
    with contextlib.closing(psycopg.connect(url, autocommit=True)) as connection:
        connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        yield


def through(host, url):
    """Return the URL of the same database, reached through a pooler or a proxy."""
    return url_of([host], url.rpartition("/")[2])


def opened(url, **options):
    return contextlib.closing(Database(url, **options))


def rows(url, query):
    with psycopg.connect(url, autocommit=True) as connection:
        return connection.execute(query).fetchall()


def write(database):
    """Commit a write, and return the port of the server that took it."""
    with database.write() as connection:
        connection.execute(leases.delete())
        return connection.scalar(sa.select(sa.func.inet_server_port()))


def once_available(action):
    def attempt():
        with Outage("The test"):
            return action()

    return eventually(attempt)
