"""One round of dispatch: see what is in flight, choose what follows, and publish it."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from time import monotonic

from jobs.batches.feeds import Feed, open_feeds
from jobs.broker import Broker, Queue
from jobs.cache import ResponseCache
from jobs.census import Census
from jobs.database import Database
from jobs.dispatch.backlog import Backlog, Flight
from jobs.dispatch.chooser import Chooser, Group, Round
from jobs.dispatch.lanes import Bookmark, Lanes
from jobs.dispatch.twins import Twins
from jobs.fleet import Fleet, Model
from jobs.job import Tier
from jobs.policies.fairness import Calibration
from jobs.policies.terms import Terms, overbooking
from jobs.signals import Signals, Topic
from jobs.tenants import Tenants

log = logging.getLogger(__name__)

REWIND_SECONDS = 2.0  # for this long, a line that has come back can lie before its feed's bookmark


class Filler:
    def __init__(self, database: Database, broker: Broker, signals: Signals) -> None:
        self._database = database
        self._broker = broker
        self._signals = signals
        self._backlog = Backlog(database)
        self._cache, self._twins = ResponseCache(database, signals), Twins(database)
        census, self._calibration = Census(database), Calibration()
        self._choosers: dict[str, Chooser] = defaultdict(lambda: Chooser(census, self._calibration))
        self._bookmarks: dict[tuple[str, str], Bookmark] = {}
        self._rewind_at = 0.0
        self._warnings: set[str] = set()
        self.counts_running = False  # then the end of a job can let another go
        signals.listen(Topic.USED, self._learn)

    def top_up(self) -> float:
        """Returns the seconds to wait before the next."""
        models = [model for model in Fleet(self._database).models() if model.slots]
        terms, now = Tenants(self._database).unusual_terms(), monotonic()
        self._warn(models, terms)
        self.counts_running = any(t.max_running or t.reserved_slots for t in terms.values())
        if now >= self._rewind_at:
            self._bookmarks, self._rewind_at = {}, now + REWIND_SECONDS
        flights = self._backlog.in_flight(with_running=self.counts_running)
        with self._database.read() as connection:
            feeds = open_feeds(connection)
        flights = [f for f in self._recall(flights, feeds) if f.model in {m.name for m in models}]
        with self._database.read() as connection:
            round_ = Round(now, Lanes(connection, self._bookmarks), terms, feeds, flights)
            chosen = {model: self._choosers[model.name].choose(model, round_) for model in models}
        rests = []
        for model, tiers in chosen.items():
            for tier, groups in tiers.items():
                self._publish(Queue(model.name, tier), groups)
                rests.append(self._choosers[model.name].window(model, tier, now).rest)
        return min(rests, default=0)

    def _recall(self, flights: list[Flight], feeds: list[Feed]) -> Iterable[Flight]:
        """Takes back the lines of a batch that has stopped or changed its priority."""
        tiers = {feed.batch_id: feed.lane.priority.tier for feed in feeds}
        for flight in flights:
            tier = tiers.get(flight.batch_id or "")
            is_current = tier is not None and flight.tier in (tier, min(tier, Tier.RESERVED))
            if flight.batch_id and not flight.is_running and not is_current:
                self._backlog.recall(flight.batch_id, flight.tier)
                self._bookmarks.pop((flight.batch_id, flight.model), None)
            else:
                yield flight

    def _publish(self, queue: Queue, groups: list[Group]) -> None:
        jobs, spared = [job for group in groups for job in group], set[str]()
        self._bookmarks |= {(j.batch_id, queue.model): (j.prefix, j.id) for j in jobs if j.batch_id}
        if digests := {job.id: job.digest for job in jobs if job.digest}:
            spared.update(self._cache.answer(queue.model, digests))
            spared.update(self._twins.park(job for job in jobs if job.id not in spared))
        if spared:
            self._signals.send(Topic.BACKLOG)  # they leave room for others
        kept = ([job.id for job in group if job.id not in spared] for group in groups)
        if messages := self._backlog.dispatch(queue.tier, list(kept)):
            self._broker.publish(queue, messages)  # after a crash here, `repair` finds them lost
            self._signals.send(Topic.PUBLISHED, [queue.name])

    def _learn(self, usages: Sequence[str]) -> None:
        for tenant, estimated, used in map(str.split, usages):
            self._calibration.note(tenant, int(estimated), int(used))

    def _warn(self, models: list[Model], terms: Mapping[str, Terms]) -> None:
        warnings = {text for m in models if (text := overbooking(terms, m.name, m.slots))}
        for text in warnings - self._warnings:
            log.warning("%s", text)
        self._warnings = warnings
