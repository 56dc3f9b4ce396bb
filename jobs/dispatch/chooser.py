"""Chooses what goes to one model's queues next."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import islice

from jobs.batches.feeds import Feed
from jobs.census import Census
from jobs.dispatch.backlog import Flight
from jobs.dispatch.lanes import Lanes
from jobs.fleet import Model
from jobs.job import Priority, Tier
from jobs.policies.fairness import Calibration, Shares
from jobs.policies.messages import MOST_FOR_A_PREFIX, Candidate, cut
from jobs.policies.outlook import Lane
from jobs.policies.terms import DEFAULT_TERMS, Terms
from jobs.policies.window import Pace, Window

Group = list[Candidate]


class Round:
    """What holds for all models while the dispatcher tops them up once."""

    def __init__(
        self,
        now: float,
        lanes: Lanes,
        terms: Mapping[str, Terms],
        feeds: list[Feed],
        flights: list[Flight],
    ) -> None:
        self.now, self.lanes, self.terms = now, lanes, terms
        self.feeds: dict[Lane, list[Feed]] = {}
        self.on_broker: Counter[tuple[str, Tier]] = Counter()  # by model
        self.in_flight: Counter[str] = Counter()  # by tenant
        self.in_reserve: Counter[tuple[str, str]] = Counter()  # by model and tenant
        self.has_full_window = False
        for feed in feeds:
            self.feeds.setdefault(feed.lane, []).append(feed)
        for flight in flights:
            self.in_flight[flight.tenant] += flight.jobs
            if not flight.is_running:
                self.on_broker[flight.model, flight.tier] += flight.jobs
            if flight.tier <= Tier.RESERVED:
                self.in_reserve[flight.model, flight.tenant] += flight.jobs

    def terms_of(self, tenant: str) -> Terms:
        return self.terms.get(tenant, DEFAULT_TERMS)

    def allowance(self, tenant: str) -> int | None:
        cap = self.terms_of(tenant).max_running
        return None if cap is None else max(0, cap - self.in_flight[tenant])

    def may_steer(self, model: Model, tier: Tier) -> bool:
        """Only into an empty queue, so that a steered job overtakes none.

        Nor can its spent message then hide a lost one from the repair for long.
        """
        return model.workers > 1 and tier != Tier.HIGH and not self.on_broker[model.name, tier]


class Chooser:
    def __init__(self, census: Census, calibration: Calibration) -> None:
        self._census = census
        self._calibration = calibration
        self._shares: dict[Tier, Shares] = defaultdict(Shares)
        self._paces: dict[Tier, Pace] = defaultdict(Pace)

    def window(self, model: Model, tier: Tier, now: float) -> Window:
        return Window(model.slots, self._paces[tier].at(now))

    def choose(self, model: Model, priority: Priority, round_: Round) -> list[tuple[Tier, Group]]:
        reserved = list(self._reserved(model, priority, round_))
        taken = {job.id for _, group in reserved for job in group}
        shared = self._shared(model, priority, round_, taken)
        return reserved + [(priority.tier, group) for group in shared]

    def _reserved(
        self, model: Model, priority: Priority, round_: Round
    ) -> Iterator[tuple[Tier, Group]]:
        """These go outside the window, and to a queue whose jobs displace those that borrow."""
        for tenant, terms in round_.terms.items():
            free = min(terms.reserved_slots, model.slots) - round_.in_reserve[model.name, tenant]
            if free > 0:
                line = self._line(Lane(model.name, priority, tenant), round_, page=free)
                for group in cut(islice(line, free), 1, _most(model)):
                    round_.in_reserve[model.name, tenant] += len(group)
                    round_.in_flight[tenant] += len(group)
                    yield min(priority.tier, Tier.RESERVED), group

    def _shared(
        self, model: Model, priority: Priority, round_: Round, taken: set[str]
    ) -> list[Group]:
        window = self.window(model, priority.tier, round_.now)
        if (room := window.size - round_.on_broker[model.name, priority.tier]) <= 0:
            round_.has_full_window = True
            return []
        tenants = {*round_.lanes.tenants(model.name, priority)} | {
            lane.tenant for lane in round_.feeds if lane[:2] == (model.name, priority)
        }

        def groups_of(tenant: str) -> Iterator[tuple[int, Group]]:
            lane, page = Lane(model.name, priority, tenant), room // len(tenants) + window.group + 1
            line = self._line(lane, round_, page, taken)
            for group in cut(line, window.group, max(window.group, _most(model))):
                yield sum(job.tokens for job in group), group

        def price(tenant: str) -> float:
            return self._calibration.ratio(tenant) / round_.terms_of(tenant).weight

        groups, count = [], 0
        lines = {tenant: groups_of(tenant) for tenant in tenants}
        for tenant, group in self._shares[priority.tier].interleave(lines, price):
            groups.append(group)
            round_.in_flight[tenant] += len(group)
            if (count := count + len(group)) >= room:
                round_.has_full_window = True
                break
        if count:
            self._paces[priority.tier].note(round_.now, count)
        return groups

    def _line(
        self, lane: Lane, round_: Round, page: int, taken: Collection[str] = ()
    ) -> Iterator[Candidate]:
        if (allowance := round_.allowance(lane.tenant)) == 0:
            return iter(())
        feeds, horizon = round_.feeds.get(lane, []), None
        if round_.lanes.soonest_deadline(lane, feeds):
            horizon = self._census.outlook(lane.model, may_be_old=True).risk_horizon(lane)
        line = round_.lanes.read(lane, feeds, horizon, page)
        return islice((job for job in line if job.id not in taken), allowance)


def _most(model: Model) -> int:
    return min(MOST_FOR_A_PREFIX, 2 * model.slots // model.workers)
