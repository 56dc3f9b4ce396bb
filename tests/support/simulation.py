"""Runs the engine's scheduler without a model, and checks what each KV cache position holds."""

from collections import Counter

import pytest

from gpu_worker.engine.core.block_pool import BlockPool
from gpu_worker.engine.core.kv_cache import PageAllocator
from gpu_worker.engine.options import StepLimits
from tests.support.engines import CountingScheduler

PAGE = 4


def new_scheduler(
    num_pages=16, max_batch_size=8, max_batch_tokens=64, max_context=1000, windows=(0,)
):
    limits = StepLimits(max_batch_size, max_batch_tokens, urgent_tokens=2)
    return CountingScheduler(
        PageAllocator(BlockPool(num_pages, PAGE), windows), limits, max_context
    )


class Simulation:
    def __init__(self, scheduler, steps_ahead=0):
        self.scheduler = scheduler
        self.steps_ahead = steps_ahead
        self.in_flight = []
        self.slots = {}
        self.outputs = []

    def step(self):
        scheduler = self.scheduler
        chunks = scheduler.schedule()
        groups = list(enumerate(scheduler.allocator.windows))
        written = [
            self._place(c.sequence, group, position)
            for c in chunks
            for group, _ in groups
            for position in range(c.start, c.end)
        ]
        read = [
            self._place(c.sequence, group, position)
            for c in chunks
            for group, window in groups
            for position in range(max(c.start + 1 - window, 0) if window else 0, c.end)
        ]
        # If the previous step is still in flight, finish it first, as a real device would.
        self._collect()
        assert chunks or self.steps_ahead or not scheduler.has_work, "the scheduler stalled"
        assert len(chunks) <= scheduler.limits.sequences
        assert sum(c.end - c.start for c in chunks) <= scheduler.limits.tokens
        assert [c.size > 1 for c in chunks] == sorted(c.size > 1 for c in chunks), "decodes first"
        assert len(written) == len(dict(written)), "two sequences wrote one slot"
        self.slots.update((slot, self._content(*place)) for slot, place in written)
        for slot, place in read:
            assert self.slots[slot] == self._content(*place), "a slot holds other tokens"
        self.in_flight = chunks
        if not self.steps_ahead:
            self._collect()
        self.check_pages()
        return chunks

    def _collect(self):
        chunks, self.in_flight = self.in_flight, []
        tokens = [sum(c.sequence.tokens) % 2 for c in chunks if c.samples]
        self.outputs += self.scheduler.update(chunks, tokens)

    def check_pages(self):
        pool = self.scheduler.pool
        holders = Counter(
            page
            for s in self.scheduler.running
            for window, table in zip(self.scheduler.allocator.windows, s.pages.tables, strict=True)
            for page in table[self.scheduler.allocator._first_page(window, s.pages.window_end) :]
        )
        assert pool._references == [holders[page] for page in range(pool.num_pages)]
        assert sorted([*holders, *pool._blank, *pool._evictable]) == list(range(pool.num_pages))
        assert not any(sequence.pages for sequence in self.scheduler.waiting)

    def drain(self):
        for _ in range(5000):
            if not self.step() and not self.scheduler.has_work:
                return
        pytest.fail("the scheduler never finishes its work")

    @staticmethod
    def _place(sequence, group, position):
        slot = sequence.pages.tables[group][position // PAGE], position % PAGE
        return slot, (sequence, group, position)

    @staticmethod
    def _content(sequence, group, position):
        return sequence.request.cache_salt, group, sequence.tokens[: position + 1]
