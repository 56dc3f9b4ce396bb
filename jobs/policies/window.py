"""Sizes the window (how many job ids wait in a broker queue), and the ids per message.

Jobs on the broker can no longer be reordered, so the window is short. A message is a large part of
a job's overhead, so a fast fleet gets several ids per message. But a worker takes a whole message
even without enough free slots, so `Window.group`, the number of ids to aim for, is no more than the
fleet finishes in a moment.
"""

from collections import deque
from dataclasses import dataclass
from itertools import islice

from jobs.model.limits import GROUP_BYTES

WINDOW_SECONDS = 0.5
GROUP_SECONDS = 0.02
MAX_PAUSE_SECONDS = 0.05
MAX_GROUP_SIZE = 32
SLOTS_PER_GROUPED_JOB = 8
# A queue is also full once its jobs' bodies have this many bytes for each worker. Dispatch rewrites
# each job's row, so this bounds the time for which other writers wait.
WINDOW_BYTES = 2 * GROUP_BYTES


@dataclass(frozen=True)
class Window:
    slots: int  # This counts the slots of all the model's workers.
    rate: int  # This is the number of jobs dispatched per second.

    @property
    def size(self) -> int:
        wanted = max(self.slots // 4, 4, int(self.rate * WINDOW_SECONDS))
        return min(wanted, 2 * self.slots)

    @property
    def group(self) -> int:
        wanted = int(self.rate * GROUP_SECONDS)
        return max(1, min(wanted, MAX_GROUP_SIZE, self.slots // SLOTS_PER_GROUPED_JOB))

    @property
    def pause_seconds(self) -> float:
        """Return how long the dispatcher may pause, so that it tops up a fast queue in bulk."""
        return min(self.size / 4 / max(self.rate, 1), MAX_PAUSE_SECONDS) if self.group > 1 else 0


class DispatchRate:
    """Estimates how many jobs per second are dispatched to one queue, from the last second."""

    def __init__(self) -> None:
        self._counts: deque[tuple[float, int]] = deque()

    def record(self, now: float, count: int) -> None:
        self._counts.append((now, count))

    def at(self, now: float) -> int:
        while self._counts and self._counts[0][0] < now - 1:
            self._counts.popleft()
        # The oldest count is left out. It may be the burst that first filled an empty broker queue,
        # and such a burst says nothing about how fast workers take jobs.
        return sum(count for _, count in islice(self._counts, 1, None))
