"""Adds up the backlog, for estimates. That reads every waiting single job, so a count is kept."""

import contextlib
import math
import threading
from collections import defaultdict
from time import monotonic

import sqlalchemy as sa

from jobs.batches.feeds import open_feeds
from jobs.database import Database, now
from jobs.errors import Unavailable
from jobs.fleet import ALIVE
from jobs.job import Priority, Tier
from jobs.pauses import paused_queues
from jobs.policies.outlook import Lane, Load, Outlook, Stretch
from jobs.tables import DISPATCHED, LANE, RUNNING, WAITING_SINGLE, jobs, workers
from jobs.tenants import Tenants

FRESH_SECONDS = 0.25
DUTY = 1 / 20  # the most of a process's time that counting takes

LOAD = sa.func.count(), sa.func.coalesce(sa.func.sum(jobs.c.tokens), 0)
SINGLES = (
    sa.select(*LANE, *LOAD, sa.func.min(jobs.c.place), sa.func.max(jobs.c.place))
    .where(WAITING_SINGLE)
    .group_by(*LANE)
)
ON_BROKER, IN_WORKERS = (
    sa.select(jobs.c.model, jobs.c.tier, *LOAD).where(state).group_by(jobs.c.tier, jobs.c.model)
    for state in (DISPATCHED, RUNNING)
)
WORKERS = sa.select(*workers.c["model", "slots", "rate", "recent_rates"]).where(ALIVE)


class Census:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._outlooks: dict[str, Outlook] = {}
        self._counted_at, self._took, self._clock_offset = -math.inf, 0.0, 0.0
        self._counting = threading.Lock()

    def outlook(self, model: str, *, may_be_old: bool = False) -> Outlook:
        """A slow count is taken in the background, while callers make do with the last."""
        age, period = monotonic() - self._counted_at, max(FRESH_SECONDS, self._took / DUTY)
        if age >= period and (period == FRESH_SECONDS or (age > 2 * period and not may_be_old)):
            self._recount()
        elif age >= period and not self._counting.locked():
            threading.Thread(target=self._try_recount, daemon=True).start()
        outlook = self._outlooks.setdefault(model, Outlook(now=0))
        outlook.now = monotonic() + self._clock_offset
        return outlook

    def note(self, lane: Lane, load: Load) -> None:
        """Of work that has come since the last count."""
        if outlook := self._outlooks.get(lane.model):
            outlook.note(lane, load)

    def _try_recount(self) -> None:
        with contextlib.suppress(Unavailable):
            self._recount()

    def _recount(self) -> None:
        asked_at = monotonic()
        with self._counting:
            if self._counted_at < asked_at:  # else another thread has just done it
                start, self._outlooks = monotonic(), self._count()
                self._counted_at, self._took = monotonic(), monotonic() - start

    def _count(self) -> dict[str, Outlook]:
        terms = Tenants(self._database).unusual_terms()
        found: dict[str, Outlook] = defaultdict(lambda: Outlook(now=0, terms=terms))
        with self._database.read() as connection:
            self._clock_offset = connection.execute(sa.select(now())).scalar_one() - monotonic()
            for model, priority, tenant, count, tokens, *places in connection.execute(SINGLES):
                lane = Lane(model, Priority(priority), tenant)
                found[model].add(lane, Stretch(Load(count, tokens), *places))
            for feed in open_feeds(connection):
                found[feed.lane.model].add(feed.lane, feed.stretch)
            for model, tier, count, tokens in connection.execute(ON_BROKER):
                found[model].on_broker[Tier(tier)] = Load(count, tokens)
            for model, tier, count, _ in connection.execute(IN_WORKERS):
                found[model].running[Tier(tier)] = count
            for model, priority in paused_queues(connection):
                found[model].paused.add(priority)
            fleet = connection.execute(WORKERS).all()
        for model in {worker.model for worker in fleet}:
            outlook, own = found[model], [worker for worker in fleet if worker.model == model]
            outlook.slots = sum(worker.slots for worker in own)
            if measured := [worker for worker in own if worker.rate]:  # the others are like these
                per_slot = sum(w.rate for w in measured) / sum(w.slots for w in measured)
                outlook.rate = per_slot * outlook.slots
                outlook.recent_rates = {t: sum(w.recent_rates[t] for w in measured) for t in Tier}
        return dict(found)
