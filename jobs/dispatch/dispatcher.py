"""Keeps a short window of job ids on the broker, and repairs what crashes leave behind.

SQL owns every job, so the broker may lose or repeat any message. One dispatcher acts at a time,
and if two ever do, the worst is a repeated message.
"""

import contextlib
import logging
import math
import threading
from functools import partial
from time import monotonic

from jobs.broker import Broker
from jobs.database import Database
from jobs.dispatch.backlog import Backlog
from jobs.dispatch.fallbacks import fall_back
from jobs.dispatch.filler import Filler
from jobs.dispatch.twins import Twins
from jobs.errors import Unavailable
from jobs.fleet import BEATS_PER_LEASE
from jobs.lease import Lease
from jobs.outage import Outage
from jobs.signals import Signals, Topic

log = logging.getLogger(__name__)

TICK_SECONDS = 0.5
REPAIR_SECONDS = 0.5


class Dispatcher:
    def __init__(
        self, database: Database, broker: Broker, signals: Signals, lease_seconds: float
    ) -> None:
        self._backlog = Backlog(database)
        self._database = database
        self._filler = Filler(database, broker, signals)
        self.top_up = self._filler.top_up
        self._lease = Lease(database, "dispatcher", lease_seconds)
        self._broker = broker
        self._signals = signals
        self._suspected_lost: set[str] = set()
        self._lease_seconds = lease_seconds
        self._database_seen_at = self._patient_until = 0.0

    def run(self, stopping: threading.Event) -> None:
        wake, outage, repair_at = threading.Event(), Outage("Dispatching"), 0.0
        heard: set[Topic] = set()

        def hear(topic: Topic, _: object) -> None:
            heard.add(topic)
            wake.set()

        for topic in (Topic.BACKLOG, Topic.CLAIMED, Topic.ENDED):
            self._signals.listen(topic, partial(hear, topic))
        self._database_seen_at = -math.inf  # a copy that first leads may do so after an outage
        while not stopping.is_set():
            wake.clear()
            news, leading = {heard.pop() for _ in range(len(heard))}, False
            with outage:
                if leading := self._lease.hold():
                    if is_due := monotonic() >= repair_at:
                        repair_at = monotonic() + REPAIR_SECONDS
                        self.repair()
                    if is_due or self._could_let_jobs_go(news):
                        stopping.wait(self.top_up())
            (wake if leading and not outage.ongoing else stopping).wait(TICK_SECONDS)
        with contextlib.suppress(Unavailable):
            self._lease.release()

    def repair(self) -> None:
        has_stranded = self._backlog.has_stranded()
        is_patient = self._is_patient()
        if has_stranded:
            if count := self._backlog.requeue_orphans(spare_silent=is_patient):
                log.warning("Requeued %d jobs whose worker is gone", count)
                self._filler.rewind()
            while self._backlog.expire(self._signals):
                pass
        fall_back(self._database)
        Twins(self._database).wake()
        self._recover_lost_messages()

    def _could_let_jobs_go(self, news: set[Topic]) -> bool:
        """A needless round would take a core from the job that has just been claimed."""
        return (
            Topic.BACKLOG in news
            or (Topic.CLAIMED in news and self._filler.has_full_window)
            or (Topic.ENDED in news and self._filler.counts_running)
        )

    def _is_patient(self) -> bool:
        """While the database was away no worker could renew its lease, so each gets time to."""
        now, two_beats = monotonic(), 2 * self._lease_seconds / BEATS_PER_LEASE
        if self._database_seen_at and now - self._database_seen_at > two_beats + 2 * TICK_SECONDS:
            self._patient_until = now + two_beats
        self._database_seen_at = now
        return now < self._patient_until

    def _recover_lost_messages(self) -> None:
        """A queue that is shorter than it should be lacks its oldest messages.

        So does one that a worker has just pulled from, so only an id missing twice counts as lost.
        """
        missing: set[str] = set()
        for queue, messages in self._backlog.dispatched().items():
            missing.update(*messages[: max(0, len(messages) - self._broker.depth(queue))])
        if lost := missing & self._suspected_lost:
            log.info("Publishing %d jobs again that are missing from the broker", len(lost))
            self._backlog.forget_dispatch(lost)
            self._filler.rewind()
        self._suspected_lost = missing - lost
