"""Opens connections to SQLite or PostgreSQL, and hides the few differences between them."""

import contextlib
import fcntl
import select
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psycopg
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from jobs.model.errors import ConfigurationError, DatabaseUnavailable, DiskFull, first_line

RESERVATION_LOCK = int.from_bytes(b"hr-serve")
POSTGRESQL_DEFAULTS = {
    "connect_timeout": "5",
    # Without TCP keepalives, a connection to a machine that has vanished hangs for hours.
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "tcp_user_timeout": "30000",
}
POSTGRESQL_SETTINGS = {
    # These settings make the planner prefer plain index scans. A table can grow a thousandfold
    # before its statistics are updated, and a plan that was made for the small table would then
    # read all of the large table.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "jit": "off",
    # A process that freezes or vanishes during a transaction must not keep its locks.
    "idle_in_transaction_session_timeout": "10s",
    "tcp_keepalives_idle": "10s",
    "tcp_keepalives_interval": "5s",
    "tcp_user_timeout": "30s",
    "lock_timeout": "20s",
}


class now(FunctionElement[float]):
    """The current Unix time in seconds on the database's clock, which all machines share."""

    type = sa.Double()
    inherit_cache = True


@compiles(now, "postgresql")
def _postgresql_now(*_: Any, **__: Any) -> str:
    return "date_part('epoch', statement_timestamp())"


@compiles(now, "sqlite")
def _sqlite_now(*_: Any, **__: Any) -> str:
    return "round((julianday('now') - 2440587.5) * 86400, 3)"


class Database:
    def __init__(self, url: str) -> None:
        try:
            parsed = sa.make_url(url)
        except (sa.exc.ArgumentError, ValueError):
            raise ConfigurationError("--database-url is not a URL") from None
        self.name = parsed.set(query={}).render_as_string(hide_password=True)
        self.file: Path | None = None
        if parsed.get_backend_name() in ("postgresql", "postgres"):
            self._engine = _open_postgresql(parsed)
        elif (
            parsed.get_backend_name() == "sqlite" and (parsed.database or ":memory:") != ":memory:"
        ):
            self.file = Path(str(parsed.database))
            self._engine = _open_sqlite(self.file)
        else:
            raise ConfigurationError("--database-url must be postgresql://… or sqlite:///FILE")
        self._reservation = contextlib.ExitStack()
        # SQLite allows one writer at a time. This process's threads wait on a lock, which is faster
        # than SQLite's sleeping and retrying.
        self._write_lock = threading.Lock() if self.file else contextlib.nullcontext()

    @classmethod
    def in_folder(cls, folder: Path) -> "Database":
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigurationError(f"Cannot use {folder} for data: {error.strerror}") from error
        url = sa.URL.create("sqlite", database=str(folder.resolve() / "headrace.db"))
        return cls(url.render_as_string())

    @contextlib.contextmanager
    def read(self) -> Iterator[sa.Connection]:
        """Yield a connection in autocommit mode, and raise DatabaseUnavailable on an outage."""
        try:
            with self._connect() as connection:
                yield connection
        except sa.exc.TimeoutError as error:
            raise DatabaseUnavailable(f"The database at {self.name} is too busy") from error
        except sa.exc.DBAPIError as error:
            if isinstance(error, sa.exc.IntegrityError | sa.exc.DataError):
                raise
            if _is_disk_full(error.orig):
                raise DiskFull(f"The disk of the database at {self.name} is full") from error
            reason = first_line(error.orig or error)
            raise DatabaseUnavailable(
                f"Cannot use the database at {self.name}: {reason}"
            ) from error

    @contextlib.contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """Run the block in one transaction, which is durably committed when the block ends."""
        with self._write_lock, self.read() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE" if self.file else "BEGIN")
            yield connection
            # If the block raises, the COMMIT is skipped and the connection pool rolls back.
            connection.exec_driver_sql("COMMIT")

    def insert(self, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
        """Return this dialect's INSERT, which has the `on_conflict_*` methods."""
        return (sqlite if self.file else postgresql).insert(table)  # type: ignore[no-any-return]

    def ping(self) -> None:
        with self.read() as connection:
            connection.execute(sa.select(1))

    def reserve(self) -> None:
        """Take an exclusive lock on the database until `close`, or raise ConfigurationError.

        The lock only keeps out other processes that also call `reserve`.
        """
        if self.file:
            try:
                lock = self._reservation.enter_context(Path(f"{self.file}.lock").open("w"))  # noqa: SIM115
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                remedy = "choose another --data-dir"
            except OSError as error:
                raise ConfigurationError(f"Cannot use {self.file}: {error.strerror}") from error
        else:
            connection = self._reservation.enter_context(self.read())
            if connection.scalar(sa.select(sa.func.pg_try_advisory_lock(RESERVATION_LOCK))):
                return
            remedy = "give both the same --broker-url"
        raise ConfigurationError(
            f"Another Headrace is using {self.file or self.name}; stop it, or {remedy}"
        )

    def close(self) -> None:
        self._reservation.close()
        self._engine.dispose()

    def _connect(self) -> sa.Connection:
        try:
            return self._engine.connect()
        # SQLAlchemy raises this if it replaced a dropped connection and the new one dropped too.
        except sa.exc.InvalidRequestError as error:
            raise DatabaseUnavailable(f"Cannot use the database at {self.name}: {error}") from error


def _is_disk_full(error: BaseException | None) -> bool:
    code = getattr(error, "sqlite_errorcode", None)
    return code == sqlite3.SQLITE_FULL or isinstance(error, psycopg.errors.DiskFull)


def _open_postgresql(url: sa.URL) -> sa.Engine:
    url = url.set(drivername="postgresql+psycopg", query={**POSTGRESQL_DEFAULTS, **url.query})
    engine = _open(url, connect_args={"client_encoding": "utf8"})

    @sa.event.listens_for(engine, "checkout")
    def replace_if_dropped(connection: psycopg.Connection[Any], *_: object) -> None:
        # An idle connection that has something to read has most likely been closed by the server.
        # Unlike `pool_pre_ping`, this check costs no round trip.
        poller = select.poll()
        poller.register(connection, select.POLLIN)
        if poller.poll(0):
            raise sa.exc.InvalidatePoolError

    @sa.event.listens_for(engine, "before_cursor_execute", named=True)
    def choose_format(cursor: psycopg.Cursor[Any], context: Any, **_: object) -> None:
        # A query that reads bytes asks for the binary format, because the default text format
        # sends each byte as two hexadecimal digits.
        if context.execution_options.get("binary"):
            cursor.format = psycopg.pq.Format.BINARY

    @sa.event.listens_for(engine, "connect")
    def configure(connection: psycopg.Connection[Any], _: object) -> None:
        connection.execute(";".join(f"SET {k} = '{v}'" for k, v in POSTGRESQL_SETTINGS.items()))

    return engine


def _open_sqlite(file: Path) -> sa.Engine:
    engine = _open(sa.URL.create("sqlite", database=str(file)), connect_args={"timeout": 30})

    @sa.event.listens_for(engine, "connect")
    def make_durable(connection: sqlite3.Connection, _: object) -> None:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")

    return engine


def _open(url: sa.URL, **options: Any) -> sa.Engine:
    return sa.create_engine(
        url,
        isolation_level="AUTOCOMMIT",
        # Parameters hold users' prompts, which must not appear in logged errors.
        hide_parameters=True,
        pool_size=8,
        max_overflow=8,
        pool_timeout=10,
        **options,
    )
