"""How many jobs of each tier a worker should take."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Self

from jobs.job import Tier

ONE_IN = 16


@dataclass(frozen=True)
class Room:
    """It counts the engine's requests, of which a job has one for each choice or input."""

    slots: int
    held: Counter[Tier] = field(default_factory=Counter)
    running: Counter[int] = field(default_factory=Counter)
    sizes: Counter[Tier] = field(default_factory=Counter)  # requests in each tier's latest job

    def free(self, tier: Tier) -> int:
        """Lower tiers take up no room, since they give way.

        Only a few at a time are offered: a job that waits here is lost to other workers.
        """
        held, running = (
            sum(count[t] for t in Tier if t <= tier) for count in (self.held, self.running)
        )
        free = min(self.slots - held, max(self.slots // 4, 4) - max(0, held - running))
        return max(0, -(-free // (self.sizes[tier] or 1)))

    def after(self, tier: Tier, taken: int) -> Self:
        return replace(self, held=self.held + Counter({tier: taken * (self.sizes[tier] or 1)}))


class SmallShare:
    """However many jobs the higher tiers have waiting, a lower gets one for every few of theirs."""

    def __init__(self) -> None:
        self._overtaken: Counter[Tier] = Counter()

    def note(self, tier: Tier, taken: int) -> None:
        """Of the jobs taken from a queue, or none if it was empty."""
        self._overtaken[tier] = 0
        self._overtaken.update({lower: taken for lower in Tier if lower > tier})

    def owed(self, tier: Tier, room: Room) -> int:
        most = -(-room.slots // ONE_IN) - room.held[tier]
        return max(0, min(self._overtaken[tier] // ONE_IN, most))
