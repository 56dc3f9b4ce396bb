"""One round of dispatch: see what is in flight, choose what follows, and publish it."""

import logging
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import product
from time import monotonic

from jobs.batches.feeds import Feed, open_feeds
from jobs.broker import Broker, Queue
from jobs.cache import ResponseCache
from jobs.census import Census
from jobs.database import Database
from jobs.dispatch.backlog import Backlog, Flight
from jobs.dispatch.chooser import Chooser, Group, Round
from jobs.dispatch.lanes import Bookmark, Lanes
from jobs.dispatch.steering import Steering
from jobs.dispatch.twins import Twins
from jobs.fleet import Fleet, Model
from jobs.job import Priority, Tier
from jobs.pauses import paused_queues
from jobs.policies.fairness import Calibration, claim_order
from jobs.policies.terms import DEFAULT_TERMS, Terms, overbooking
from jobs.signals import Signals, Topic
from jobs.tenants import Tenants

log = logging.getLogger(__name__)

REWIND_SECONDS = 2.0  # for this long, a line that a worker has handed back can go unseen


class Filler:
    def __init__(self, database: Database, broker: Broker, signals: Signals) -> None:
        self._database = database
        self._broker = broker
        self._signals = signals
        self._backlog = Backlog(database)
        self._cache, self._twins = ResponseCache(database, signals), Twins(database)
        self._steering = Steering(database, signals)
        census, self._calibration = Census(database), Calibration()
        self._choosers: dict[str, Chooser] = defaultdict(lambda: Chooser(census, self._calibration))
        self._bookmarks: dict[tuple[str, str], Bookmark] = {}
        self._rewind_at = 0.0
        self._fruitful_rounds = 0
        self._warnings: set[str] = set()
        self.counts_running = False  # then the end of a job can let another go
        self.has_full_window = True  # and then a claim can
        signals.listen(Topic.USED, self._learn)

    def top_up(self) -> float:
        """Returns the seconds to wait before the next."""
        models = {model.name: model for model in Fleet(self._database).models() if model.slots}
        terms, now = Tenants(self._database).unusual_terms(), monotonic()
        self._warn(models.values(), terms)
        self.counts_running = any(t.max_running or t.reserved_slots for t in terms.values())
        if now >= self._rewind_at:
            self.rewind()
        flights = self._backlog.in_flight(with_running=self.counts_running)
        with self._database.read() as connection:
            paused = paused_queues(connection)
            feeds = [feed for feed in open_feeds(connection) if feed.lane[:2] not in paused]
        flights = list(self._recall(flights, feeds, models, terms))
        with self._database.read() as connection:
            round_ = Round(now, Lanes(connection, self._bookmarks), terms, feeds, flights)
            chosen = self._choose(list(models.values()), round_, paused)
        self.has_full_window, rests = round_.has_full_window, []
        for queue in sorted(chosen):
            model = models[queue.model]
            self._publish(queue, chosen[queue], steer=round_.may_steer(model, queue.tier))
            rests.append(self._choosers[model.name].window(model, queue.tier, now).rest)
        return min(rests, default=0)

    def rewind(self) -> None:
        """So that lines which have come back are found."""
        self._bookmarks, self._rewind_at = {}, monotonic() + REWIND_SECONDS

    def _choose(
        self, models: list[Model], round_: Round, paused: Container[tuple[str, Priority]]
    ) -> dict[Queue, list[Group]]:
        """The models take turns to go first, since a tenant's cap is for all of them."""
        chosen, in_turn = defaultdict(list), deque(models)
        in_turn.rotate(self._fruitful_rounds)
        for priority, model in product(claim_order(self._fruitful_rounds), in_turn):
            if (model.name, priority) in paused:
                continue
            for tier, group in self._choosers[model.name].choose(model, priority, round_):
                chosen[Queue(model.name, tier)].append(group)
        self._fruitful_rounds += bool(chosen)
        return chosen

    def _recall(
        self,
        flights: list[Flight],
        feeds: list[Feed],
        served: Container[str],
        terms: Mapping[str, Terms],
    ) -> Iterable[Flight]:
        """Yields those that stay in flight.

        It takes back the lines of a batch that has stopped or changed its priority, and the jobs
        that use up a cap while their model has no worker.
        """
        tiers = {feed.batch_id: feed.lane.priority.tier for feed in feeds}
        for flight in flights:
            tier = tiers.get(flight.batch_id) if flight.batch_id else flight.tier
            is_current = tier is not None and flight.tier in (tier, min(tier, Tier.RESERVED))
            is_capped = terms.get(flight.tenant, DEFAULT_TERMS).max_running
            if flight.is_running or (is_current and (flight.model in served or not is_capped)):
                yield flight
            else:
                self._backlog.recall(flight)
                self.rewind()

    def _publish(self, queue: Queue, groups: list[Group], *, steer: bool) -> None:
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
            if steer and (hints := self._steering.hints(queue, messages, {j.id: j for j in jobs})):
                self._signals.send(Topic.STEERED, hints)
            else:
                self._signals.send(Topic.PUBLISHED, [queue.name])

    def _learn(self, usages: Sequence[str]) -> None:
        for tenant, estimated, used in map(str.split, usages):
            self._calibration.note(tenant, int(estimated), int(used))

    def _warn(self, models: Iterable[Model], terms: Mapping[str, Terms]) -> None:
        warnings = {text for m in models if (text := overbooking(terms, m.name, m.slots))}
        for text in warnings - self._warnings:
            log.warning("%s", text)
        self._warnings = warnings
