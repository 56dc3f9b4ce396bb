"""What has happened since the last survey. Writers only append, so none waits for another."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import sqlalchemy as sa

from jobs.db.database import Database
from jobs.db.tables.monitoring import journal
from jobs.metrics.series import Totals
from jobs.model.errors import Unavailable

FLUSH_SECONDS = 1.0
APPEND = journal.insert()


class EndedJob(NamedTuple):
    """Of one job. It is stored as a JSON array, so fields may only be added at the end."""

    model: str
    priority: int
    status: str
    is_single: bool = False
    estimated_tokens: int = 0
    seconds_queued: float | None = None  # None if it never started
    seconds: float = 0
    usage: Sequence[int] = ()
    token_times: Sequence[float | None] | None = None


def append_ended(connection: sa.Connection, ended: Sequence[EndedJob]) -> None:
    """In the transaction that ends them, so that the counts are exact."""
    if ended:
        connection.execute(APPEND, {"ended": ended, "totals": []})


def append_totals(connection: sa.Connection, totals: Totals) -> None:
    connection.execute(APPEND, {"ended": [], "totals": totals.rows()})


class MetricsBuffer:
    """Counts in memory, for what is too frequent to write one by one. A crash loses its page."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._totals, self._lock = Totals(), threading.Lock()

    @contextlib.contextmanager
    def writing(self) -> Iterator[Totals]:
        with self._lock:
            yield self._totals

    def flush(self) -> None:
        """Through an outage, the counts stay for the next time."""
        with self._lock:
            page, self._totals = self._totals, Totals()
        try:
            if page.values:
                with self._database.write() as connection:
                    append_totals(connection, page)
        except Unavailable:
            with self.writing() as totals:
                totals.merge(page.rows())

    def run(self, stopping: threading.Event) -> None:
        while not stopping.wait(FLUSH_SECONDS):
            self.flush()
        self.flush()

    @contextlib.contextmanager
    def flushing(self) -> Iterator[None]:
        """Runs in a thread of its own until the block ends."""
        ended = threading.Event()
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(self.run, ended)
            try:
                yield
            finally:
                ended.set()
        running.result()
