"""Chooses which models a device holds, when it has more than fit (`--max-loaded`).

A load is slow, so a model keeps its place until its work is done. It gives way earlier to work
that is more urgent. So that nothing starves, it also gives way once it is only running work that
arrived well after another model began to wait.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jobs.model.job import Priority

# A model also runs the work that arrives up to this long after another began to wait, or up to
# this many times as long as it took to load. That bounds the share of time that is spent loading.
PATIENCE_SECONDS, PATIENCE_LOADS = 20, 10
LOWER_PRIORITY_PATIENCE = 10  # Work of a lower priority waits this many times as long.
# A model that has waited this long is loaded next, whatever its priority.
STARVING_SECONDS = 600
# If a loaded model starts none of its waiting work in this long, something else holds that work up.
BLOCKED_SECONDS = 5
# A deadline is at risk if it is no further away than this, plus twice the time that the work needs.
RISK_SECONDS = 60


class QueuedWork(NamedTuple):
    """One model's waiting work at one priority."""

    oldest_seconds: float
    deadline: float = math.inf  # The soonest deadline is this many seconds away.
    seconds_needed: float = 0
    oldest_in_flight: float = math.inf  # This is the age of the oldest dispatched or running job.


ModelWork = Mapping[Priority, QueuedWork]


class Urgency(NamedTuple):
    """The lowest sorts first. `deadline` is infinite unless a deadline is at risk."""

    priority: Priority
    deadline: float = math.inf

    @classmethod
    def of(cls, work: ModelWork) -> "Urgency":
        first = work[priority := min(work)]
        is_at_risk = first.deadline < RISK_SECONDS + 2 * first.seconds_needed
        return cls(priority, first.deadline if is_at_risk else math.inf)


class Resident(NamedTuple):
    """A model that is loaded, or loading."""

    model: str
    work: ModelWork
    load_seconds: float | None  # This is None while the model is loading.
    loaded_for: float = 0
    idle_for: float | None = None  # This is None while the model runs jobs.
    # This is the most urgent of its running jobs or, if it is idle, of those that it ran last.
    priority: Priority = Priority.LOW
    stuck_for: float = 0  # It has been idle for this long although it had waiting work.

    @property
    def is_blocked(self) -> bool:
        return self.stuck_for > BLOCKED_SECONDS


class Challenger(NamedTuple):
    """A model that has waiting work, and is not loaded here."""

    model: str
    work: ModelWork
    unloaded_for: float = math.inf
    is_served_elsewhere: bool = False

    @property
    def waited(self) -> float:
        return min(self.unloaded_for, max(each.oldest_seconds for each in self.work.values()))

    @property
    def is_starving(self) -> bool:
        return self.waited > STARVING_SECONDS


class Swap(NamedTuple):
    load: Challenger
    unload: Resident | None


def choose_swap(
    residents: list[Resident], challengers: Iterable[Challenger], *, has_room: bool
) -> Swap | None:
    for challenger in sorted(challengers, key=_rank):
        if has_room:
            return Swap(challenger, None)
        if yielding := [each for each in residents if _gives_way(each, challenger)]:
            return Swap(challenger, max(yielding, key=lambda r: (r.idle_for or 0, r.priority)))
    return None


def _rank(challenger: Challenger) -> tuple[bool, float, Urgency, float]:
    starved_for = challenger.waited if challenger.is_starving else 0
    urgency = Urgency.of(challenger.work)
    return challenger.is_served_elsewhere, -starved_for, urgency, -challenger.waited


def _gives_way(resident: Resident, challenger: Challenger) -> bool:
    if resident.load_seconds is None:
        return not resident.work
    theirs = Urgency.of(challenger.work)
    if resident.idle_for is not None and (not resident.work or resident.is_blocked):
        # Urgent requests tend to follow each other, so their model lingers for as long as a load.
        may_linger = resident.priority < theirs.priority and not challenger.is_starving
        return not may_linger or resident.idle_for > resident.load_seconds
    if challenger.is_served_elsewhere or resident.loaded_for < resident.load_seconds:
        return False
    running = [Urgency(resident.priority)] if resident.idle_for is None else []
    own = min([*running, *([Urgency.of(resident.work)] if resident.work else [])])
    if theirs < own:
        return True
    patience = max(PATIENCE_SECONDS, PATIENCE_LOADS * resident.load_seconds)
    if theirs.priority > own.priority and not challenger.is_starving:
        patience *= LOWER_PRIORITY_PATIENCE
    # Old work that never starts, as that of a capped tenant, must not hold the device for ever.
    ages = (
        min(work.oldest_seconds, work.oldest_in_flight if challenger.is_starving else math.inf)
        for priority, work in resident.work.items()
        if priority <= theirs.priority
    )
    return min(challenger.waited, resident.loaded_for) - max(ages, default=0) > patience
