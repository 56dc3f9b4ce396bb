"""Says what keeps waiting work from starting, apart from other work that is ahead of it."""

from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel

from jobs.model.job import Lane, Priority


class WaitReason(BaseModel):
    code: Literal["no_worker", "not_loaded", "paused", "capped", "pinned"]
    message: str


BATCH_IS_PAUSED = WaitReason(code="paused", message="The batch is paused.")


@dataclass
class WaitReasons:
    """The state of the fleet and the queues at one moment."""

    served: set[str] = field(default_factory=set)  # These models have slots.
    on_standby: set[str] = field(default_factory=set)
    failing: set[str] = field(default_factory=set)  # These have a worker that cannot run them.
    # These are each model's weights that are ready or on standby. `loaded` has the ready ones.
    fingerprints: dict[str, set[str]] = field(default_factory=dict)
    loaded: set[tuple[str, str]] = field(default_factory=set)
    paused: set[tuple[str, Priority]] = field(default_factory=set)
    # This has each tenant that runs as many jobs as its `max_running` allows, with that limit.
    capped: dict[str, int] = field(default_factory=dict)

    def of_model(self, model: str) -> WaitReason | None:
        if model in self.served:
            return None
        if model in self.on_standby:
            return _not_loaded(model)
        message = f"No worker is ready to run {model}."
        if model in self.failing:
            message += " One has failed to load or reach it, and `headrace workers` says why."
        return WaitReason(code="no_worker", message=message)

    def of_queue(self, model: str, priority: Priority) -> WaitReason | None:
        if (model, priority) in self.paused:
            message = f"The {priority.label} queue of {model} is paused."
            return WaitReason(code="paused", message=message)
        return self.of_model(model)

    def of_lane(self, lane: Lane, pin: str | None = None) -> WaitReason | None:
        """`pin` is the fingerprint of the only weights that may run the work."""
        served = self.fingerprints.get(lane.model)
        if pin and served and pin not in served:
            message = (
                f"The batch is pinned to the weights {pin}, and {lane.model} is now "
                f"{' and '.join(sorted(served))}. Serve those weights again, or unpin the batch."
            )
            return WaitReason(code="pinned", message=message)
        if reason := self.of_queue(lane.model, lane.priority):
            return reason
        if pin and served and (lane.model, pin) not in self.loaded:
            return _not_loaded(f"{lane.model} ({pin})")
        if cap := self.capped.get(lane.tenant):
            message = f"The tenant is at its cap of {cap:,} running jobs (--max-running)."
            return WaitReason(code="capped", message=message)
        return None


def _not_loaded(model: str) -> WaitReason:
    message = f"{model} is not loaded, and waits for its turn on a worker (--max-loaded)."
    return WaitReason(code="not_loaded", message=message)
