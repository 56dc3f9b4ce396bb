"""The database that all processes share. It hides the differences of SQLite and PostgreSQL."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from jobs.db.postgresql import PostgreSQLBackend, with_hosts_in_query
from jobs.db.postgresql_space import PostgreSQLSpace
from jobs.db.space import DiskSpace
from jobs.db.sqlite import SQLiteBackend
from jobs.db.sqlite_space import SQLiteSpace
from jobs.model.errors import (
    ConfigurationError,
    DatabaseUnavailable,
    DiskFull,
    QueryFailed,
    first_line,
)
from jobs.model.limits import DATABASE_TIMEOUT

POOL = {
    "isolation_level": "AUTOCOMMIT",
    # Parameters hold users' prompts, which must not appear in logged errors.
    "hide_parameters": True,
    "pool_size": 8,
    "max_overflow": 8,
    "pool_timeout": 10,
}

Row = sa.Row[*tuple[Any, ...]]


class now(FunctionElement[float]):
    """The current Unix time in seconds on the database's clock, which all machines share."""

    type = sa.Double()
    inherit_cache = True


class precise_now(FunctionElement[float]):
    """Like `now`, but to the microsecond, so that it can sort rows by their order of arrival."""

    type = sa.Double()
    inherit_cache = True

    def __init__(self) -> None:
        super().__init__(sa.bindparam(None, callable_=time.time, type_=sa.Double))


@compiles(now, "postgresql")
@compiles(precise_now, "postgresql")
def _postgresql_now(*_: Any, **__: Any) -> str:
    return "date_part('epoch', statement_timestamp())"


@compiles(now, "sqlite")
def _sqlite_now(*_: Any, **__: Any) -> str:
    return "round((julianday('now') - 2440587.5) * 86400, 3)"


@compiles(precise_now, "sqlite")
def _sqlite_precise_now(element: precise_now, compiler: SQLCompiler, **options: Any) -> str:
    # SQLite counts whole milliseconds. It runs in this process, so Python reads the same clock.
    return compiler.process(element.clauses, **options)


def has_not_passed(deadline: sa.ColumnElement[Any]) -> sa.ColumnElement[bool]:
    """Return the condition that a deadline is still ahead, or that there is none."""
    return deadline.is_(None) | (deadline > now())


def read_clock(connection: sa.Connection) -> float:
    """Return the value of `now`, for comparing stored times outside SQL."""
    return connection.execute(sa.select(now())).scalar_one()


class Database:
    def __init__(self, url: str, timeout: float = DATABASE_TIMEOUT) -> None:
        """Connect on first use. A statement that takes over `timeout` seconds is an outage."""
        self.timeout = timeout
        try:
            parsed = sa.make_url(with_hosts_in_query(url))
            self._backend = _open(parsed, timeout)
        except (sa.exc.ArgumentError, ValueError):
            raise ConfigurationError("--database-url is not a URL") from None
        # The other parameters are left out of the name, since they may hold a password.
        address = {name: parsed.query[name] for name in ("host", "port") if name in parsed.query}
        self.name = unquote(parsed.set(query=address).render_as_string(hide_password=True))
        self.file = self._backend.file
        self.space: DiskSpace = (
            SQLiteSpace(self._backend.disk, self.read, self.write)
            if isinstance(self._backend, SQLiteBackend)
            else PostgreSQLSpace(self._outside_transaction)
        )
        self._reservation = contextlib.ExitStack()

    @classmethod
    def in_folder(cls, folder: Path, timeout: float = DATABASE_TIMEOUT) -> "Database":
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigurationError(f"Cannot use {folder} for data: {error.strerror}") from error
        url = sa.URL.create("sqlite", database=str(folder.resolve() / "headrace.db"))
        return cls(url.render_as_string(), timeout)

    @contextlib.contextmanager
    def read(self, timeout: float | None = None) -> Iterator[sa.Connection]:
        """Yield a connection on which each statement sees the latest commits.

        Raise DatabaseUnavailable on an outage. `timeout` replaces each statement's usual deadline.
        """
        with (
            self._translating_errors(),
            self._connect() as connection,
            self._backend.transaction(connection, writes=False, timeout=timeout),
        ):
            yield connection

    @contextlib.contextmanager
    def write(self, timeout: float | None = None) -> Iterator[sa.Connection]:
        """Run the block in one transaction, which is durably committed when the block ends."""
        with (
            self._backend.write_lock,
            self._translating_errors(),
            self._connect() as connection,
            self._backend.transaction(connection, writes=True, timeout=timeout),
        ):
            yield connection

    def write_one(self) -> contextlib.AbstractContextManager[sa.Connection]:
        """Like `write`, for one statement, which saves PostgreSQL the BEGIN and the COMMIT."""
        # On PostgreSQL, `read` does not forbid writes, and a lone statement commits by itself.
        # SQLite needs `write` for its lock and for its check of the disk.
        return self.write() if self.file else self.read()

    def insert(self, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
        """Return this dialect's INSERT, which has the `on_conflict_*` methods."""
        return (sqlite if self.file else postgresql).insert(table)  # type: ignore[no-any-return]

    def ping(self) -> None:
        """Raise DatabaseUnavailable if the database is down or read-only."""
        with self.read() as connection:
            self._backend.check_writable(connection)

    def reserve(self) -> None:
        """Take an exclusive lock on the database until `close`, or raise ConfigurationError.

        The lock only keeps out other processes that also call `reserve`.
        """
        with self._translating_errors():
            if self._backend.reserve(self._reservation):
                return
        remedy = "choose another --data-dir" if self.file else "give both the same --broker-url"
        raise ConfigurationError(
            f"Another Headrace is using {self.file or self.name}; stop it, or {remedy}"
        )

    def close(self) -> None:
        with contextlib.suppress(sa.exc.DBAPIError):
            self._reservation.close()
        self._backend.engine.dispose()

    @contextlib.contextmanager
    def _outside_transaction(self) -> Iterator[sa.Connection]:
        """Yield a connection for the care of the disk, which handles a full disk by itself."""
        with self._translating_errors(keeps_ballast=True), self._connect() as connection:
            yield connection

    def _connect(self) -> sa.Connection:
        try:
            return self._backend.engine.connect()
        # SQLAlchemy raises this if it replaced a dropped connection and the new one dropped too.
        except sa.exc.InvalidRequestError as error:
            raise DatabaseUnavailable(f"Cannot use the database at {self.name}: {error}") from error

    @contextlib.contextmanager
    def _translating_errors(self, *, keeps_ballast: bool = False) -> Iterator[None]:
        """Tell an outage, which callers wait out, from a faulty query, which no retry mends.

        A full disk also makes the service give up its ballast, unless `keeps_ballast` is set.
        """
        try:
            yield
        except sa.exc.TimeoutError as error:
            raise DatabaseUnavailable(f"The database at {self.name} is too busy") from error
        except (sa.exc.IntegrityError, sa.exc.DataError):
            raise
        except sa.exc.DBAPIError as error:
            outage, reason = self._backend.outage_of(error.orig), first_line(error.orig or error)
            if outage is DiskFull:
                if not keeps_ballast:
                    self.space.on_full()
                raise DiskFull(f"The disk of the database at {self.name} is full") from error
            if outage or error.connection_invalidated:
                message = f"Cannot use the database at {self.name}: {reason}"
                raise DatabaseUnavailable(message) from error
            raise QueryFailed(f"The database at {self.name} refused a query: {reason}") from error


def _open(url: sa.URL, timeout: float) -> PostgreSQLBackend | SQLiteBackend:
    if url.get_backend_name() in ("postgresql", "postgres"):
        return PostgreSQLBackend(url, timeout, **POOL)
    if url.get_backend_name() == "sqlite" and (url.database or ":memory:") != ":memory:":
        return SQLiteBackend(Path(str(url.database)), timeout, **POOL)
    raise ConfigurationError("--database-url must be postgresql://… or sqlite:///FILE")
