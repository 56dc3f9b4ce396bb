"""The interface between a worker and whatever runs its jobs.

The worker submits claimed jobs to a runtime, and can abort them. The runtime returns streamed
output (deltas), checkpoints and outcomes, and says how much more it can take.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from jobs.metrics.journal import MetricsBuffer
from jobs.model.attempt import Attempt, Checkpoint, Claim, Delta, Outcome
from jobs.model.job import Tier
from jobs.queue.fleet import WorkerStatus

# A worker claims no job of a tier while it holds bodies of this size, for that tier and above.
MAX_HELD_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Capacity:
    """How many sequences a runtime can run at once (its slots), and each priority tier's use.

    A job takes one slot for each choice that it generates, or each input that it embeds.
    """

    slots: int
    # `held` counts the unfinished sequences of accepted jobs, whether running or waiting.
    held: Counter[Tier] = field(default_factory=Counter)
    running: Counter[int] = field(default_factory=Counter)
    # The latest job of each tier took this many slots, and the next is expected to take as many.
    slots_per_job: Counter[Tier] = field(default_factory=Counter)
    # The worker fills in the total size of the bodies that it holds for each tier.
    held_bytes: Counter[Tier] = field(default_factory=Counter)
    # The runtime takes this many sequences beyond its slots, so that a slot that is freed does not
    # wait for a claim. Urgent jobs are not held so, since another worker may be free sooner.
    prefetch: int = 0

    def free(self, tier: Tier) -> int:
        """Return how many jobs of this tier the worker should claim now."""
        # Less urgent tiers (larger numbers) are not counted, because this tier runs before them.
        held, running, held_bytes = (
            sum(number for t, number in count.items() if t <= tier)
            for count in (self.held, self.running, self.held_bytes)
        )
        if held_bytes >= MAX_HELD_BYTES:
            return 0
        # Limit the work that waits inside the runtime, where no other worker can take it.
        may_wait = max(self.slots // 4, 4) - max(0, held - running)
        free_slots = min(self.slots + self.prefetch * (tier != Tier.HIGH) - held, may_wait)
        return max(0, -(-free_slots // (self.slots_per_job[tier] or 1)))

    def after(self, tier: Tier, jobs: int) -> Self:
        """Return the capacity that is expected to be left after taking `jobs` more of this tier."""
        slots = jobs * (self.slots_per_job[tier] or 1)
        return replace(self, held=self.held + Counter({tier: slots}))


@dataclass
class RuntimeOutput:
    """What has become of a runtime's jobs since it was last polled."""

    deltas: dict[Attempt, list[Delta]] = field(default_factory=dict)
    checkpoints: dict[Attempt, Checkpoint] = field(default_factory=dict)
    # These attempts have run long enough without a crash for their jobs' crash counts to be reset.
    stable: set[Attempt] = field(default_factory=set)
    outcomes: list[Outcome] = field(default_factory=list)
    # The runtime lost these attempts in a crash.
    crashed: set[Attempt] = field(default_factory=set)
    # The runtime gives these attempts back, because it was full or its model was unavailable.
    declined: set[Attempt] = field(default_factory=set)

    @property
    def released(self) -> set[Attempt]:
        """The attempts that the runtime no longer holds."""
        return {outcome.attempt for outcome in self.outcomes} | self.crashed | self.declined


class Runtime(ABC):
    """Runs claimed jobs for one model. The worker calls it from one thread, except where noted."""

    def __init__(self, model: str) -> None:
        self.model = model

    @abstractmethod
    def start(
        self, wake: Callable[[], None], note_progress: Callable[[], None], metrics: MetricsBuffer
    ) -> None:
        """Begin to load the model, without waiting for it.

        The runtime calls `wake` whenever it should be polled, and `note_progress` as its work
        advances, both from any thread. If it holds jobs and notes no progress for
        `--stall-seconds`, the worker calls `interrupt`.
        """

    @property
    @abstractmethod
    def is_ready(self) -> bool:
        """Whether the model is loaded and can run jobs now. Any thread may read this."""

    @property
    def unready_reason(self) -> str | None:
        """Why the runtime is not ready, except during its first load. Any thread may read this."""
        return None

    @property
    @abstractmethod
    def capacity(self) -> Capacity: ...

    @property
    @abstractmethod
    def status(self) -> WorkerStatus:
        """The status that the worker's heartbeat reports. The heartbeat's thread reads this."""

    @abstractmethod
    def submit(self, claims: Sequence[Claim]) -> None:
        """Start these jobs. Unless aborted, `poll` reports each as ended, crashed or declined."""

    @abstractmethod
    def abort(self, attempts: Collection[Attempt]) -> None:
        """Stop these jobs and forget them."""

    @abstractmethod
    def poll(self, *, with_checkpoints: bool = False) -> RuntimeOutput:
        """Return what is new, without waiting. Raise an exception if the model cannot be loaded.

        With `with_checkpoints`, add a checkpoint for each resumable job that has made new progress.
        """

    @abstractmethod
    def interrupt(self) -> None:
        """Make a hung runtime report its jobs as crashed. The heartbeat's thread calls this."""

    @abstractmethod
    def stop(self) -> None: ...
