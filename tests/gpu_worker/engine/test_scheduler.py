"""The scheduler and the block pool, against a cache that records what each slot holds."""

from collections import Counter
from itertools import starmap

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

from gpu_worker.engine.block_pool import BlockPool
from gpu_worker.engine.errors import RequestError
from gpu_worker.engine.request import Request
from tests.support.engines import CountingScheduler

PAGE = 4


def new_scheduler(num_pages=16, max_batch_size=8, max_batch_tokens=64, max_context=1000):
    return CountingScheduler(
        BlockPool(num_pages, PAGE),
        max_batch_size=max_batch_size,
        max_batch_tokens=max_batch_tokens,
        max_context=max_context,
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
        written = [self._slot(c.sequence, i) for c in chunks for i in range(c.start, c.end)]
        read = [(c.sequence, i, self._slot(c.sequence, i)) for c in chunks for i in range(c.end)]
        self._collect()  # a device has these tokens by the time that it runs the new step
        assert chunks or self.steps_ahead or not scheduler.has_work, "it stalled"
        assert len(chunks) <= scheduler.max_batch_size
        assert sum(c.end - c.start for c in chunks) <= scheduler.max_batch_tokens
        assert len(written) == len(set(written)), "two sequences wrote one slot"
        places = [(c.sequence, i) for c in chunks for i in range(c.start, c.end)]
        self.slots.update(zip(written, starmap(self._content, places), strict=True))
        for sequence, position, slot in read:
            assert self.slots[slot] == self._content(sequence, position), "another's context"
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
        pytest.fail("it never ends")

    @staticmethod
    def _slot(sequence, position):
        return sequence.pages[position // PAGE], position % PAGE

    @staticmethod
    def _content(sequence, position):
        return sequence.request.cache_salt, sequence.tokens[: position + 1]


arrivals = st.fixed_dictionaries(
    {
        # Few stems and two tokens, so that prefixes often meet.
        "stem": st.sampled_from([[], [0] * 8, [0, 1] * 6]),
        "tail": st.lists(st.integers(0, 1), min_size=1, max_size=7),
        "max_tokens": st.integers(1, 24),
        "priority": st.integers(0, 2),
        "salt": st.sampled_from("aab"),
        "steps_after": st.integers(0, 3),
        "abort": st.none() | st.integers(0, 30),
    }
)


@pytest.mark.parametrize("steps_ahead", [0, 1])
@settings(max_examples=300)
@given(
    st.lists(arrivals, min_size=4, max_size=16),
    st.integers(5, 16),
    st.integers(1, 8),
    st.integers(1, 40),
)
def test_no_page_is_leaked_or_shared_wrongly_and_every_sequence_ends(
    steps_ahead, plan, num_pages, max_batch_size, max_batch_tokens
):
    scheduler = new_scheduler(num_pages, max_batch_size, max_batch_tokens)
    simulation, wanted = Simulation(scheduler, steps_ahead), {}
    for number, item in enumerate(plan):
        prompt = item["stem"] + item["tail"]
        options = {"priority": item["priority"], "cache_salt": item["salt"]}
        scheduler.add(Request(str(number), prompt, item["max_tokens"], **options))
        wanted[str(number)] = min(item["max_tokens"], num_pages * PAGE - len(prompt))
        for _ in range(item["steps_after"]):
            simulation.step()
        scheduler.remove(str(item["abort"]))
        wanted.pop(str(item["abort"]), None)
        simulation.check_pages()
    simulation.drain()
    event("preempted", scheduler.preemptions > 0)

    assert scheduler.pool.num_free == num_pages
    for request_id, count in wanted.items():
        reasons = [o.finish_reason for o in simulation.outputs if o.request_id == request_id]
        assert reasons == [None] * (count - 1) + ["length"]


def test_long_prompts_under_pressure_are_not_computed_over_and_over():
    scheduler = new_scheduler(num_pages=24)
    for number in range(6):
        scheduler.add(Request(str(number), [number] * 40, max_tokens=30))
    simulation, computed = Simulation(scheduler), 0
    while chunks := simulation.step():
        computed += sum(chunk.end - chunk.start for chunk in chunks)
    assert scheduler.preemptions > 0
    assert computed < 2 * 6 * 70


def test_a_sequence_joins_while_others_decode():
    simulation = Simulation(scheduler := new_scheduler())
    scheduler.add(Request("early", [1] * 5, 10))
    simulation.step()
    scheduler.add(Request("late", [2] * 7, 10))
    assert [(chunk.start, chunk.end) for chunk in simulation.step()] == [(5, 6), (0, 7)]


def test_waiting_requests_start_by_priority_and_then_by_arrival():
    simulation = Simulation(scheduler := new_scheduler(max_batch_size=1))
    for name, priority in (("low", 2), ("first", 1), ("high", 0), ("second", 1)):
        scheduler.add(Request(name, [1], 1, priority=priority))
    simulation.drain()
    assert [o.request_id for o in simulation.outputs] == ["high", "first", "second", "low"]


def test_an_end_token_stops_the_sequence():
    simulation = Simulation(scheduler := new_scheduler())
    scheduler.add(Request("a", [1], 10, end_tokens=frozenset({0, 7})))
    simulation.drain()
    assert [(o.token, o.finish_reason) for o in simulation.outputs] == [(1, None), (0, "stop")]


@pytest.mark.parametrize(
    ("limits", "name"), [({"max_context": 20}, "context"), ({"num_pages": 5}, "KV cache")]
)
def test_a_prompt_that_can_never_fit_is_refused_at_once(limits, name):
    scheduler = new_scheduler(**limits)
    with pytest.raises(RequestError, match=f"20 tokens, and the {name} holds 20"):
        scheduler.add(Request("a", [1] * 20, 1))
    assert not scheduler.has_work
