"""Shares a queue among tenants by weighted tokens: start-time fair queueing."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import TypeVar

from jobs.model.job import Priority

Work = TypeVar("Work")

MEMORY_TOKENS = 50_000
ONE_IN = 11


def priority_order(round_number: int) -> list[Priority]:
    """In which priorities draw on a tenant's cap. Now and then a lower one goes first."""
    turn, rest = divmod(round_number, ONE_IN)
    first = (Priority.NORMAL, Priority.LOW)[turn % 2] if rest == ONE_IN - 1 else Priority.HIGH
    return sorted(Priority, key=lambda priority: priority != first)


class FairQueue:
    """A tenant that was idle has saved nothing up, but goes next."""

    def __init__(self) -> None:
        self._served = 0.0  # the weighted tokens of a tenant that has always had work
        self._latest: dict[str, tuple[float, int]] = {}  # where its last work started, and its size

    def interleave(
        self, lines: Mapping[str, Iterator[tuple[int, Work]]], price: Callable[[str], float]
    ) -> Iterator[tuple[str, Work]]:
        """Each piece of work comes with its tokens, and each tenant has a price for one.

        Work is paid for as it is taken, so the caller may stop at any point. The last piece is
        priced anew each time, so that a poor first guess holds up no tenant for long.
        """
        paid = {t: start + tokens * price(t) for t, (start, tokens) in self._latest.items()}
        self._latest = {t: last for t, last in self._latest.items() if paid[t] > self._served}
        turns = [(max(paid.get(tenant, 0), self._served), tenant) for tenant in lines]
        heapq.heapify(turns)
        while turns:
            start, tenant = heapq.heappop(turns)
            for tokens, work in islice(lines[tenant], 1):
                self._served, self._latest[tenant] = start, (start, tokens)
                heapq.heappush(turns, (start + tokens * price(tenant), tenant))
                yield tenant, work


class Calibration:
    """Learns what estimates are worth, since `max_tokens` may be far above what is written."""

    def __init__(self) -> None:
        self._estimated: dict[str, float] = defaultdict(float)
        self._used: dict[str, float] = defaultdict(float)

    def note(self, tenant: str, estimated: int, used: int) -> None:
        kept = 0.5 ** (used / MEMORY_TOKENS)
        self._estimated[tenant] = self._estimated[tenant] * kept + max(estimated, 1)
        self._used[tenant] = self._used[tenant] * kept + used

    def ratio(self, tenant: str) -> float:
        """Tokens used for each that was estimated."""
        return used / self._estimated[tenant] if (used := self._used.get(tenant)) else 1
