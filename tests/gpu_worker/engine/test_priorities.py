"""How the scheduler shares tokens and pages among priorities without starving any of them."""

from collections import Counter
from itertools import count
from random import Random

import pytest

from gpu_worker.engine.core.token_budget import MAX_SKIPPED_STEPS, TokenBudget
from gpu_worker.engine.request import URGENT, Request
from tests.support.simulation import Simulation, new_scheduler

NORMAL, LOW = 2, 3


def sizes(chunks):
    return {chunk.sequence.request.id: chunk.size for chunk in chunks}


def tokens_of(simulation, request_id):
    return [output.token for output in simulation.outputs if output.request_id == request_id]


def test_urgent_work_lets_the_others_fill_only_a_short_step():
    budget = TokenBudget(max_tokens=100, urgent_tokens=8)
    assert budget.begin_step({LOW, URGENT, NORMAL}) == [URGENT, NORMAL, LOW]
    assert budget.available(URGENT) == 100
    budget.spent.update({URGENT: 2, NORMAL: 3})
    assert budget.available(LOW) == 3
    budget.begin_step({LOW, NORMAL})
    assert budget.available(LOW) == 100


def test_a_priority_that_is_always_skipped_gets_one_step_in_seventeen():
    budget, total = TokenBudget(max_tokens=100, urgent_tokens=8), Counter()
    for _ in range(10 * (MAX_SKIPPED_STEPS + 1)):
        for priority in budget.begin_step({URGENT, LOW}):
            budget.spent[priority] += max(0, budget.available(priority))
        total += budget.spent
    assert total == {URGENT: 16_000, LOW: 1_000}


def test_an_urgent_request_is_in_the_next_step_of_a_full_engine():
    simulation = Simulation(scheduler := new_scheduler(num_pages=200, max_batch_size=4))
    for name in "abc":
        scheduler.add(Request(name, [1], 50, priority=LOW))
    scheduler.add(Request("long", [2] * 300, 50, priority=LOW))
    simulation.step()
    scheduler.add(Request("urgent", [3] * 9, 2))
    assert [sizes(simulation.step()) for _ in range(3)] == [
        {"urgent": 9},
        {"urgent": 1, "a": 1},
        {"a": 1, "b": 1, "c": 1, "long": 61},
    ]
    # The low-priority sequences only skipped steps, and kept their KV cache pages.
    assert scheduler.preemptions == 0


def test_normal_work_takes_slots_from_low_and_steps_stay_full():
    simulation = Simulation(scheduler := new_scheduler(num_pages=200, max_batch_size=2))
    for name in "ab":
        scheduler.add(Request(name, [1], 50, priority=LOW))
    simulation.step()
    scheduler.add(Request("normal", [3] * 63, 2, priority=NORMAL))
    assert sizes(simulation.step()) == {"normal": 63, "a": 1}


@pytest.mark.parametrize("steps_ahead", [0, 1])
def test_work_that_loses_its_pages_to_urgent_work_loses_no_tokens(steps_ahead):
    answers = []
    for is_disturbed in (False, True):
        simulation = Simulation(scheduler := new_scheduler(num_pages=10), steps_ahead)
        scheduler.add(Request("low", [1] * 21, 18, priority=LOW))
        for _ in range(8):
            simulation.step()
        if is_disturbed:
            scheduler.add(Request("urgent", [2] * 30, 4))
            assert sizes(simulation.step()) == {"urgent": 30}
        simulation.drain()
        assert scheduler.preemptions == is_disturbed
        answers.append(tokens_of(simulation, "low"))
    assert answers[0] == answers[1]
    assert len(answers[0]) == 18


@pytest.mark.parametrize("flood", [URGENT, NORMAL])
@pytest.mark.parametrize(
    "limits",
    [{"max_batch_size": 1}, {"max_batch_tokens": 3}, {"num_pages": 16}],
    ids=["slots", "tokens", "pages"],
)
def test_low_work_ends_under_an_endless_flood(flood, limits):
    simulation = Simulation(scheduler := new_scheduler(**{"num_pages": 200} | limits))
    scheduler.add(Request("low", [1] * 25, 5, priority=LOW))
    numbers = count(2)
    for _ in range(40 * MAX_SKIPPED_STEPS):
        while len(scheduler.waiting) < 10:
            number = next(numbers)
            scheduler.add(Request(str(number), [number] * 9, 3 + number % 5, priority=flood))
        simulation.step()
    assert len(tokens_of(simulation, "low")) == 5


def test_an_idle_engine_waits_for_requests_until_a_step_is_full_or_one_is_urgent():
    def should_wait_for_more(*requests):
        scheduler = new_scheduler(num_pages=100, max_batch_size=3, max_batch_tokens=64)
        for number, (length, priority) in enumerate(requests):
            scheduler.add(Request(str(number), [1] * length, 1, priority=priority))
        return scheduler.should_wait_for_more

    assert should_wait_for_more((30, LOW), (33, NORMAL))
    assert not should_wait_for_more((30, LOW), (34, NORMAL))
    assert not should_wait_for_more((1, LOW), (1, LOW), (1, LOW))
    assert not should_wait_for_more((1, LOW), (1, URGENT))


def test_a_short_urgent_request_overtakes_a_long_urgent_prefill():
    simulation = Simulation(scheduler := new_scheduler(num_pages=200))
    scheduler.add(Request("long", [1] * 500, 1))
    simulation.step()
    scheduler.add(Request("short", [2] * 9, 1))
    assert sizes(simulation.step()) == {"short": 9, "long": 55}


@pytest.mark.parametrize("floods", [[URGENT], [1, NORMAL], [URGENT, 1, NORMAL]], ids=str)
@pytest.mark.parametrize("seed", range(5))
def test_low_work_ends_though_it_seldom_fits_beside_the_floods(floods, seed):
    simulation, generator = Simulation(scheduler := new_scheduler(num_pages=32)), Random(seed)
    scheduler.add(Request("low", [1] * generator.randint(90, 104), 20, priority=LOW))
    for number in range(2, 3000):
        for priority in set(floods) - {s.priority for s in scheduler.waiting}:
            prompt, limit = [number] * generator.randint(5, 80), generator.randint(2, 30)
            scheduler.add(Request(f"{number} {priority}", prompt, limit, priority=priority))
        simulation.step()
        if len(tokens_of(simulation, "low")) == 20:
            return
    pytest.fail("The low-priority request starved.")
