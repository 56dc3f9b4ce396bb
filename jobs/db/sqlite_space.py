"""Keeps room on a SQLite database's disk, and gives the pages of deleted rows back to it."""

import contextlib
import logging
import math
import sqlite3
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa

from jobs.db.space import Connect, DiskSpace
from jobs.db.sqlite_disk import Disk
from jobs.model.errors import DiskFull, QueryFailed, Unavailable

log = logging.getLogger(__name__)

INCREMENTAL = 2  # In this mode of `auto_vacuum`, the file shrinks when it is asked to.
# Workers stop claiming when only this share of the reserve is left.
RESULTS_SHARE = 1 / 4
# Free pages are left for reuse until they pass both of these amounts.
SLACK_BYTES, SLACK_SHARE = 2**20, 0.02
# One step of shrinking holds the write lock for at most this many pages or seconds.
STEP_PAGES, STEP_SECONDS = 256, 0.05


class PageUsage(NamedTuple):
    """The bytes of a database's pages, including those that are only in the WAL so far."""

    total: int
    unused: int


class SQLiteSpace(DiskSpace):
    def __init__(self, disk: Disk, connect: Connect, write: Connect) -> None:
        self._disk = disk
        self._connect = connect
        self._write = write
        self._has_shrunk = False

    def has_room(self, size: int = 0) -> bool:
        return self._has(self._disk.reserve + size)

    def has_room_for_results(self) -> bool:
        return self._has(self._disk.reserve * RESULTS_SHARE)

    def free_bytes(self) -> int:
        disk = self._disk
        if disk.is_over_quota:
            return 0
        with self._connect() as connection:
            usage = _usage(connection)
        owed = _unwritten(disk, usage.total) + disk.ballast_target - disk.ballast_bytes
        return max(0, disk.free + usage.unused - owed)

    def on_full(self) -> None:
        # A write that was merely too large has left room enough, and the ballast is kept.
        if self._disk.refuses_writes():
            self._disk.release_ballast()

    def maintain(self) -> Iterator[None]:
        self._disk.restore_ballast()
        with self._connect() as connection:
            checkpoint(connection)
        yield from self.shrink()
        if self._has_shrunk:
            self._has_shrunk = False
            self._empty_wal()

    def shrink(self) -> Iterator[None]:
        with self._connect() as connection:
            usage = _usage(connection)
            can_shrink = _pragma(connection, "auto_vacuum") == INCREMENTAL
        if can_shrink and usage.unused > max(SLACK_BYTES, SLACK_SHARE * usage.total):
            while self._drop_free_pages():
                self._has_shrunk = True
                yield

    def enable_shrinking(self, max_bytes: float = math.inf) -> None:
        """Rewrite a database of an earlier release, if it holds at most `max_bytes` and fits.

        Such a database reuses its free pages, but cannot give them back.
        """
        with self._connect() as connection:
            usage = _usage(connection)
            if _pragma(connection, "auto_vacuum") == INCREMENTAL:
                return
        # The copy is written to a temporary file and to the WAL, which may share the disk.
        used = usage.total - usage.unused
        needed = 2 * used + self._disk.reserve
        if used <= max_bytes and needed <= self._disk.free:
            log.info("Rewriting the database once, so that it can give space back")
            with contextlib.suppress(Unavailable, QueryFailed):
                with self._connect() as connection:
                    connection.exec_driver_sql(f"PRAGMA auto_vacuum = {INCREMENTAL}")
                    connection.exec_driver_sql("VACUUM")
                self._empty_wal()
                return
        log.warning(
            "The database reuses the space of deleted data, but cannot give it back. To change "
            "that, stop the service and run `headrace migrate` with %d MB free.",
            needed // 10**6 + 1,
        )

    def _has(self, size: float) -> bool:
        disk = self._disk
        # Most disks have so much room that the database need not be asked.
        is_ample = disk.free - disk.wal_bytes - disk.ballast_target >= size
        return not disk.is_over_quota and (is_ample or self.free_bytes() >= size)

    def _drop_free_pages(self) -> bool:
        """Take some free pages off the end of the file. Return whether to go on."""
        with self._connect() as connection:
            # While a reader holds a snapshot, the file cannot shrink, and the WAL would only grow.
            if checkpoint(connection) > STEP_PAGES:
                return False
        with self._write() as connection:
            unused = _pragma(connection, "freelist_count")
            deadline = time.monotonic() + STEP_SECONDS
            for _ in range(min(unused, STEP_PAGES)):
                # Python's driver would stop after the first page, if it were asked for several.
                _run_pragma(connection, "incremental_vacuum(1)")
                if time.monotonic() > deadline:
                    break
        return unused > 0

    def _empty_wal(self) -> None:
        with self._connect() as connection:
            # This checkpoint blocks writers while it waits for readers, so it must not wait.
            timeout = _pragma(connection, "busy_timeout")
            _pragma(connection, "busy_timeout = 0")
            try:
                checkpoint(connection, "TRUNCATE")
            finally:
                _pragma(connection, f"busy_timeout = {timeout}")


@contextlib.contextmanager
def write_transaction(connection: sa.Connection, disk: Disk) -> Iterator[None]:
    """Run the block in a transaction that cannot leave the database unable to write again.

    A commit only reaches the WAL. If its new pages then do not fit in the main file, no checkpoint
    ends, the WAL is never reused, and every later write fails, including each deletion.
    """
    if is_tight := disk.free < disk.ballast_target:
        disk.make_free(_unwritten(disk, _total(connection)))
        checkpoint(connection)  # The transaction can then start at the beginning of the WAL.
    connection.exec_driver_sql("BEGIN IMMEDIATE")
    if is_tight:
        disk.extend_wal()
    before = _total(connection)
    yield
    # If the block raises, the COMMIT is skipped and the connection pool rolls back.
    if (after := _total(connection)) > before:
        left = disk.free + disk.ballast_bytes - _unwritten(disk, after)
        # A write must leave as much as it takes, so large writes cannot crowd out small ones.
        if left < after - before + max(0, disk.wal_target - disk.wal_bytes):
            raise DiskFull("The database's disk is full")
    connection.exec_driver_sql("COMMIT")


def checkpoint(connection: sa.Connection, mode: str = "PASSIVE") -> int:
    """Copy the WAL to the main file, and return the number of pages that readers hold back."""
    try:
        ((_, pages, copied),) = _run_pragma(connection, f"wal_checkpoint({mode})")
    except sa.exc.OperationalError:
        return 0  # There is no room yet. The pages are safe in the WAL.
    return int(pages - copied)


def _unwritten(disk: Disk, total: int) -> int:
    """Return the bytes by which the next checkpoint will extend the main file."""
    return max(0, total - disk.file_bytes)


def _usage(connection: sa.Connection) -> PageUsage:
    unused = _pragma(connection, "freelist_count") * _pragma(connection, "page_size")
    return PageUsage(_total(connection), unused)


def _total(connection: sa.Connection) -> int:
    return _pragma(connection, "page_count") * _pragma(connection, "page_size")


def _pragma(connection: sa.Connection, name: str) -> int:
    return int(_run_pragma(connection, name)[0][0])


def _run_pragma(connection: sa.Connection, name: str) -> list[Any]:
    # Every write runs a few of these, and SQLAlchemy would take ten times as long as SQLite.
    driver: Any = connection.connection.dbapi_connection
    try:
        return list(driver.execute(f"PRAGMA {name}"))
    except sqlite3.Error as error:
        raise sa.exc.DBAPIError.instance(name, None, error, sqlite3.Error) from error
