"""Notices that PostgreSQL's disk is full, and that it has room again.

SQL cannot tell how much room is left, so the disk counts as full from the first write that fails.
The process that sees this empties the table `ballast`, and tells the others by a row in `leases`.
The disk has room again once the ballast can be made again.
"""

import contextlib
import math
import time
from collections.abc import Iterator

from jobs.db.space import BALLAST_BYTES, Connect, DiskSpace
from jobs.model.errors import DiskFull, Unavailable

PAGE_BYTES = 8192
# A process reuses what it has read about the disk for this long.
RECHECK_SECONDS = 1.0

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
BALLAST_SIZE = "SELECT pg_relation_size('ballast')"
# A role that was granted only the usual rights does without the ballast.
MAY_USE_BALLAST = "SELECT has_table_privilege('ballast', 'TRUNCATE')"
VACUUM = "VACUUM (SKIP_LOCKED) file_chunks, jobs, large_bodies, deltas"
# Files and long texts are kept in TOAST tables, whose rows take at most a quarter of a page.
REUSABLE_BYTES = f"""
    SELECT sum(greatest(0, toast.relpages - toast.reltuples / 4)) * {PAGE_BYTES}
    FROM pg_class AS owner JOIN pg_class AS toast ON toast.oid = owner.reltoastrelid
    WHERE owner.oid IN ('file_chunks'::regclass, 'jobs'::regclass, 'large_bodies'::regclass)"""


class PostgreSQLSpace(DiskSpace):
    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._is_full, self._checked_at = False, -math.inf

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
        with contextlib.suppress(Unavailable):
            if self._value(MAY_USE_BALLAST):
                with contextlib.suppress(Unavailable):
                    if self._value(BALLAST_SIZE):
                        self._run(EMPTY_BALLAST)
                self._run(MARK_FULL)

    def maintain(self) -> Iterator[None]:
        if not self._value(MAY_USE_BALLAST):
            return
        try:
            if self._value(IS_FULL):
                # Erased rows keep their room until a vacuum, and autovacuum may be a minute away.
                with contextlib.suppress(Unavailable):
                    self._run(VACUUM)
                yield
                self._recover()
            elif not self._value(BALLAST_SIZE):
                self._fill_ballast(BALLAST_BYTES)
        except DiskFull:
            self.on_full()

    def _recover(self) -> None:
        """Accept work again, or raise DiskFull if there is no more room than the ballast left."""
        if self._value(REUSABLE_BYTES) >= BALLAST_BYTES:
            # The room is inside the tables. Some of the ballast's own has been used up since.
            self._fill_ballast(BALLAST_BYTES // 2)
        else:
            self._fill_ballast(2 * BALLAST_BYTES)
            self._run(EMPTY_BALLAST)
            self._fill_ballast(BALLAST_BYTES)
        self._run(MARK_NOT_FULL)
        self._remember(is_full=False)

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
