"""Runs the engine's scheduler without a model, and checks what each KV cache position holds."""

from collections import Counter
from itertools import starmap

import pytest

from gpu_worker.engine.core.kv_cache import BlockPool
from gpu_worker.engine.options import StepLimits
from tests.support.engines import CountingScheduler

PAGE = 4


def new_scheduler(num_pages=16, max_batch_size=8, max_batch_tokens=64, max_context=1000):
    limits = StepLimits(max_batch_size, max_batch_tokens, urgent_tokens=2)
    return CountingScheduler(BlockPool(num_pages, PAGE), limits, max_context)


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
        written = [self._slot(c.sequence, i) for c in chunks for i in range(c.start, c.end)]
        read = [(c.sequence, i, self._slot(c.sequence, i)) for c in chunks for i in range(c.end)]
        # If the previous step is still in flight, finish it first, as a real device would.
        self._collect()
        assert chunks or self.steps_ahead or not scheduler.has_work, "the scheduler stalled"
        assert len(chunks) <= scheduler.limits.sequences
        assert sum(c.end - c.start for c in chunks) <= scheduler.limits.tokens
        assert [c.size > 1 for c in chunks] == sorted(c.size > 1 for c in chunks), "decodes first"
        assert len(written) == len(set(written)), "two sequences wrote one slot"
        places = [(c.sequence, i) for c in chunks for i in range(c.start, c.end)]
        self.slots.update(zip(written, starmap(self._content, places), strict=True))
        for sequence, position, slot in read:
            assert self.slots[slot] == self._content(sequence, position), (
                "a slot holds other tokens"
            )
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
        holders = Counter(page for s in self.scheduler.running for page in s.pages)
        assert pool._references == [holders[page] for page in range(pool.num_pages)]
        assert sorted([*holders, *pool._blank, *pool._evictable]) == list(range(pool.num_pages))
        assert not any(sequence.pages for sequence in self.scheduler.waiting)

    def drain(self):
        for _ in range(5000):
            if not self.step() and not self.scheduler.has_work:
                return
        pytest.fail("the scheduler never finishes its work")

    @staticmethod
    def _slot(sequence, position):
        return sequence.pages[position // PAGE], position % PAGE

    @staticmethod
    def _content(sequence, position):
        return sequence.request.cache_salt, sequence.tokens[: position + 1]
