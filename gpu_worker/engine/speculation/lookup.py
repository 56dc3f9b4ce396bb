"""Prompt lookup, a source of tokens for speculative decoding that needs no draft model.

It finds an earlier occurrence of a sequence's last few tokens, and proposes what followed there.
"""

from itertools import cycle, islice
from weakref import WeakKeyDictionary

from gpu_worker.engine.core.sequence import Sequence

MATCH_LENGTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32)


class PromptLookup:
    name = "prompt lookup"
    cost = 0.0

    def __init__(self) -> None:
        # Each token is stored as one character, so that `str.rfind` can do the search.
        self._texts = WeakKeyDictionary[Sequence, str]()

    def confidence(self, sequence: Sequence) -> int:
        return self._longest_match(sequence)[0]

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        # If fewer than `count` tokens follow the match, `cycle` repeats them.
        return {
            s: list(islice(cycle(s.tokens[self._longest_match(s)[1] :][:count]), count))
            for s, count in wanted.items()
        }

    def _longest_match(self, sequence: Sequence) -> tuple[int, int]:
        """Find the longest suffix of the sequence that also occurs earlier in it.

        Only the lengths in MATCH_LENGTHS are tried. Return the suffix's length (0 if none matches),
        and the position that follows its latest earlier occurrence.
        """
        text = self._texts.get(sequence, "")
        text = self._texts[sequence] = text + "".join(map(chr, sequence.tokens[len(text) :]))
        found, end = 0, len(text) - 1
        for length in MATCH_LENGTHS:
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            found, end = length, start + length
        return found, end
