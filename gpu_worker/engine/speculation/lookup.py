"""Guesses that a sequence goes on as it did the last time that it ended this way."""

from itertools import cycle, islice
from weakref import WeakKeyDictionary

from gpu_worker.engine.core.sequence import Sequence

MATCH_LENGTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32)


class PromptLookup:
    name = "prompt lookup"
    cost = 0.0

    def __init__(self) -> None:
        # One character a token, which makes str.rfind the search.
        self._texts = WeakKeyDictionary[Sequence, str]()

    def confidence(self, sequence: Sequence) -> int:
        return self._longest_match(sequence)[0]

    def guess(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        # The cycle carries on a repetition that is shorter than the guess.
        return {
            s: list(islice(cycle(s.tokens[self._longest_match(s)[1] :][:count]), count))
            for s, count in wanted.items()
        }

    def _longest_match(self, sequence: Sequence) -> tuple[int, int]:
        """Its length, and the position that follows it."""
        text = self._texts.get(sequence, "")
        text = self._texts[sequence] = text + "".join(map(chr, sequence.tokens[len(text) :]))
        found, end = 0, len(text) - 1
        for length in MATCH_LENGTHS:
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            found, end = length, start + length
        return found, end
