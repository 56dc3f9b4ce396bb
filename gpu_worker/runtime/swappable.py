"""A runtime whose model is loaded only during its turns on a device, which a `Swapper` grants.

Unloading ends the engine's process, which is the one sure way to get all of its memory back.
"""

import gc
import logging
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from gpu_worker.engine.options import EngineOptions
from gpu_worker.runtime.base import Capacity, Runtime, RuntimeOutput
from gpu_worker.runtime.engine_process import EngineProcess
from gpu_worker.runtime.local import LocalRuntime
from gpu_worker.runtime.model_source import FetchedModel, ModelSource
from jobs.metrics.journal import MetricsBuffer
from jobs.model.attempt import Attempt, Claim
from jobs.model.errors import first_line
from jobs.model.job import Tier
from jobs.queue.fleet import NOT_LOADED, STILL_LOADING, WorkerStatus

log = logging.getLogger(__name__)


@dataclass
class DeviceTurn:
    """One stay of a model on a device. The swapper's thread and the worker's share it.

    Times are on the monotonic clock.
    """

    # The swapper sets these. It grants a turn at once, so that other workers see it coming, but
    # the load may have to wait for another model to leave.
    may_load: bool = False
    # Once this is set, the model hands back the jobs of lower tiers, finishes the rest and leaves.
    leaves_for: Tier | None = None

    # The worker's thread sets these.
    began_at: float = 0
    loaded_at: float | None = None
    idle_since: float | None = None
    tier: Tier = Tier.LOW  # This is the most urgent of the running jobs, or of those that ran last.
    has_progressed: bool = False
    error: Exception | None = None
    is_over: bool = False


class SwappableRuntime(Runtime):
    def __init__(
        self,
        source: ModelSource,
        options: EngineOptions,
        new_runtime: Callable[[EngineProcess], LocalRuntime],
        first_engine: EngineProcess | None = None,
    ) -> None:
        """With `first_engine`, the model's first turn has already begun."""
        super().__init__(source.name)
        self._source: ModelSource | FetchedModel = source
        self._options, self._new_runtime, self._first_engine = options, new_runtime, first_engine
        self._inner: LocalRuntime | None = None
        self._held: dict[Attempt, Tier] = {}
        self._is_leaving = self.has_stopped = False
        self._last_status = WorkerStatus(self.model, 0, weights=source.weights)
        self.turn = DeviceTurn(may_load=True) if first_engine else None
        self.wake: Callable[[], None] = lambda: None
        # The swapper sets this, to hear when the model has fallen idle or has left.
        self.on_change: Callable[[], None] = lambda: None

    def start(
        self, wake: Callable[[], None], note_progress: Callable[[], None], metrics: MetricsBuffer
    ) -> None:
        self.wake, self._note_progress, self._metrics = wake, note_progress, metrics
        wake()

    @property
    def is_ready(self) -> bool:
        inner = self._inner
        return inner is not None and inner.is_ready and not self._is_leaving

    @property
    def unready_reason(self) -> str | None:
        if self.is_ready:
            return None
        if (turn := self.turn) and turn.error:
            return f"The model failed to load: {first_line(turn.error)}"
        is_coming = turn and not turn.is_over and turn.leaves_for is None
        return STILL_LOADING if is_coming else NOT_LOADED

    @property
    def capacity(self) -> Capacity:
        return self._inner.capacity if self._inner and self.is_ready else Capacity(slots=0)

    @property
    def status(self) -> WorkerStatus:
        if (inner := self._inner) and inner.is_ready:
            self._last_status = inner.status
        if (reason := self.unready_reason) is None:
            return self._last_status
        is_standby = not (self.turn and self.turn.error)
        return self._last_status._replace(
            slots=0, kv_use=0, unready_reason=reason, is_standby=is_standby
        )

    def submit(self, claims: Sequence[Claim]) -> None:
        self._held |= {claim.attempt: claim.tier for claim in claims}
        if self._inner:
            self._inner.submit(claims)

    def abort(self, attempts: Collection[Attempt]) -> None:
        self._forget(attempts)
        if self._inner:
            self._inner.abort(attempts)

    def poll(self, *, with_checkpoints: bool = False) -> RuntimeOutput:
        if not (turn := self.turn) or turn.is_over or not turn.may_load:
            # The worker may have submitted a job just as the turn ended.
            return self._decline_all()
        try:
            output = self._poll_inner(self._inner or self._load(turn), turn, with_checkpoints)
        except Exception as error:
            if self._inner and self._inner.is_ready:
                raise
            log.error("%s failed to load, and will be tried again: %s", self.model, error)
            turn.error, output = error, self._decline_all()
        if turn.error or (self._is_leaving and not self._held):
            self._end_turn()
        return output

    def interrupt(self) -> None:
        if inner := self._inner:
            inner.interrupt()

    def stop(self) -> None:
        self._end_turn()
        self.has_stopped = True  # The swapper may now give the memory to another model.

    def _decline_all(self) -> RuntimeOutput:
        held, self._held = self._held, {}
        return RuntimeOutput(declined=set(held))

    def _load(self, turn: DeviceTurn) -> LocalRuntime:
        engine = self._first_engine or EngineProcess(self._source, self._options)
        self._first_engine, turn.began_at = None, engine.started_at
        (inner := self._new_runtime(engine)).start(self.wake, self._note_progress, self._metrics)
        self._inner = inner
        return inner

    def _poll_inner(
        self, inner: LocalRuntime, turn: DeviceTurn, with_checkpoints: bool
    ) -> RuntimeOutput:
        leaves_for = turn.leaves_for
        self._is_leaving = leaves_for is not None
        # Without progress in each turn, a job that is always interrupted would never end.
        may_interrupt = leaves_for is not None and turn.has_progressed
        interrupted = {
            a for a, tier in self._held.items() if may_interrupt and tier > (leaves_for or 0)
        }
        output = inner.poll(with_checkpoints=with_checkpoints or bool(interrupted))
        if interrupted := interrupted - output.released:
            inner.abort(interrupted)
            output.declined |= interrupted
        turn.has_progressed |= bool(output.outcomes or output.stable)
        if turn.loaded_at is None and inner.is_ready:
            turn.idle_since = turn.loaded_at = time.monotonic()
        if self._held:
            turn.tier, turn.idle_since = min(self._held.values()), None
        self._forget(output.released)
        return output

    def _forget(self, attempts: Collection[Attempt]) -> None:
        for attempt in attempts:
            self._held.pop(attempt, None)
        if attempts and not self._held and self.turn:
            self.turn.idle_since = time.monotonic()
            self.on_change()

    def _end_turn(self) -> None:
        if inner := self._inner:
            # Later turns load the same files, even if a link or a branch has moved meanwhile.
            self._source, self._inner = inner.source, None
            inner.stop()
            del inner
            gc.collect()  # The tokenizer is large, and is held by reference cycles.
        self._is_leaving = False
        if self.turn:
            self.turn.is_over = True
        self.on_change()
