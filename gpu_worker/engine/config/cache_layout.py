"""Which layers keep which tokens in the KV cache.

A layer with a sliding window needs only the latest tokens. So the layers are divided into groups of
equal size, each with one window, and a sequence has a page table for each group. A page holds one
group's layers, so all pages have the same size and come from the same pool.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Self

from gpu_worker.engine.config.spec import ModelSpec

# The last group with each window may be short of layers, and waste this share of their memory.
MAX_WASTE = 1 / 16


@dataclass(frozen=True)
class CacheLayout:
    # This is each group's window. A group with a window of 0 keeps every token.
    windows: tuple[int, ...]
    layers_per_page: int
    # This is each layer's group, and its index within the group's pages.
    places: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, spec: ModelSpec, max_context: int) -> Self:
        windows = [spec.windows.get(layer, 0) for layer in range(spec.num_layers)]
        return cls.of_windows(windows, max_context)

    @classmethod
    def of_windows(cls, given: list[int], max_context: int) -> Self:
        if not given:
            # A model without attention still has pages, which take no memory, to name its prefixes.
            return cls((0,), 0, ())
        by_layer = [window if window < max_context else 0 for window in given]
        counts = Counter(by_layer)
        # Larger groups mean fewer page tables for the scheduler to keep.
        size = max(
            size
            for size in range(1, len(given) + 1)
            if all(-count % size <= MAX_WASTE * count for count in counts.values())
        )
        windows = tuple(w for w in sorted(counts) for _ in range(-(-counts[w] // size)))
        seen, places = Counter[int](), []
        for window in by_layer:
            group, index = divmod(seen[window], size)
            places.append((windows.index(window) + group, index))
            seen[window] += 1
        return cls(windows, size, tuple(places))
