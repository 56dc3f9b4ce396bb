"""Opens a SQLite file, and lets one thread at a time write to it."""

import contextlib
import fcntl
import sqlite3
import threading
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from jobs.db.sqlite_disk import Disk
from jobs.db.sqlite_space import INCREMENTAL, write_transaction
from jobs.model.errors import ConfigurationError, DatabaseUnavailable, DiskFull, Unavailable

# These codes mean that the statement is at fault. The others are about the file or its locks.
FAULTY_QUERY_CODES = (
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_MISMATCH,
    sqlite3.SQLITE_MISUSE,
    sqlite3.SQLITE_RANGE,
    sqlite3.SQLITE_TOOBIG,
)
# A full quota, or no room for the WAL's index, is reported with these codes and not as SQLITE_FULL.
FILE_ERROR_CODES = sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN


class WriteLock:
    """Makes this process's writers wait their turn, which is faster than SQLite's retrying."""

    def __init__(self, timeout: float) -> None:
        self._lock = threading.Lock()
        self._timeout = timeout

    def __enter__(self) -> None:
        # Without a deadline, each writer would also wait out the timeouts of all before it.
        if not self._lock.acquire(timeout=self._timeout):
            raise DatabaseUnavailable("The database is too busy (--database-timeout)")

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class SQLiteBackend:
    def __init__(self, file: Path, timeout: float, **pool: Any) -> None:
        self.file = file
        self.disk = Disk(file)
        url = sa.URL.create("sqlite", database=str(file))
        self.engine = sa.create_engine(url, connect_args={"timeout": timeout}, **pool)
        sa.event.listen(self.engine, "connect", self._configure)
        self.write_lock = WriteLock(timeout)

    def transaction(
        self, connection: sa.Connection, *, writes: bool, timeout: float | None
    ) -> contextlib.AbstractContextManager[None]:
        """Begin and commit a write. A local file needs no deadline, so `timeout` is not used."""
        return write_transaction(connection, self.disk) if writes else contextlib.nullcontext()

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
        if code == sqlite3.SQLITE_FULL or (code in FILE_ERROR_CODES and self.disk.refuses_writes()):
            return DiskFull
        return None if code in FAULTY_QUERY_CODES else DatabaseUnavailable

    def _configure(self, connection: sqlite3.Connection, _: object) -> None:
        self.disk.prepare_to_open()
        # This mode can only be chosen for an empty file. On any other, the statement is a write.
        if not self.disk.file_bytes:
            connection.execute(f"PRAGMA auto_vacuum = {INCREMENTAL}")
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute(f"PRAGMA journal_size_limit = {self.disk.wal_target}")
        # Dropping `jobs` would empty `large_bodies` too, so no migration may rebuild that table.
        connection.execute("PRAGMA foreign_keys = ON")
        # Some builds overwrite all that is deleted, so that deleting needs as much room again.
        connection.execute("PRAGMA secure_delete = FAST")
