"""How many ids wait on the broker, and how many share one message.

What is on the broker can no longer be reordered, so the window is short. A message costs about as
much as all else that the service does for a job, so a fast fleet needs groups. But a worker takes a
message whole, room or no room, so a group is kept to what the fleet gets through in a moment.
"""

from collections import deque
from dataclasses import dataclass
from itertools import islice

WINDOW_SECONDS = 0.5
GROUP_SECONDS = 0.02
LONGEST_REST = 0.05
LARGEST_GROUP = 32
SLOTS_PER_GROUPED_JOB = 8


@dataclass(frozen=True)
class Window:
    slots: int  # of the fleet
    rate: int  # jobs a second

    @property
    def size(self) -> int:
        wanted = max(self.slots // 4, 4, int(self.rate * WINDOW_SECONDS))
        return min(wanted, 2 * self.slots)

    @property
    def group(self) -> int:
        wanted = int(self.rate * GROUP_SECONDS)
        return max(1, min(wanted, LARGEST_GROUP, self.slots // SLOTS_PER_GROUPED_JOB))

    @property
    def rest(self) -> float:
        """Seconds for which a fast queue can be left alone, so that it is topped up in bulk."""
        return min(self.size / 4 / max(self.rate, 1), LONGEST_REST) if self.group > 1 else 0


class DispatchRate:
    """Of one queue, over the last second."""

    def __init__(self) -> None:
        self._counts: deque[tuple[float, int]] = deque()

    def note(self, now: float, count: int) -> None:
        self._counts.append((now, count))

    def at(self, now: float) -> int:
        while self._counts and self._counts[0][0] < now - 1:
            self._counts.popleft()
        # The oldest may have filled an empty window, which says nothing about the rate.
        return sum(count for _, count in islice(self._counts, 1, None))
