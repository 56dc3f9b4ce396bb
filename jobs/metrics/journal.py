"""Records metrics in the journal, a table that the monitor later drains into fleet-wide totals.

Processes append rows instead of updating shared counters, so they never wait for a counter's lock.
"""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import sqlalchemy as sa

from jobs.db.database import Database, now
from jobs.db.tables.monitoring import journal
from jobs.metrics.series import Totals
from jobs.model.errors import Unavailable
from jobs.model.job import Status
from jobs.model.usage import Usage

FLUSH_SECONDS = 1.0
APPEND = journal.insert().values(at=now())


class EndedJob(NamedTuple):
    """The metrics of one ended job.

    They are stored as a JSON array, so fields may only be added at the end.
    """

    model: str
    priority: int
    status: str
    is_single: bool = False
    estimated_tokens: int = 0
    seconds_queued: float | None = None  # This is None if the job ended while it was queued.
    seconds: float = 0
    usage: Sequence[int] = ()
    token_times: Sequence[float | None] | None = None
    tenant: str = ""
    route: str | None = None
    is_cut_off: bool = False


def append_ended(connection: sa.Connection, ended: Sequence[EndedJob]) -> None:
    """Record ended jobs. Call this in the transaction that ends them, to keep counts exact."""
    if ended:
        connection.execute(APPEND, {"ended": ended, "totals": [], "usage": _usage_rows(ended)})


def _usage_rows(ended: Sequence[EndedJob]) -> list[list[object]]:
    """Sum up the results' usage, so that a reader of the journal need not parse every job."""
    usages = defaultdict(list)
    for job in ended:
        if job.status == Status.COMPLETED:
            usages[job.tenant, job.model].append(job.usage)
    totals = {key: Usage.sum_of(each) for key, each in usages.items()}
    return [[*key, len(usages[key]), t.prompt, t.cached, t.answer] for key, t in totals.items()]


def append_totals(connection: sa.Connection, totals: Totals) -> None:
    connection.execute(APPEND, {"ended": [], "totals": totals.rows()})


class MetricsBuffer:
    """Collects frequent metrics in memory, and writes them to the journal once a second.

    A crash loses the metrics that were collected since the last successful write.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._totals, self._lock = Totals(), threading.Lock()

    @contextlib.contextmanager
    def writing(self) -> Iterator[Totals]:
        with self._lock:
            yield self._totals

    def flush(self) -> None:
        """Write the buffered metrics. If the database is down, keep them for the next flush."""
        with self._lock:
            pending, self._totals = self._totals, Totals()
        try:
            if pending.values:
                with self._database.write() as connection:
                    append_totals(connection, pending)
        except Unavailable:
            with self.writing() as totals:
                totals.merge(pending.rows())

    def run(self, stopping: threading.Event) -> None:
        while not stopping.wait(FLUSH_SECONDS):
            self.flush()
        self.flush()

    @contextlib.contextmanager
    def flushing(self) -> Iterator[None]:
        """Flush periodically in a background thread until the block ends."""
        ended = threading.Event()
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(self.run, ended)
            try:
                yield
            finally:
                ended.set()
        running.result()
