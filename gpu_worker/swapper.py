"""Shares one device among more models than it can hold, for `--max-loaded`.

Each model has a worker of its own, which is on standby while the model is not loaded. The swapper
reads the backlog, asks `jobs/policies/swapping.py` what to do, and grants and ends the turns.
"""

import logging
import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from gpu_worker.runtime.swappable import DeviceTurn, SwappableRuntime
from jobs.db.database import Database
from jobs.messaging.signals import SignalBus, Stopping
from jobs.model.errors import Outage
from jobs.model.job import Priority, Tier
from jobs.monitoring.demand import read_waiting_work
from jobs.policies.swapping import Challenger, ModelWork, Resident, Swap, Urgency, choose_swap
from jobs.queue.backlog_stats import MAX_DUTY_CYCLE
from jobs.queue.fleet import STILL_LOADING, Fleet

log = logging.getLogger(__name__)

TICK_SECONDS = 0.5
# A model backs off after a turn that failed or ran nothing, twice as long after each further one.
MIN_REST_SECONDS, MAX_REST_SECONDS = 30, 900
PRIORITY_OF_TIER = {priority.tier: priority for priority in Priority} | {
    Tier.RESERVED: Priority.NORMAL
}


class Swapper:
    def __init__(
        self,
        runtimes: Sequence[SwappableRuntime],
        max_loaded: int,
        database: Database,
        signals: SignalBus,
        *,
        gives_up: bool = False,
    ) -> None:
        """With `gives_up`, a failed load is raised once no other model has any work left."""
        self._runtimes = {runtime.model: runtime for runtime in runtimes}
        self._max_loaded = max_loaded
        self._database = database
        self._gives_up = gives_up
        self._turns = {runtime.model: runtime.turn for runtime in runtimes if runtime.turn}
        self._left_at: dict[str, float] = defaultdict(lambda: -math.inf)
        self._bad_turns: Counter[str] = Counter()
        self._wake = threading.Event()
        signals.listen(Stopping, lambda _: self._wake.set())
        for runtime in runtimes:
            runtime.on_change = self._wake.set

    def run(self, stopping: threading.Event) -> None:
        outage = Outage("Swapping models")
        while not stopping.is_set():
            self._wake.clear()
            began_at = time.monotonic()
            with outage:
                self.step()
            # Counting a long backlog must not take the engine's CPU time.
            stopping.wait(min((time.monotonic() - began_at) / MAX_DUTY_CYCLE, 10 * TICK_SECONDS))
            self._wake.wait(TICK_SECONDS)

    def step(self) -> None:
        self._note_departures()
        self._start_loads()
        if any(t.leaves_for is not None or not t.may_load for t in self._turns.values()):
            return  # The last swap is still under way.
        work = read_waiting_work(self._database)
        residents = [_resident(model, turn, work[model]) for model, turn in self._turns.items()]
        if self._gives_up and all(not r.work and r.idle_for is not None for r in residents):
            self._raise_if_only_failures_wait(work)
        has_room = len(self._turns) < self._max_loaded
        if swap := choose_swap(residents, self._challengers(work), has_room=has_room):
            self._begin(swap)
            self._start_loads()

    def _note_departures(self) -> None:
        for model, turn in list(self._turns.items()):
            if turn.is_over or self._runtimes[model].has_stopped:
                del self._turns[model]
                self._left_at[model] = time.monotonic()
                self._bad_turns[model] += turn.error is not None
                if turn.has_progressed:
                    del self._bad_turns[model]

    def _start_loads(self) -> None:
        for model, turn in self._turns.items():
            num_loaded = sum(each.may_load for each in self._turns.values())
            if not turn.may_load and num_loaded < self._max_loaded:
                turn.may_load = True
                self._runtimes[model].wake()

    def _challengers(self, work: Mapping[str, ModelWork]) -> Iterator[Challenger]:
        waiting = [model for model in self._runtimes if work[model] and self._may_have_turn(model)]
        workers = Fleet(self._database).workers() if waiting else []
        served = {w.model for w in workers if w.slots or w.unready_reason == STILL_LOADING}
        for model in waiting:
            yield Challenger(model, work[model], self._unloaded_for(model), model in served)

    def _may_have_turn(self, model: str) -> bool:
        if model in self._turns or self._runtimes[model].has_stopped:
            return False
        bad_turns = min(self._bad_turns[model], 10)
        rest = bad_turns and min(MIN_REST_SECONDS * 2 ** (bad_turns - 1), MAX_REST_SECONDS)
        return self._unloaded_for(model) >= rest

    def _unloaded_for(self, model: str) -> float:
        return time.monotonic() - self._left_at[model]

    def _begin(self, swap: Swap) -> None:
        arriving = self._runtimes[swap.load.model]
        if leaving := swap.unload:
            log.info("Unloading %s, to make room for %s", leaving.model, arriving.model)
            self._bad_turns[leaving.model] += leaving.is_blocked
            self._turns[leaving.model].leaves_for = Urgency.of(swap.load.work).priority.tier
            self._runtimes[leaving.model].wake()
        arriving.turn = self._turns[arriving.model] = DeviceTurn()
        arriving.wake()

    def _raise_if_only_failures_wait(self, work: Mapping[str, ModelWork]) -> None:
        turns = [runtime.turn for model, runtime in self._runtimes.items() if work[model]]
        errors = [turn.error for turn in turns if turn and turn.error]
        if errors and len(errors) == len(turns):
            raise errors[0]


def _resident(model: str, turn: DeviceTurn, work: ModelWork) -> Resident:
    now, loaded_at, idle_since = time.monotonic(), turn.loaded_at, turn.idle_since
    if loaded_at is None:
        return Resident(model, work, load_seconds=None)
    return Resident(
        model,
        work,
        load_seconds=loaded_at - turn.began_at,
        loaded_for=now - loaded_at,
        idle_for=None if idle_since is None else now - idle_since,
        priority=PRIORITY_OF_TIER[turn.tier],
    )
