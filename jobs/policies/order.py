"""Orders one tenant's work within a priority. The sort key, `place`, is a time."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from jobs.model.estimate import shared_tokens

AGEING_TOKENS_PER_SECOND = 10
MAX_SIZE_PENALTY_SECONDS = 3600
JOIN_SECONDS = 300


class Order(StrEnum):
    ARRIVAL = "arrival"
    SHORTEST = "shortest"

    def size_penalty(self, tokens: int) -> float:
        """Return the seconds to add to the arrival time of work of this size, when sorting.

        The penalty lets smaller work go first, unless that work arrives much later.
        """
        if self is Order.ARRIVAL:
            return 0
        return min(tokens / AGEING_TOKENS_PER_SECOND, MAX_SIZE_PENALTY_SECONDS)


class Neighbour(NamedTuple):
    prefix: str
    place: float


def place_for(prefix: str, own: float, previous: str, neighbours: Iterable[Neighbour]) -> float:
    """Return a new job's sort key: that of a waiting job with a similar prompt, or else `own`.

    `prefix` is the hashed prompt prefix of the new job, and `previous` that of the job it would
    follow at `own`. The new job joins a neighbour only if it shares more tokens with the neighbour
    than with that job. Its key becomes at most JOIN_SECONDS earlier, which limits how long a
    growing group delays the jobs behind it.
    """
    best, place = shared_tokens(prefix, previous), own
    for neighbour in neighbours:
        shared = shared_tokens(prefix, neighbour.prefix)
        if shared > best and 0 <= own - neighbour.place <= JOIN_SECONDS:
            best, place = shared, neighbour.place
    return place
