"""The files of a SQLite database as the file system sees them, and the ballast beside them."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from jobs.db.space import BALLAST_BYTES
from jobs.model.errors import DiskFull

# New work must leave an eighth of the disk free, or this much if that is less.
MAX_RESERVE_BYTES = 256 * 2**20
PROBE_BYTES = 2**20


class Disk:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._wal = Path(f"{file}-wal")
        self._ballast = Path(f"{file}.ballast")
        try:
            total = shutil.disk_usage(file.parent).total
        except OSError:
            total = 0  # The folder is missing, which the first connection reports.
        self.reserve = min(total // 8, MAX_RESERVE_BYTES)
        self.ballast_target = min(self.reserve // 2, BALLAST_BYTES)
        # Even a deletion is first written to the write-ahead log (WAL), which is given this much.
        self.wal_target = self.ballast_target // 2

    @property
    def free(self) -> int:
        try:
            return shutil.disk_usage(self._file.parent).free
        except OSError:
            return 0

    @property
    def file_bytes(self) -> int:
        return _size(self._file)

    @property
    def wal_bytes(self) -> int:
        return _size(self._wal)

    @property
    def ballast_bytes(self) -> int:
        return _size(self._ballast)

    @property
    def is_over_quota(self) -> bool:
        """Whether the ballast is empty although the disk seems to have room, as under a quota."""
        return not self.ballast_bytes and self._ballast.exists() and self.free >= self.reserve

    def refuses_writes(self) -> bool:
        """Find out by a trial whether the disk or a quota is full."""
        try:
            with tempfile.TemporaryFile(dir=self._file.parent) as probe:
                _allocate(probe.fileno(), PROBE_BYTES)
        except OSError as error:
            return error.errno in DiskFull.ERRNOS
        return False

    def make_free(self, size: int) -> None:
        """Give up as much of the ballast as it takes to have `size` bytes free."""
        if (lacking := size - self.free) > 0:
            self.release_ballast(keep=self.ballast_bytes - lacking)

    def release_ballast(self, keep: int = 0) -> None:
        with contextlib.suppress(OSError):
            os.truncate(self._ballast, max(0, keep))

    def restore_ballast(self) -> None:
        """Make the ballast whole, if as much again would stay free."""
        target, new = self.ballast_target, Path(f"{self._ballast}.new")
        if self.ballast_bytes >= target or self.free < 2 * target:
            return
        try:
            with new.open("wb") as ballast:
                _allocate(ballast.fileno(), 2 * target)  # Only a trial shows what a quota allows.
                ballast.truncate(target)
            new.replace(self._ballast)
        except OSError as error:
            with contextlib.suppress(OSError):
                new.unlink(missing_ok=True)
                if error.errno in DiskFull.ERRNOS:
                    self._ballast.touch()

    def prepare_to_open(self) -> None:
        """Make room for the WAL and its index, without which SQLite cannot even read."""
        if not self._wal.exists() and self.refuses_writes():
            self.release_ballast(keep=self.ballast_bytes - self.wal_target)

    def extend_wal(self) -> None:
        """Give the WAL its room now, before another program takes it. Hold SQLite's write lock.

        SQLite ignores the zeros after the WAL's last frame, and writes over them. It keeps no lock
        on this file, so closing the file here drops none.
        """
        if (lacking := self.wal_target - self.wal_bytes) > 0:
            self.make_free(lacking)
            with contextlib.suppress(OSError), self._wal.open("r+b") as wal:
                _allocate(wal.fileno(), self.wal_target)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def _allocate(descriptor: int, size: int) -> None:
    """Extend a file to `size` bytes that really take room on the disk."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, size)
        return
    while (lacking := size - os.lseek(descriptor, 0, os.SEEK_END)) > 0:
        os.write(descriptor, bytes(min(lacking, PROBE_BYTES)))
