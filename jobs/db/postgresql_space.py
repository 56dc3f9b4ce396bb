"""Notices that PostgreSQL's disk is full, and that it has room again.

SQL cannot tell how much room is left, so the disk counts as full from the first write that fails.
The process that sees this empties the table `ballast`, and tells the others by a row in `leases`.
The disk has room again once the ballast can be made again with as much to spare.
"""

import contextlib
import logging
import math
import time
from collections.abc import Iterator

from jobs.db.space import BALLAST_BYTES, Connect, DiskSpace
from jobs.model.errors import DiskFull, QueryFailed, Unavailable

log = logging.getLogger(__name__)

PAGE_BYTES = 8192
# A process reuses what it has read about the disk for this long.
RECHECK_SECONDS = 1.0
# A test for room that fails takes the disk's last byte for a moment, which can fail another write.
# The pause between such tests therefore doubles from the first of these to the second.
MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 1.0, 10.0
# The room inside the table of jobs is estimated from at most this many of its pages.
SAMPLE_PAGES = 2000

IS_FULL = "SELECT EXISTS (SELECT FROM leases WHERE name = 'disk_full')"
MARK_FULL = "INSERT INTO leases VALUES ('disk_full', '', 0) ON CONFLICT DO NOTHING"
MARK_NOT_FULL = "DELETE FROM leases WHERE name = 'disk_full'"
# Each of these strings runs as one transaction. A backup's lock is not waited for.
EMPTY_BALLAST = "LOCK ballast NOWAIT; TRUNCATE ballast"
# Each row takes a page, and the pages stay when the rows go, so a dump holds none of them.
FILL_BALLAST = (
    f"{EMPTY_BALLAST}; INSERT INTO ballast SELECT '' FROM generate_series(1, {{pages}});"
    "DELETE FROM ballast"
)
# This takes the same room as a ballast, on the same disk, and gives it back at once.
FILL_TEMPORARY_TABLE = """
    SET LOCAL temp_tablespaces = '';
    CREATE TEMPORARY TABLE probe (LIKE ballast) WITH (fillfactor = 10) ON COMMIT DROP;
    INSERT INTO probe SELECT '' FROM generate_series(1, {pages})"""
BALLAST_IS_LOCKED = """
    SELECT EXISTS (
        SELECT FROM pg_locks JOIN pg_database ON pg_database.oid = database
        WHERE datname = current_database() AND relation = 'ballast'::regclass)"""
BALLAST_SIZE = "SELECT pg_relation_size('ballast')"
# A role that was granted only the usual rights does without the ballast.
MAY_USE_BALLAST = "SELECT has_table_privilege('ballast', 'TRUNCATE')"
VACUUM = "VACUUM (SKIP_LOCKED) file_chunks, jobs, large_bodies, deltas"
# Files and long texts are kept in TOAST tables, whose rows take at most a quarter of a page.
REUSABLE_TOAST_BYTES = f"""
    SELECT sum(greatest(0, toast.relpages - toast.reltuples / 4)) * {PAGE_BYTES}
    FROM pg_class AS owner JOIN pg_class AS toast ON toast.oid = owner.reltoastrelid
    WHERE owner.oid IN ('file_chunks'::regclass, 'jobs'::regclass, 'large_bodies'::regclass)"""
# A small job lies in the table itself, where a row also takes at most a quarter of a page. A full
# page can have a gap of nearly that size, so the last quarter of each page is not counted.
ROW_HEADER_BYTES = 32
JOB_COLUMNS = """
    SELECT quote_ident(attname) FROM pg_attribute
    WHERE attrelid = 'jobs'::regclass AND attnum > 0 AND NOT attisdropped"""
REUSABLE_HEAP_BYTES = f"""
    SELECT coalesce(avg(greatest(0, {PAGE_BYTES * 3 // 4} - used)) * max(pages), 0)
    FROM (SELECT pg_relation_size('jobs') / {PAGE_BYTES} AS pages) AS size,
        generate_series(0, pages - 1, pages / {SAMPLE_PAGES} + 1) AS page,
        LATERAL (
            SELECT coalesce(sum(least({ROW_HEADER_BYTES} + {{sizes}}, {PAGE_BYTES // 4})), 0)
            FROM jobs
            WHERE ctid > ('(' || page || ',0)')::tid AND ctid < ('(' || page + 1 || ',0)')::tid
        ) AS sample (used)"""


class PostgreSQLSpace(DiskSpace):
    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._is_full, self._checked_at = False, -math.inf
        self._retry_seconds, self._retry_at = MIN_RETRY_SECONDS, -math.inf

    def has_room(self, size: int = 0) -> bool:
        if time.monotonic() >= self._checked_at + RECHECK_SECONDS:
            self._remember(is_full=bool(self._value(IS_FULL)))
        return not self._is_full

    def has_room_for_results(self) -> bool:
        return self.has_room()

    def free_bytes(self) -> None:
        return None

    def on_full(self) -> None:
        self._remember(is_full=True)
        with _best_effort():
            if self._value(MAY_USE_BALLAST):
                with _best_effort():
                    if self._value(BALLAST_SIZE):
                        self._run(EMPTY_BALLAST)
                self._run(MARK_FULL)

    def maintain(self) -> Iterator[None]:
        if not self._value(MAY_USE_BALLAST):
            return
        try:
            if self._value(IS_FULL):
                # Erased rows keep their room until a vacuum, and autovacuum may be a minute away.
                with _best_effort():
                    self._run(VACUUM)
                yield
                if time.monotonic() >= self._retry_at:
                    self._back_off()
                    self._recover()
            else:
                self._reset_backoff()
                if not self._value(BALLAST_SIZE) and not self._value(BALLAST_IS_LOCKED):
                    self._fill_ballast(BALLAST_BYTES)
        except DiskFull:
            self.on_full()

    def _recover(self) -> None:
        """Accept work again, or raise DiskFull if there is no more room than the ballast left."""
        if self._value(BALLAST_IS_LOCKED):
            # A backup is running. Its snapshot also keeps the room of erased rows from reuse.
            size = max(0, 2 * BALLAST_BYTES - int(self._value(BALLAST_SIZE)))
            self._run(FILL_TEMPORARY_TABLE.format(pages=size // PAGE_BYTES))
        elif self._reusable_bytes() >= BALLAST_BYTES:
            # The room is inside the tables. Some of the ballast's own has been used up since.
            self._fill_ballast(BALLAST_BYTES // 2)
        else:
            self._fill_ballast(2 * BALLAST_BYTES)
            self._run(EMPTY_BALLAST)
            self._fill_ballast(BALLAST_BYTES)
        self._run(MARK_NOT_FULL)
        self._remember(is_full=False)
        self._reset_backoff()

    def _reusable_bytes(self) -> float:
        # Columns are measured one by one, because measuring a whole row would fetch its long texts.
        with self._connect() as connection:
            columns = connection.exec_driver_sql(JOB_COLUMNS).scalars()
            sizes = " + ".join(f"coalesce(pg_column_size(jobs.{name}), 0)" for name in columns)
        in_heap = self._value(REUSABLE_HEAP_BYTES.format(sizes=sizes))
        return in_heap + self._value(REUSABLE_TOAST_BYTES)

    def _back_off(self) -> None:
        self._retry_at = time.monotonic() + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, MAX_RETRY_SECONDS)

    def _reset_backoff(self) -> None:
        self._retry_seconds, self._retry_at = MIN_RETRY_SECONDS, -math.inf

    def _fill_ballast(self, size: int) -> None:
        self._run(FILL_BALLAST.format(pages=size // PAGE_BYTES))

    def _remember(self, *, is_full: bool) -> None:
        self._is_full, self._checked_at = is_full, time.monotonic()

    def _run(self, statements: str) -> None:
        with self._connect() as connection:
            connection.exec_driver_sql(statements)

    def _value(self, query: str) -> float:
        with self._connect() as connection:
            return float(connection.exec_driver_sql(query).scalar_one())


@contextlib.contextmanager
def _best_effort() -> Iterator[None]:
    """Go on after the block, even if the database is down or refuses one of its queries."""
    try:
        yield
    except Unavailable:
        pass
    except QueryFailed as error:
        log.warning("Cannot free space on the database's disk. %s", error)
