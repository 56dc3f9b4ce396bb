"""Draws the sample for `--estimate`, and finds how much of it the whole work would share.

The engine computes a common prefix once. That is a far larger part of a sample than of the whole,
so the sample's time cannot simply be multiplied.
"""

import random
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

# Prompts are compared in blocks of about one KV cache page.
BLOCK_CHARACTERS = 64
# With the request that is run again alone, the sample stays within a twentieth of the work.
SAMPLED_SHARE = 0.04
MIN_SAMPLE, MAX_SAMPLE = 8, 400
# The sample is spread evenly over the lengths of this many times as many random requests.
POOL_FACTOR = 100


class WorkItem(NamedTuple):
    text: str  # This approximates the prompt.
    payload: Any  # The workload needs this to run the item.
    rows: int = 1  # The item answers this many identical rows.


class WorkSample(NamedTuple):
    # These items run first and are not timed. They load the model, and the common prefixes.
    warm_up: list[WorkItem]
    timed: list[WorkItem]
    num_items: int
    num_rows: int
    # This counts, for each block of the sample, how many items of the whole work have it.
    sharers: Counter[int]

    def surplus_characters(self, items: list[WorkItem]) -> float:
        """Return how much more of these items is computed alone than as a part of the whole."""
        blocks = Counter(block for item in items for block in _blocks(item.text))
        return BLOCK_CHARACTERS * sum(1 - n / self.sharers[block] for block, n in blocks.items())


def draw_sample(read_items: Callable[[], Iterable[WorkItem]]) -> WorkSample:
    lengths, num_rows = array("L"), 0
    for item in read_items():
        lengths.append(len(item.text))
        num_rows += item.rows
    chosen = _spread_over_lengths(lengths)
    items = [item for number, item in enumerate(read_items()) if number in chosen]
    sharers = Counter(dict.fromkeys((b for item in items for b in _blocks(item.text)), 0))
    for item in read_items():
        for block in _blocks(item.text):
            if block not in sharers:
                break
            sharers[block] += 1
    return WorkSample(*_split_off_warm_up(items), len(lengths), num_rows, sharers)


def _spread_over_lengths(lengths: "array[int]") -> set[int]:
    """Choose a random item from each of several ranges of length, which lessens the noise."""
    total = len(lengths)
    size = min(max(int(total * SAMPLED_SHARE), MIN_SAMPLE), MAX_SAMPLE, total)
    pool = random.sample(range(total), min(total, size * POOL_FACTOR))
    pool.sort(key=lengths.__getitem__)
    bounds = [number * len(pool) // size for number in range(size + 1)]
    return {random.choice(pool[start:end]) for start, end in pairwise(bounds)}


def _split_off_warm_up(items: list[WorkItem]) -> tuple[list[WorkItem], list[WorkItem]]:
    counts = Counter(block for item in items for block in _blocks(item.text))
    warm_up, timed, seen = list[WorkItem](), list[WorkItem](), set[int]()
    for item in items:
        new_common = {block for block in _blocks(item.text) if counts[block] > 1} - seen
        if not warm_up or (len(new_common) > 1 and len(warm_up) < len(items) // 4):
            warm_up.append(item)
            seen |= new_common
        else:
            timed.append(item)
    return warm_up, timed


def _blocks(text: str) -> Iterator[int]:
    """Yield a hash of each whole block together with all that precedes it."""
    block = 0
    for end in range(BLOCK_CHARACTERS, len(text) + 1, BLOCK_CHARACTERS):
        yield (block := hash((block, text[end - BLOCK_CHARACTERS : end])))
