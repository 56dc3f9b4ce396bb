"""The token budget, which divides the tokens of each step among priorities.

Higher priorities go first. A step with urgent (top-priority) work is kept short: other priorities
may fill it only up to `urgent_tokens`. The exception is a starved priority, which has got no tokens
for `MAX_SKIPPED_STEPS` steps in a row. It goes first until it gets some, and may pass that limit.
"""

from collections import Counter
from collections.abc import Collection

from gpu_worker.engine.core.sequence import Sequence
from gpu_worker.engine.request import URGENT

MAX_SKIPPED_STEPS = 16


class TokenBudget:
    def __init__(self, max_tokens: int, urgent_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._urgent_tokens = urgent_tokens
        # For each priority with work, this counts the consecutive steps that gave it no tokens.
        self._skipped_steps: dict[int, int] = {}
        self._last_step_tokens = 0
        # This counts the tokens that each priority has been given in the current step.
        self.spent: Counter[int] = Counter()

    def begin_step(self, priorities: Collection[int]) -> list[int]:
        """Reset the budget for a new step, and return the priorities in the order to serve them."""
        self._skipped_steps = {
            p: 0 if self.spent[p] else self._skipped_steps.get(p, -1) + 1 for p in priorities
        }
        self._last_step_tokens, self.spent = self.spent.total(), Counter()
        return sorted(priorities, key=lambda p: (-self._skipped_steps[p] * self.is_starved(p), p))

    def is_starved(self, priority: int) -> bool:
        return self._skipped_steps[priority] >= MAX_SKIPPED_STEPS

    def available(self, priority: int) -> int:
        left = self._max_tokens - self.spent.total()
        if priority == URGENT:
            return left
        if self.is_starved(priority) and URGENT in self._skipped_steps:
            # A starved (long-skipped) priority runs ahead of urgent work. To limit the delay, it
            # may fill the step only to the previous step's size, or to `urgent_tokens` if larger.
            longest = max(self._urgent_tokens, self._last_step_tokens)
            return min(left, longest - self.spent.total())
        return min(left, self._urgent_tokens - self.spent.total()) if self.spent[URGENT] else left

    def short_first(self, queue: list[Sequence]) -> list[Sequence]:
        """Move sequences with few tokens left to compute ahead of long prefills.

        Together, the moved sequences need at most half of a step's token budget.
        """
        short, long, tokens_left = [], [], self._max_tokens // 2
        for sequence in queue:
            if (size := sequence.length - sequence.num_computed_tokens) <= tokens_left:
                short.append(sequence)
                tokens_left -= size
            else:
                long.append(sequence)
        return short + long
