"""Tracks which worker last ran each prompt prefix, and says whether it can take more jobs."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from jobs.model.estimate import prefix_keys_of
from jobs.policies.grouping import MAX_PREFIX_GROUP

MAX_INDEXED_PREFIXES = 20_000
# A prompt is hashed at several prefix lengths. Only this many of the longest are looked up, because
# a short match saves little prefill. Except in a huge prompt, each covers over a third of the text.
PREFIXES_TO_TRY = 3


class SlotUse(NamedTuple):
    """A worker's total slots, and how many of them are taken."""

    slots: int
    taken: int


class PrefixIndex:
    """Maps each recent prompt prefix to the last worker that ran it, and so may have it cached."""

    def __init__(self) -> None:
        self._last: OrderedDict[tuple[Hashable, str], str] = OrderedDict()

    def record(self, cache: Hashable, prefix: str, worker: str) -> None:
        """Record that the worker has run this prefix.

        `cache` is a namespace: only jobs with the same value can share KV cache pages.
        """
        for key in prefix_keys_of(prefix):
            self._last[cache, key] = worker
            self._last.move_to_end((cache, key))
        while len(self._last) > MAX_INDEXED_PREFIXES:
            self._last.popitem(last=False)

    def find(self, cache: Hashable, prefix: str) -> str | None:
        """Return the last worker that ran a long part of this prefix, or None if none is known."""
        found = (self._last.get((cache, key)) for key in prefix_keys_of(prefix)[:PREFIXES_TO_TRY])
        return next(filter(None, found), None)


def can_take(holder: str, jobs: int, fleet: Mapping[str, SlotUse]) -> bool:
    """Say whether the worker `holder` has free slots for this many more jobs.

    It must also end up with at most MAX_PREFIX_GROUP jobs more than the idlest worker.
    """
    if holder not in fleet:
        return False
    idlest = min(use.taken for use in fleet.values())
    return fleet[holder].taken + jobs <= min(fleet[holder].slots, idlest + MAX_PREFIX_GROUP)
