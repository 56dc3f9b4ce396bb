"""Shares one device among more models than it can hold, for `--max-loaded`.

Each model has a worker of its own, which is on standby while the model is not loaded. The swapper
reads the backlog, asks `jobs/policies/swapping.py` what to do, and grants and ends the turns.
"""

import logging
import math
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpu_worker.runtime.swappable import DeviceTurn, SwappableRuntime
from jobs.batches.sub_batches import runnable_sub_batches
from jobs.db.database import Database
from jobs.messaging.signals import SignalBus, Stopping
from jobs.model.clock import Clock
from jobs.model.errors import Outage
from jobs.model.job import Priority, Tier
from jobs.monitoring.demand import read_waiting_work
from jobs.policies.swapping import Challenger, ModelWork, Resident, Swap, Urgency, choose_swap
from jobs.queue.backlog_stats import MAX_DUTY_CYCLE
from jobs.queue.fleet import STILL_LOADING, Fleet

log = logging.getLogger(__name__)

TICK_SECONDS = 0.5
# After a failed load, a model waits this long for its next. Each further failure doubles the wait.
MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 30, 900
# If a model had to leave because its work could not start, such work is ignored for this long.
IGNORED_SECONDS = 30


@dataclass
class TurnHistory:
    """What the swapper remembers of one model."""

    left_at: float = -math.inf
    retry_seconds: float = 0  # This is 0 unless the latest load failed.
    # Since this time, the model has been loaded and idle although it had waiting work.
    stuck_since: float | None = None
    blocked_priorities: frozenset[Priority] = frozenset()


class Swapper:
    def __init__(
        self,
        runtimes: Sequence[SwappableRuntime],
        max_loaded: int,
        database: Database,
        signals: SignalBus,
        *,
        gives_up: bool = False,
        clock: Clock = time.monotonic,
    ) -> None:
        """With `gives_up`, a failed load is raised once no other model has any work left."""
        self._runtimes = {runtime.model: runtime for runtime in runtimes}
        self._max_loaded = max_loaded
        self._database = database
        self._gives_up = gives_up
        self._clock = clock
        self._turns = {runtime.model: runtime.turn for runtime in runtimes if runtime.turn}
        self._history = {runtime.model: TurnHistory() for runtime in runtimes}
        self._wake = threading.Event()
        signals.listen(Stopping, lambda _: self._wake.set())
        for runtime in runtimes:
            runtime.on_change = self._wake.set

    def run(self, stopping: threading.Event) -> None:
        outage = Outage("Swapping models")
        while not stopping.is_set():
            self._wake.clear()
            began_at = self._clock()
            with outage:
                self.step()
            # Counting a long backlog must not take the engine's CPU time.
            stopping.wait(min((self._clock() - began_at) / MAX_DUTY_CYCLE, 10 * TICK_SECONDS))
            self._wake.wait(TICK_SECONDS)

    def step(self) -> None:
        self._note_departures()
        self._start_loads()
        if any(t.leaves_for is not None or not t.may_load for t in self._turns.values()):
            return  # The last swap is still under way.
        work = read_waiting_work(self._database)
        residents = [self._resident(model, work[model]) for model in self._turns]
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
                history = self._history[model]
                longer = min(max(2 * history.retry_seconds, MIN_RETRY_SECONDS), MAX_RETRY_SECONDS)
                history.left_at, history.retry_seconds = self._clock(), longer if turn.error else 0

    def _start_loads(self) -> None:
        for model, turn in self._turns.items():
            num_loaded = sum(each.may_load for each in self._turns.values())
            if not turn.may_load and num_loaded < self._max_loaded:
                turn.may_load = True
                self._runtimes[model].wake()

    def _resident(self, model: str, work: ModelWork) -> Resident:
        turn, history, now = self._turns[model], self._history[model], self._clock()
        loaded_at, idle_since = turn.loaded_at, turn.idle_since
        if loaded_at is None:
            return Resident(model, work, load_seconds=None)
        is_stuck = bool(work) and idle_since is not None
        history.stuck_since = max(history.stuck_since or now, idle_since or 0) if is_stuck else None
        return Resident(
            model,
            work,
            load_seconds=loaded_at - turn.began_at,
            loaded_for=now - loaded_at,
            idle_for=None if idle_since is None else now - idle_since,
            priority=Priority.NORMAL if turn.tier == Tier.RESERVED else Priority[turn.tier.name],
            stuck_for=now - (history.stuck_since or now),
        )

    def _challengers(self, work: Mapping[str, ModelWork]) -> Iterator[Challenger]:
        waiting = {}
        for model, history in self._history.items():
            unloaded_for = self._clock() - history.left_at
            ignored = history.blocked_priorities if unloaded_for < IGNORED_SECONDS else frozenset()
            own = {
                priority: each for priority, each in work[model].items() if priority not in ignored
            }
            is_out = model not in self._turns and not self._runtimes[model].has_stopped
            if own and is_out and unloaded_for >= history.retry_seconds:
                waiting[model] = own, unloaded_for
        served = self._served_models() if waiting else ()
        for model, (own, unloaded_for) in waiting.items():
            yield Challenger(model, own, unloaded_for, model in served)

    def _served_models(self) -> set[str]:
        """Return the models whose work can all run on workers that are ready or loading."""
        loaded = {
            (worker.model, worker.fingerprint)
            for worker in Fleet(self._database).workers()
            if worker.slots or worker.unready_reason == STILL_LOADING
        }
        with self._database.read() as connection:
            parts = runnable_sub_batches(connection)
        pinned = {
            (part.lane.model, part.pin) for part in parts if part.pin and part.unfinished.jobs
        }
        return {model for model, _ in loaded} - {model for model, _ in pinned - loaded}

    def _begin(self, swap: Swap) -> None:
        arriving = self._runtimes[swap.load.model]
        if leaving := swap.unload:
            log.info("Unloading %s, to make room for %s", leaving.model, arriving.model)
            blocked = leaving.work if leaving.is_blocked else ()
            self._history[leaving.model].blocked_priorities = frozenset(blocked)
            self._turns[leaving.model].leaves_for = Urgency.of(swap.load.work).priority.tier
            self._runtimes[leaving.model].wake()
        arriving.turn = self._turns[arriving.model] = DeviceTurn()
        arriving.wake()

    def _raise_if_only_failures_wait(self, work: Mapping[str, ModelWork]) -> None:
        turns = [runtime.turn for model, runtime in self._runtimes.items() if work[model]]
        errors = [turn.error for turn in turns if turn and turn.error]
        if errors and len(errors) == len(turns):
            raise errors[0]
