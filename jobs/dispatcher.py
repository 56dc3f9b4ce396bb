"""Keeps a short window of job ids on the broker, and repairs what crashes leave behind.

SQL owns every job, so the broker may lose or repeat any message. One dispatcher acts at a time,
and if two ever do, the worst is a repeated message.
"""

import contextlib
import logging
import math
import threading
from collections import defaultdict
from time import monotonic

from jobs.backlog import Backlog
from jobs.batches.feeds import Feed, Feeds
from jobs.broker import Broker, Message, Queue
from jobs.database import Database
from jobs.errors import Unavailable
from jobs.fleet import BEATS_PER_LEASE, Fleet
from jobs.grouping import Grouping
from jobs.job import Priority
from jobs.lease import Lease
from jobs.outage import Outage
from jobs.signals import Signals, Topic

log = logging.getLogger(__name__)

WINDOW_PER_SLOT = 2
TICK_SECONDS = 0.5
REPAIR_SECONDS = 0.5


class Dispatcher:
    def __init__(
        self, database: Database, broker: Broker, signals: Signals, lease_seconds: float
    ) -> None:
        self._backlog = Backlog(database)
        self._feeds = Feeds(database)
        self._fleet = Fleet(database)
        self._lease = Lease(database, "dispatcher", lease_seconds)
        self._broker = broker
        self._signals = signals
        self._groupings: dict[Queue, Grouping] = defaultdict(Grouping)
        self._suspected_lost: set[str] = set()
        self._lease_seconds = lease_seconds
        self._database_seen_at = self._patient_until = 0.0

    def run(self, stopping: threading.Event) -> None:
        wake, outage, repair_at = threading.Event(), Outage("Dispatching"), 0.0
        self._signals.listen(Topic.BACKLOG, lambda _: wake.set())
        self._database_seen_at = -math.inf  # a copy that first leads may do so after an outage
        while not stopping.is_set():
            was_woken, leading = wake.is_set(), False
            wake.clear()
            with outage:
                if leading := self._lease.hold():
                    if is_due := monotonic() >= repair_at:
                        repair_at = monotonic() + REPAIR_SECONDS
                        self.repair()
                    if is_due or was_woken:
                        stopping.wait(self.top_up())
            (wake if leading and not outage.ongoing else stopping).wait(TICK_SECONDS)
        with contextlib.suppress(Unavailable):
            self._lease.release()

    def top_up(self) -> float:
        """Returns the seconds to wait before the next."""
        rests = []
        dispatched, feeds = self._backlog.count_dispatched(), self._feeds.open()
        for model in self._fleet.models():
            for queue in (Queue(model.name, priority) for priority in Priority):
                room = WINDOW_PER_SLOT * model.slots - dispatched[queue]
                if room > 0 and (messages := self._next(queue, feeds[queue], room, model.slots)):
                    # After a crash just here, `repair` finds them missing.
                    self._broker.publish(queue, messages)
                    self._signals.send(Topic.PUBLISHED, [model.name])
                    rests.append(self._groupings[queue].rest(model.slots))
        return min(rests, default=0)

    def repair(self) -> None:
        has_stranded = self._backlog.has_stranded()
        is_patient = self._is_patient()
        if has_stranded:
            if count := self._backlog.requeue_orphans(spare_silent=is_patient):
                log.warning("Requeued %d jobs whose worker is gone", count)
            while self._backlog.expire(self._signals):
                pass
        self._recover_lost_messages()

    def _is_patient(self) -> bool:
        """While the database was away no worker could renew its lease, so each gets time to."""
        now, two_beats = monotonic(), 2 * self._lease_seconds / BEATS_PER_LEASE
        if self._database_seen_at and now - self._database_seen_at > two_beats + 2 * TICK_SECONDS:
            self._patient_until = now + two_beats
        self._database_seen_at = now
        return now < self._patient_until

    def _next(self, queue: Queue, feeds: list[Feed], room: int, slots: int) -> list[Message]:
        """Batches fill what single jobs leave, the oldest first."""
        messages, grouping = self._backlog.dispatch(queue, room), self._groupings[queue]
        for feed in feeds:
            if (left := room - sum(map(len, messages))) > 0:
                released = self._feeds.release(feed, left, grouping.size(slots))
                grouping.note_released(sum(map(len, released)))
                messages += released
        return messages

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
        self._suspected_lost = missing - lost
