"""The order of one tenant's work within a priority. A place in it is a time: earlier goes first."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from jobs.model.estimate import shared_tokens

AGEING_TOKENS_PER_SECOND = 10
LONGEST_HANDICAP = 3600
JOIN_SECONDS = 300


class Order(StrEnum):
    ARRIVAL = "arrival"
    SHORTEST = "shortest"

    def handicap(self, tokens: int) -> float:
        """Seconds by which work counts as arriving later. After those, nothing new overtakes it."""
        if self is Order.ARRIVAL:
            return 0
        return min(tokens / AGEING_TOKENS_PER_SECOND, LONGEST_HANDICAP)


class Neighbour(NamedTuple):
    prefix: str
    place: float


def place_for(prefix: str, own: float, previous: str, neighbours: Iterable[Neighbour]) -> float:
    """A job takes the place of a waiting one whose prompt starts as its own does.

    It has no need to if the job just before its `own` place shares as much. And only a recent place
    can be joined, which bounds how long a group holds up those behind it.
    """
    best, place = shared_tokens(prefix, previous), own
    for neighbour in neighbours:
        shared = shared_tokens(prefix, neighbour.prefix)
        if shared > best and 0 <= own - neighbour.place <= JOIN_SECONDS:
            best, place = shared, neighbour.place
    return place
