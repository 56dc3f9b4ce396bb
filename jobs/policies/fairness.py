"""Shares a queue fairly among tenants (start-time fair queueing), and among priorities."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import TypeVar

from jobs.model.job import Priority

Work = TypeVar("Work")

# In `Calibration`, a past job's weight halves each time its tenant uses this many more tokens.
HALF_LIFE_TOKENS = 50_000
# Once in this many rounds of dispatch, normal or low priority gets the first use of a tenant's
# `max_running` limit, ahead of high priority.
ROUNDS_PER_PROMOTION = 11


def priority_order(round_number: int) -> list[Priority]:
    """Return the order in which priorities use up a tenant's `max_running` in this round.

    High priority usually goes first. A lower priority does now and then, so that it never starves.
    """
    cycle, position = divmod(round_number, ROUNDS_PER_PROMOTION)
    promotes = position == ROUNDS_PER_PROMOTION - 1
    first = (Priority.NORMAL, Priority.LOW)[cycle % 2] if promotes else Priority.HIGH
    return sorted(Priority, key=lambda priority: priority != first)


class FairQueue:
    """Interleaves tenants' work fairly.

    A tenant saves up no credit while it is idle, but is among the first served when it returns.
    """

    def __init__(self) -> None:
        # The virtual time is the fair-queueing clock. It advances by the cost (tokens times price)
        # of what is served to a tenant that always has work.
        self._virtual_time = 0.0
        # Each tenant's last item is remembered as (virtual start time, tokens).
        self._latest: dict[str, tuple[float, int]] = {}

    def interleave(
        self, queues: Mapping[str, Iterator[tuple[int, Work]]], price: Callable[[str], float]
    ) -> Iterator[tuple[str, Work]]:
        """Yield (tenant, work) in fair order, from each tenant's queue of (tokens, work).

        `price` gives a tenant's cost per token. A tenant is charged as each item is yielded, so the
        caller may stop at any point. Each call prices a tenant's last item again, so that a poor
        first estimate does not hold the tenant back for long.
        """
        finish_times = {t: start + tokens * price(t) for t, (start, tokens) in self._latest.items()}
        self._latest = {
            t: last for t, last in self._latest.items() if finish_times[t] > self._virtual_time
        }
        heap = [(max(finish_times.get(tenant, 0), self._virtual_time), tenant) for tenant in queues]
        heapq.heapify(heap)
        while heap:
            start, tenant = heapq.heappop(heap)
            for tokens, work in islice(queues[tenant], 1):
                self._virtual_time, self._latest[tenant] = start, (start, tokens)
                heapq.heappush(heap, (start + tokens * price(tenant), tenant))
                yield tenant, work


class Calibration:
    """Learns how each tenant's real token use compares with the estimates.

    Estimates rely on `max_tokens`, which may be far above the real length of the answers.
    """

    def __init__(self) -> None:
        self._estimated: dict[str, float] = defaultdict(float)
        self._used: dict[str, float] = defaultdict(float)

    def record(self, tenant: str, estimated: int, used: int) -> None:
        kept = 0.5 ** (used / HALF_LIFE_TOKENS)
        self._estimated[tenant] = self._estimated[tenant] * kept + max(estimated, 1)
        self._used[tenant] = self._used[tenant] * kept + used

    def ratio(self, tenant: str) -> float:
        """Return the tenant's recent ratio of used tokens to estimated tokens."""
        return used / self._estimated[tenant] if (used := self._used.get(tenant)) else 1
