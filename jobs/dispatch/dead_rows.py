"""Keeps the dispatcher's queries fast while PostgreSQL cannot remove dead rows.

Each change to a job leaves a dead version of its row, with entries in the indexes of waiting,
dispatched and running jobs. While a backup or a forgotten transaction holds a snapshot, nothing may
remove those entries, and a scan of such an index visits every one of them. A smaller table would
fill up in the same way. So scans start after the dead entries, and only seldom at the beginning.
"""

import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from jobs.db.database import Database, Row
from jobs.db.tables.jobs import DISPATCHED, OLDEST_EPOCH, RUNNING, epochs, jobs, skip_locked
from jobs.messaging.signals import Ended, SignalBus
from jobs.model.clock import Clock

# A scan that takes no longer than this may be repeated at will.
FREE_SECONDS = 0.01
# A slower scan is followed by a rest, which is this many times as long as its excess.
REST_FACTOR = 50
MAX_REST_SECONDS = 60

JOBS_PER_EPOCH = 1000
# Where many jobs outlive an epoch, epochs grow until this many jobs end for each that is renewed.
JOBS_PER_RENEWAL = 4

LOCK_EPOCHS = sa.select(epochs.c.id).with_for_update(skip_locked=True)
_OF_OLDEST_EPOCH = [state & (jobs.c.epoch == OLDEST_EPOCH) for state in (DISPATCHED, RUNNING)]
RENEW = [
    jobs.update().where(skip_locked(which)).values(epoch=OLDEST_EPOCH + 2)
    for which in _OF_OLDEST_EPOCH
]
CLOSE_OLDEST = (
    epochs.update()
    .where(~sa.or_(*(sa.exists().where(which) for which in _OF_OLDEST_EPOCH)))
    .values(oldest=epochs.c.oldest + 1)
)


class SlowScan(NamedTuple):
    seconds: float
    rests_until: float


class ScanThrottle:
    """Limits each kind of slow scan to a small share of the time. Any key can name a kind."""

    def __init__(self, database: Database, clock: Clock) -> None:
        self._clock = clock
        # SQLite keeps no dead rows, so a scan there is only slow when the process is busy.
        self._free_seconds = math.inf if database.file else FREE_SECONDS
        self._latest: dict[Hashable, SlowScan] = {}

    def rows(self, connection: sa.Connection, query: sa.Executable) -> Sequence[Row]:
        """Return the query's rows, or none while it rests. The caller must ask again later."""
        if not self.allows(query):
            return []
        with self.timing(query):
            return connection.execute(query).all()

    def allows(self, key: Hashable) -> bool:
        return key not in self._latest or self._clock() >= self._latest[key].rests_until

    @contextlib.contextmanager
    def timing(self, key: Hashable) -> Iterator[None]:
        start = self._clock()
        yield
        end, previous = self._clock(), self._latest.pop(key, None)
        if (seconds := end - start) > self._free_seconds:
            # One slow scan earns no rest, because the process or the server may just have paused.
            excess = min(seconds, previous.seconds) - FREE_SECONDS if previous else 0
            self._latest[key] = SlowScan(seconds, end + min(REST_FACTOR * excess, MAX_REST_SECONDS))

    def end_rests(self) -> None:
        now = self._clock()
        self._latest = {key: SlowScan(scan.seconds, now) for key, scan in self._latest.items()}

    def forget_unused(self) -> None:
        since = self._clock() - MAX_REST_SECONDS
        self._latest = {key: scan for key, scan in self._latest.items() if scan.rests_until > since}


class Epochs:
    """Keeps the dispatched and running jobs together at the end of their indexes.

    A job gets the current epoch when it stops waiting, and both indexes are sorted by epoch. Once
    enough jobs have ended, the few that remain in the oldest epoch are moved to the newest, and the
    oldest is closed. `ALL_DISPATCHED` and `ALL_RUNNING` skip the closed epochs.
    """

    def __init__(self, database: Database, signals: SignalBus) -> None:
        self._database = database
        self._jobs_until_next = JOBS_PER_EPOCH
        # SQLite keeps no dead rows, so its first epoch lasts for ever.
        if not database.file:
            signals.listen(Ended, self._count)

    def advance_if_due(self) -> None:
        """Close the oldest epoch, unless another transaction is in the way. This never waits."""
        if self._jobs_until_next > 0:
            return
        with self._database.write() as connection:
            if connection.scalar(LOCK_EPOCHS):
                renewed = sum(connection.execute(update).rowcount for update in RENEW)
                if connection.execute(CLOSE_OLDEST).rowcount:
                    self._jobs_until_next = max(JOBS_PER_EPOCH, JOBS_PER_RENEWAL * renewed)

    def _count(self, signal: Ended) -> None:
        self._jobs_until_next -= len(signal.ids)
