"""How many of a batch's lines share one message.

A message costs about as much as all else that the service does for a job, so a fast fleet needs
groups. But a worker takes a message whole, room or no room, so a group is kept to what the fleet
gets through in a moment.
"""

import time
from collections import deque
from itertools import islice

GROUP_SECONDS = 0.02
LONGEST_REST = 0.05
MOST_LINES = 32
SLOTS_PER_LINE = 8


class Grouping:
    """For one queue."""

    def __init__(self) -> None:
        self._last_second: deque[tuple[float, int]] = deque()

    @property
    def pace(self) -> int:
        """Lines a second."""
        while self._last_second and self._last_second[0][0] < time.monotonic() - 1:
            self._last_second.popleft()
        # The oldest may have filled an empty window, which says nothing about the pace.
        return sum(count for _, count in islice(self._last_second, 1, None))

    def size(self, slots: int) -> int:
        return max(1, min(int(self.pace * GROUP_SECONDS), MOST_LINES, slots // SLOTS_PER_LINE))

    def rest(self, slots: int) -> float:
        """Seconds for which a fast queue can be left alone, so that it is topped up in bulk."""
        return min(slots / 2 / max(self.pace, 1), LONGEST_REST) if self.size(slots) > 1 else 0

    def note_released(self, count: int) -> None:
        self._last_second.append((time.monotonic(), count))
