"""The probability of each option of a `choice`, for `choice_probabilities`.

The options' tokens form a tree. At a fork, the model's probabilities of the tokens that may follow
are scaled to sum to 1, and an option's probability is the product over the forks on its way. So
logits are needed only at forks: options that all start differently need no step after the prompt.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from gpu_worker.engine.request import Logprobs
from gpu_worker.text.tokenizer import Tokenizer

# This stands for any end token. It tells an option from a longer one that begins with it.
END = -1


class Fork(NamedTuple):
    depth: int  # The fork comes after this many tokens of the answer.
    # Each branch has the tokens that take it, and the options that it leads to.
    branches: list[tuple[list[int], slice]]


class ForkPath(NamedTuple):
    """The start of an answer, and the forks along it, which one engine request scores."""

    tokens: list[int]
    forks: list[Fork]

    @property
    def branch_tokens(self) -> tuple[int, ...]:
        return tuple({t for fork in self.forks for tokens, _ in fork.branches for t in tokens})


class OptionTree:
    def __init__(self, options: Sequence[str], tokenizer: Tokenizer) -> None:
        self.tokens = {option: tokenizer.encode_plain(option) for option in options}
        # In this order, the options under any branch are neighbours.
        self.order = sorted(self.tokens, key=self.tokens.__getitem__)
        spellings = [[*self.tokens[option], END] for option in self.order]
        self.paths = _cover_forks(spellings, sorted(tokenizer.end_tokens))


class OptionScoring:
    """Gathers the options' probabilities after one context, a path at a time.

    Each path then continues in the last one's KV cache page, and computes only its own tokens.
    """

    def __init__(self, tree: OptionTree) -> None:
        self._tree, self._num_scored = tree, 0
        self._logprobs = np.zeros(len(tree.order))

    @property
    def num_paths_left(self) -> int:
        return len(self._tree.paths) - self._num_scored

    @property
    def next_path(self) -> ForkPath:
        return self._tree.paths[self._num_scored]

    @property
    def probabilities(self) -> dict[str, float]:
        """Return each option's probability, in the order of the request."""
        found = dict(zip(self._tree.order, np.exp(self._logprobs).tolist(), strict=True))
        return {option: found[option] for option in self._tree.tokens}

    @property
    def likeliest_tokens(self) -> list[int]:
        return self._tree.tokens[self._tree.order[self._logprobs.argmax()]]

    def add(self, logprobs: Sequence[Logprobs]) -> None:
        """Add the next path's result, which has an entry for each position from its first fork."""
        forks = self.next_path.forks
        self._num_scored += 1
        for depth, branches in forks:
            found = dict(logprobs[depth - forks[0].depth].top)
            scores = [np.logaddexp.reduce([found[t] for t in tokens]) for tokens, _ in branches]
            total = np.logaddexp.reduce(scores)
            for score, (_, options) in zip(scores, branches, strict=True):
                self._logprobs[options] += score - total


def _cover_forks(spellings: list[list[int]], end_tokens: list[int]) -> list[ForkPath]:
    """Return as few paths as will pass every fork of the sorted spellings, each fork once."""
    paths = []
    # An entry has the options under a branch, the branch's depth, and the forks that it inherits.
    pending = [(slice(0, len(spellings)), 0, list[Fork]())]
    while pending:
        options, depth, forks = pending.pop()
        first, last = spellings[options.start], spellings[options.stop - 1]
        while first is not last and first[depth] == last[depth]:
            depth += 1
        branches, start = [], options.start
        for token, group in groupby(spelling[depth] for spelling in spellings[options]):
            under = slice(start, start := start + len(list(group)))
            branches.append((end_tokens if token == END else [token], under))
        forks.append(Fork(depth, branches))
        if deeper := [under for _, under in branches if under.stop - under.start > 1]:
            pending += [(under, depth + 1, []) for under in deeper[1:]]
            pending.append((deeper[0], depth + 1, forks))
        else:
            paths.append(ForkPath(first[:depth], forks))
    return paths
