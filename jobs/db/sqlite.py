"""Opens a SQLite file, and lets one thread at a time write to it."""

import contextlib
import fcntl
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from jobs.model.errors import ConfigurationError, DatabaseUnavailable, DiskFull, Unavailable

# These codes mean that the statement is at fault. The others are about the file or its locks.
FAULTY_QUERY_CODES = (
    *(sqlite3.SQLITE_ERROR, sqlite3.SQLITE_MISMATCH, sqlite3.SQLITE_MISUSE),
    *(sqlite3.SQLITE_RANGE, sqlite3.SQLITE_TOOBIG),
)


class SQLite:
    def __init__(self, file: Path, timeout: float, **pool: Any) -> None:
        self.file = file
        url = sa.URL.create("sqlite", database=str(file))
        self.engine = sa.create_engine(url, connect_args={"timeout": timeout}, **pool)
        sa.event.listen(self.engine, "connect", _make_durable)
        # SQLite allows one writer at a time. This process's threads wait on a lock, which is faster
        # than SQLite's sleeping and retrying.
        self.write_lock = threading.Lock()

    @contextlib.contextmanager
    def transaction(
        self, connection: sa.Connection, *, writes: bool, timeout: float | None
    ) -> Iterator[None]:
        """Begin and commit a write. A local file needs no deadline, so `timeout` is not used."""
        if writes:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        yield
        # If the block raises, the COMMIT is skipped and the connection pool rolls back.
        if writes:
            connection.exec_driver_sql("COMMIT")

    def reserve(self, stack: contextlib.ExitStack) -> bool:
        try:
            lock = stack.enter_context(Path(f"{self.file}.lock").open("w"))  # noqa: SIM115
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            raise ConfigurationError(f"Cannot use {self.file}: {error.strerror}") from error
        return True

    def check_writable(self, connection: sa.Connection) -> None:
        connection.execute(sa.select(1))

    def outage_of(self, error: BaseException | None) -> type[Unavailable] | None:
        """Return the kind of outage that the driver's error means, or None for a faulty query."""
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_MISUSE) & 0xFF
        if code == sqlite3.SQLITE_FULL:
            return DiskFull
        return None if code in FAULTY_QUERY_CODES else DatabaseUnavailable


def _make_durable(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")
