"""Which worker holds a prefix, and whether more of its jobs should go there."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from jobs.model.estimate import starts_of
from jobs.policies.grouping import MAX_PREFIX_GROUP

REMEMBERED = 20_000
NEAR_LEVELS = 3  # a start this near the end of a key is over a third of its prompt


class SlotUse(NamedTuple):
    """Of one worker."""

    slots: int
    taken: int


class PrefixIndex:
    """The last worker to run a prefix is the likeliest to have its pages."""

    def __init__(self) -> None:
        self._last: OrderedDict[tuple[Hashable, str], str] = OrderedDict()

    def note(self, cache: Hashable, prefix: str, worker: str) -> None:
        """Only jobs of one `cache` can share pages."""
        for start in starts_of(prefix):
            self._last[cache, start] = worker
            self._last.move_to_end((cache, start))
        while len(self._last) > REMEMBERED:
            self._last.popitem(last=False)

    def find(self, cache: Hashable, prefix: str) -> str | None:
        """The one that holds the most of it, if that is worth the trouble."""
        found = (self._last.get((cache, start)) for start in starts_of(prefix)[:NEAR_LEVELS])
        return next(filter(None, found), None)


def can_take(holder: str, jobs: int, fleet: Mapping[str, SlotUse]) -> bool:
    """It must have the slots, and may not get far ahead of the idlest worker."""
    if holder not in fleet:
        return False
    idlest = min(seats.taken for seats in fleet.values())
    return fleet[holder].taken + jobs <= min(fleet[holder].slots, idlest + MAX_PREFIX_GROUP)
