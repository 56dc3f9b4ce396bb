"""The scheduler and the pool of KV cache pages, tested without a model."""

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

from gpu_worker.engine.errors import RequestError
from gpu_worker.engine.request import Request
from tests.support.simulation import Simulation, new_scheduler

arrivals = st.fixed_dictionaries(
    {
        # A prompt is a stem followed by a tail. With so few stems, prompts often share a prefix.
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
@pytest.mark.parametrize("windows", [(0,), (0, 6, 6), (5,), (1, 9)], ids=str)
@settings(max_examples=150)
@given(
    st.lists(arrivals, min_size=4, max_size=16),
    st.integers(5, 16),
    st.integers(1, 8),
    st.integers(1, 40),
)
def test_no_page_is_leaked_or_shared_wrongly_and_every_sequence_ends(
    windows, steps_ahead, plan, num_pages, max_batch_size, max_batch_tokens
):
    num_pages *= len(windows)
    scheduler = new_scheduler(num_pages, max_batch_size, max_batch_tokens, windows=windows)
    simulation, wanted = Simulation(scheduler, steps_ahead), {}
    for number, item in enumerate(plan):
        prompt = item["stem"] + item["tail"]
        options = {"priority": item["priority"], "cache_salt": item["salt"]}
        scheduler.add(Request(str(number), prompt, item["max_tokens"], **options))
        wanted[str(number)] = min(item["max_tokens"], scheduler.max_length - len(prompt))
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


def test_a_preempted_sequence_that_forced_tokens_end_leaves_the_waiting_list():
    scheduler = new_scheduler(num_pages=3)
    scheduler.add(Request("high", [1] * 4, 4, priority=1))
    scheduler.add(Request("low", [2] * 4, 2, priority=2))
    first = scheduler.schedule()
    scheduler.schedule()  # With overlap, this comes before the first step's tokens are known.
    (preempted,) = scheduler.waiting
    scheduler.update(first, [0, 0])
    assert [o.finish_reason for o in scheduler.append_forced(preempted, [5, 6])] == ["length"]
    assert scheduler.waiting == []
