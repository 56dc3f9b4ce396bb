"""Shares the tokens of each step among priorities.

Higher goes first. A step with urgent work is kept short: the rest only fill it up to a few tokens.
A priority that has been passed over for long enough goes first for one step.
"""

from collections import Counter
from collections.abc import Collection

from gpu_worker.engine.core.sequence import Sequence
from gpu_worker.engine.request import URGENT

PATIENCE = 16  # steps


class TokenBudget:
    def __init__(self, max_tokens: int, urgent_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._urgent_tokens = urgent_tokens
        self._passed_over: dict[int, int] = {}  # steps in a row, for each priority that has work
        self._last_step_tokens = 0
        self.spent: Counter[int] = Counter()  # in this step

    def begin_step(self, priorities: Collection[int]) -> list[int]:
        """The order in which they are served."""
        self._passed_over = {
            p: 0 if self.spent[p] else self._passed_over.get(p, -1) + 1 for p in priorities
        }
        self._last_step_tokens, self.spent = self.spent.total(), Counter()
        return sorted(priorities, key=lambda p: (-self._passed_over[p] * self.is_overdue(p), p))

    def is_overdue(self, priority: int) -> bool:
        return self._passed_over[priority] >= PATIENCE

    def budget(self, priority: int) -> int:
        left = self._max_tokens - self.spent.total()
        if priority == URGENT:
            return left
        if self.is_overdue(priority) and URGENT in self._passed_over:
            # Its step may be as long as those that it has sat out.
            longest = max(self._urgent_tokens, self._last_step_tokens)
            return min(left, longest - self.spent.total())
        return min(left, self._urgent_tokens - self.spent.total()) if self.spent[URGENT] else left

    def short_first(self, line: list[Sequence]) -> list[Sequence]:
        """Those that fit in half a step together pass the long prefills, which get the rest."""
        short, long, room = [], [], self._max_tokens // 2
        for sequence in line:
            if (size := sequence.length - sequence.computed_tokens) <= room:
                short.append(sequence)
                room -= size
            else:
                long.append(sequence)
        return short + long
