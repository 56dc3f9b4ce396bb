"""Allocation of recurrent states, which some layers keep in place of keys and values.

A running sequence holds one slot, which has the states of all such layers. A state cannot be cut
back to an earlier token, so a cached prefix is useful only where a snapshot of it was taken. That
is done where a prompt leaves the pages that are already cached, since others will probably branch
there too, and at the end of a long prompt, which other choices and later turns begin with.
"""

import math

from gpu_worker.engine.core.block_pool import BlockPool
from gpu_worker.engine.core.sequence import Sequence

# A snapshot costs a prompt one more step, so its end gets one only after this many new tokens.
MIN_TOKENS_FOR_SNAPSHOT = 64
NO_STATE = -1  # A copy from this slot fills its target with zeros.


class StateAllocator:
    def __init__(self, num_slots: int, page_size: int) -> None:
        # A snapshot is a slot that nobody holds, cached under the hash of its last page.
        self.pool = BlockPool(num_slots, page_size)
        self._sources: dict[int, int] = {}

    def has_snapshot(self, page_hash: bytes) -> bool:
        return self.pool.find((page_hash, 0)) is not None

    def allocate(self, sequence: Sequence, cached: int, branch: int) -> None:
        """Give the sequence a state after `cached` tokens. `branch` is where cached pages end."""
        pool, size, source = self.pool, self.pool.page_size, None
        if cached and (source := pool.find(self._key(sequence, cached))) is not None:
            # This makes the snapshot the most recently used.
            pool.share([source])
            pool.release([source])
        self._move(sequence, NO_STATE if source is None else source)
        last = min(len(sequence.tokens) - 1, sequence.request.shared_length or math.inf)
        last = int(last) // size * size
        wanted = {branch, last if last - branch >= MIN_TOKENS_FOR_SNAPSHOT else 0}
        sequence.pages.snapshots = sorted(position for position in wanted if position > cached)

    def take_snapshot_if_due(self, sequence: Sequence) -> None:
        """Leave the sequence's slot to the prefix cache, and go on in a copy of it."""
        held = sequence.pages
        if not held.snapshots or sequence.num_computed_tokens < held.snapshots[0]:
            return
        position, due = sequence.num_computed_tokens, held.snapshots
        held.snapshots = [later for later in due if later > position]
        # An image that is computed whole can take a chunk past the positions.
        if position in due:
            self.pool.cache(held.state, self._key(sequence, position))
            self.pool.release([held.state])
            self._move(sequence, held.state)

    def release(self, sequence: Sequence) -> None:
        self.pool.release([sequence.pages.state])

    def take_copies(self) -> dict[int, int]:
        """Return the source of each slot that must be filled before the next step.

        A source may itself be a target, so all sources must be read before any target is written.
        """
        sources, self._sources = self._sources, {}
        return sources

    def _move(self, sequence: Sequence, source: int) -> None:
        sequence.pages.state = self.pool.allocate()
        self._sources[sequence.pages.state] = source

    def _key(self, sequence: Sequence, position: int) -> tuple[bytes, int]:
        return sequence.page_hashes[position // self.pool.page_size - 1], 0
