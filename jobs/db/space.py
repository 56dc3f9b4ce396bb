"""What the service knows and does about the database's disk, on SQLite and PostgreSQL alike.

As a disk fills, new work is refused first, and then workers stop claiming. The last of the room is
a *ballast*: space that the service holds and gives up when the disk is full, so that it can still
delete, cancel and restart.
"""

import logging
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import sqlalchemy as sa

from jobs.model.errors import DiskFull, Outage, QueryFailed

log = logging.getLogger(__name__)

BALLAST_BYTES = 16 * 2**20
MAINTENANCE_SECONDS = 1.0
# The pause between two steps of maintenance lets other writers take the database's lock.
PAUSE_SECONDS = 0.005
DISK_IS_FULL = "The database's disk is full, so new work is refused. Deleting still works."

Connect = Callable[[], AbstractContextManager[sa.Connection]]


class DiskSpace(ABC):
    @abstractmethod
    def has_room(self, size: int = 0) -> bool:
        """Return whether new work of `size` bytes may be accepted."""

    @abstractmethod
    def has_room_for_results(self) -> bool:
        """Return whether more of the accepted jobs may start."""

    @abstractmethod
    def free_bytes(self) -> int | None:
        """Return how much more the database can store, or None if that is unknown."""

    @abstractmethod
    def on_full(self) -> None:
        """Give up the ballast, because a statement has failed for lack of space."""

    @abstractmethod
    def maintain(self) -> Iterator[None]:
        """Give unused space back and make the ballast again. Yield between short steps."""

    def shrink(self) -> Iterator[None]:
        """Give unused space back, if the database does not do so itself. Yield between steps."""
        yield from ()

    def enable_shrinking(self, max_bytes: float = math.inf) -> None:  # noqa: B027
        """Convert a database of an earlier release that cannot give space back, if any."""

    def require_room(self, size: int = 0) -> None:
        if not self.has_room(size):
            raise DiskFull("The database's disk has no room for new work")

    def require_room_for_results(self) -> None:
        if not self.has_room_for_results():
            raise DiskFull("The database's disk has no room for more results")

    def run(self, stopping: threading.Event) -> None:
        outage, refusal = Outage("Accepting new work"), None
        while not stopping.is_set():
            try:
                with outage:
                    for _ in self.maintain():
                        if stopping.wait(PAUSE_SECONDS):
                            return
                    self.require_room()
            except QueryFailed as error:
                # Jobs can run without maintenance, so go on. Log a repeated error only once.
                if str(error) != refusal:
                    log.warning("Cannot look after the database's disk. %s", error)
                refusal = str(error)
            stopping.wait(MAINTENANCE_SECONDS)
