"""Gives sequences fixed rows (slots) in arrays, so that a step updates only what has changed."""

from collections.abc import Hashable, Sequence
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]


class SlotTable:
    """A key keeps its slot until the slot is needed, and the least recently used goes first."""

    def __init__(self, size: int) -> None:
        self._slots: dict[Hashable, int] = {}
        self._keys: list[Hashable] = [None] * size
        self._last_used = np.zeros(size, np.int64)
        self._calls = 0

    def assign(self, keys: Sequence[Hashable]) -> tuple[Indices, Indices]:
        """Return each key's slot, and the indices of the keys whose slots are new to them."""
        slots = np.fromiter(map(self._slots.get, keys, repeat(-1)), np.intp, len(keys))
        self._calls += 1
        if len(new := (slots < 0).nonzero()[0]):
            self._last_used[slots[slots >= 0]] = self._calls
            slots[new] = self._last_used.argpartition(len(new) - 1)[: len(new)]
            for index, slot in zip(new.tolist(), slots[new].tolist(), strict=True):
                self._slots.pop(self._keys[slot], None)
                self._keys[slot], self._slots[keys[index]] = keys[index], slot
        self._last_used[slots] = self._calls
        return slots, new
