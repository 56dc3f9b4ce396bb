"""Connects to PostgreSQL, directly or through a pooler, and gives every query a deadline."""

import contextlib
import math
import re
import select
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import psycopg
import sqlalchemy as sa
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_attempts

from jobs.model.errors import (
    ConfigurationError,
    DatabaseUnavailable,
    DiskFull,
    Unavailable,
    first_line,
)

RESERVATION_LOCK = int.from_bytes(b"hr-serve")
# Connecting has a shorter deadline than a query, so that the next of several hosts is tried soon.
CONNECT_SECONDS = 5
CONNECTION_DEFAULTS = {
    # Without TCP keepalives, a connection to a machine that has vanished looks open for hours.
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "tcp_user_timeout": "30000",
}
SETTINGS = {
    # These settings make the planner prefer plain index scans. A table can grow a thousandfold
    # before its statistics are updated, and a plan that was made for the small table would then
    # read all of the large table.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "jit": "off",
    # A process that freezes or vanishes during a transaction must not keep its locks.
    "idle_in_transaction_session_timeout": "10s",
}
# Behind a pooler, these would apply to the pooler's own connection, so they are not set there.
SOCKET_SETTINGS = {
    "tcp_keepalives_idle": "10s",
    "tcp_keepalives_interval": "5s",
    "tcp_user_timeout": "30s",
}
# The server cancels a statement at its deadline. The client waits this much longer for the error.
REPLY_SECONDS = 1.0
# A statement is prepared once it has run this often. Behind a pooler, none is prepared.
PREPARE_AFTER = 5
# These are the SQLSTATE classes and codes of errors that may pass if the query is tried again.
TRANSIENT_STATES = (
    "08",  # The connection failed. PgBouncer reports all its errors in this class.
    "25006",  # The server is read-only.
    "25P03",  # The transaction was idle for too long.
    "40",  # The transaction was rolled back, as after a deadlock.
    "53",  # The server lacks memory, disk space or connections.
    "55P03",  # A lock is not available.
    "57",  # The statement was cancelled, or the server is starting or stopping.
    "58",  # The server's operating system reported an error.
)
DESCRIBE_SESSION = "SELECT pg_backend_pid(), current_setting('transaction_read_only')::boolean"
# The user and the password end where SQLAlchemy ends them, since either may hold a comma.
URL_PARTS = re.compile(r"(postgres[\w+]*://(?:[^:/]*(?::[^@]*)?@)?)([^/?]*)([^?]*)\??(.*)")
HOST_AND_PORT = re.compile(r"(?:\[(.+)\]|([^:]+))(?::(\d+))?")

Result = TypeVar("Result")


class Connection(psycopg.Connection[Any]):
    """A connection that gives up on a reply after `timeout` seconds.

    TCP's own timeouts miss a proxy that acknowledges packets but forwards none.
    """

    timeout = math.inf
    is_pooled = False

    def wait(self, gen: PQGen[Result], *arguments: Any, **options: Any) -> Result:
        return super().wait(self._until_deadline(gen), *arguments, **options)

    def _until_deadline(self, steps: PQGen[Result]) -> PQGen[Result]:
        # psycopg resumes this generator several times a second, even if nothing has arrived.
        deadline = time.monotonic() + self.timeout + REPLY_SECONDS
        try:
            awaited = next(steps)
            while True:
                awaited = steps.send((yield awaited))
                if time.monotonic() > deadline:
                    self.pgconn.finish()
                    raise psycopg.OperationalError(
                        f"no reply in {self.timeout:g} seconds (--database-timeout)"
                    )
        except StopIteration as end:
            result: Result = end.value
            return result


class PostgreSQLBackend:
    file = None
    write_lock = contextlib.nullcontext()

    def __init__(self, url: sa.URL, timeout: float, **pool: Any) -> None:
        self._timeout = timeout
        query: dict[str, Any] = CONNECTION_DEFAULTS | dict(url.query)
        query.setdefault("connect_timeout", str(min(CONNECT_SECONDS, math.ceil(timeout))))
        url = url.set(drivername="postgresql+psycopg", query=query)
        self.engine = sa.create_engine(url, connect_args={"client_encoding": "utf8"}, **pool)
        sa.event.listen(self.engine, "do_connect", self._connect)
        sa.event.listen(self.engine, "checkout", _replace_if_dropped)
        sa.event.listen(self.engine, "handle_error", _reconnect_if_read_only)
        sa.event.listen(self.engine, "before_cursor_execute", _choose_format, named=True)

    @contextlib.contextmanager
    def transaction(
        self, connection: sa.Connection, *, writes: bool, timeout: float | None
    ) -> Iterator[None]:
        """Apply the settings and the deadline to the block's statements.

        A pooler lends its server connections to other clients between transactions. Settings must
        then be local to a transaction, so even a read needs one.
        """
        driver: Any = connection.connection.dbapi_connection
        local = _settings(timeout or self._timeout) if driver.is_pooled or timeout else {}
        if not (writes or local):
            yield
            return
        connection.exec_driver_sql(";".join(["BEGIN", *_commands("SET LOCAL", local)]))
        driver.timeout = timeout or self._timeout
        try:
            yield
            # If the block raises, the COMMIT is skipped and the connection pool rolls back.
            connection.exec_driver_sql("COMMIT")
        finally:
            driver.timeout = self._timeout

    def reserve(self, stack: contextlib.ExitStack) -> bool:
        # The lock belongs to a transaction, because a pooler would keep a session's lock after
        # this process has gone. The transaction is idle and holds no snapshot.
        connection = stack.enter_context(self.engine.connect())
        connection.exec_driver_sql(
            "BEGIN ISOLATION LEVEL READ COMMITTED;SET LOCAL idle_in_transaction_session_timeout = 0"
        )
        lock = f"SELECT pg_try_advisory_xact_lock({RESERVATION_LOCK})"
        if not (is_reserved := bool(connection.exec_driver_sql(lock).scalar())):
            connection.close()
        return is_reserved

    def check_writable(self, connection: sa.Connection) -> None:
        # A read-only server refuses this statement, although it would lock no row.
        connection.exec_driver_sql("SELECT FROM leases WHERE false FOR UPDATE")

    def outage_of(self, error: BaseException | None) -> type[Unavailable] | None:
        """Return the kind of outage that the driver's error means, or None for a faulty query."""
        if isinstance(error, psycopg.errors.DiskFull):
            return DiskFull
        if state := getattr(error, "sqlstate", None):
            is_transient = state.startswith(TRANSIENT_STATES)
        else:
            # psycopg raises InternalError if a server and its pooler both report why they hang up.
            is_transient = isinstance(error, psycopg.OperationalError | psycopg.InternalError)
        return DatabaseUnavailable if is_transient else None

    def _connect(self, dialect: Any, _: object, arguments: object, options: Any) -> Connection:
        """Connect to the one host, or to the first of several that accepts writes.

        libpq's `target_session_attrs` cannot choose the host. It trusts what a server reports at
        login, and PgBouncer goes on repeating what it was told before a failover.
        """
        if "," not in options.get("host", ""):
            return self._connect_to(options, needs_writes=False)
        failures = []
        for attempt in conninfo_attempts(options):
            try:
                return self._connect_to(attempt, needs_writes=True)
            except psycopg.OperationalError as error:
                port = attempt.get("port") or 5432
                failures.append(f"{attempt['host']} port {port}: {first_line(error)}")
        raise psycopg.OperationalError("; ".join(failures))

    def _connect_to(self, options: dict[str, Any], *, needs_writes: bool) -> Connection:
        options = {**options, "autocommit": True, "prepare_threshold": None}
        connection = Connection.connect(**options)
        connection.timeout = min(CONNECT_SECONDS, self._timeout)
        try:
            ((process_id, is_read_only),) = connection.execute(DESCRIBE_SESSION)
            if is_read_only and needs_writes:
                raise psycopg.OperationalError("the server is read-only")
            # A pooler reports a made-up process id, as its clients share the server's processes.
            connection.is_pooled = process_id != connection.info.backend_pid
            if not connection.is_pooled:
                settings = _settings(self._timeout) | SOCKET_SETTINGS
                connection.execute(";".join(_commands("SET", settings)))
                connection.prepare_threshold = PREPARE_AFTER
        except psycopg.Error:
            connection.close()
            raise
        connection.timeout = self._timeout
        return connection


def with_hosts_in_query(url: str) -> str:
    """Rewrite libpq's `postgresql://h1:5432,h2:5432/db` in the form that SQLAlchemy can parse."""
    if not (match := URL_PARTS.fullmatch(url)) or "," not in match[2]:
        return url
    start, addresses, path, query = match.groups()
    found = [HOST_AND_PORT.fullmatch(address) for address in addresses.split(",")]
    if None in found:
        raise ConfigurationError("--database-url should list its hosts like h1:5432,h2:5432")
    hosts = ",".join(address[1] or address[2] for address in filter(None, found))
    ports = ",".join(address[3] or "5432" for address in filter(None, found))
    return f"{start}{path or '/'}?host={hosts}&port={ports}&{query}"


def _settings(timeout: float) -> dict[str, str]:
    return SETTINGS | {"statement_timeout": f"{round(timeout * 1000)}ms"}


def _commands(verb: str, settings: dict[str, str]) -> list[str]:
    return [f"{verb} {name} = '{value}'" for name, value in settings.items()]


def _replace_if_dropped(connection: Connection, *_: object) -> None:
    # An idle connection that has something to read has most likely been closed by the server.
    # Unlike `pool_pre_ping`, this check costs no round trip.
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    if poller.poll(0):
        raise sa.exc.InvalidatePoolError


def _reconnect_if_read_only(context: sa.engine.ExceptionContext) -> None:
    # After a failover, new connections may reach the new primary, so the pool drops all of its own.
    if isinstance(context.original_exception, psycopg.errors.ReadOnlySqlTransaction):
        context.is_disconnect = True


def _choose_format(cursor: psycopg.Cursor[Any], context: Any, **_: object) -> None:
    # A query that reads bytes asks for the binary format, because the default text format sends
    # each byte as two hexadecimal digits.
    if context.execution_options.get("binary"):
        cursor.format = psycopg.pq.Format.BINARY
