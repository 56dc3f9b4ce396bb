"""A small real file system, for tests of a full disk."""

import contextlib
import errno
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.servers import missing

MB = 1_000_000


@dataclass(frozen=True)
class SmallDisk:
    path: Path

    @property
    def free(self):
        return shutil.disk_usage(self.path).free

    @property
    def used(self):
        return shutil.disk_usage(self.path).used

    def fill(self, leave=0):
        """Take all but `leave` bytes of what is free now, as another program might."""
        with (self.path / "filler").open("ab", buffering=0) as filler:
            try:
                while (excess := self.free - leave) > 0:
                    filler.write(bytes(min(excess, MB)))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def release(self):
        """Give back what `fill` took."""
        (self.path / "filler").unlink(missing_ok=True)


@contextlib.contextmanager
def small_disk(size):
    """Mount a tmpfs of `size` bytes, which every process and user may write to.

    Mounting needs root, or sudo without a password, which CI runners have. Any other user can run
    the tests as the root of a namespace: `unshare -rm pytest ...`.
    """
    sudo = [] if os.geteuid() == 0 else ["sudo", "--non-interactive"]
    with tempfile.TemporaryDirectory(prefix="headrace-disk-") as folder:
        mount = ["mount", "-t", "tmpfs", "-o", f"size={size},mode=1777", "tmpfs", folder]
        try:
            subprocess.run([*sudo, *mount], check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            missing("A way to mount a tmpfs")
        try:
            yield SmallDisk(Path(folder))
        finally:
            # A lazy unmount succeeds even if a failed test has left a file open.
            subprocess.run([*sudo, "umount", "--lazy", folder], check=True)
