"""Which model gets the device, in a simulation of one device that holds one model."""

import math
import random
from typing import NamedTuple

import pytest

from jobs.model.job import Priority
from jobs.policies.swapping import Challenger, QueuedWork, Resident, choose_swap

HIGH, NORMAL, LOW = Priority
LOAD_SECONDS = 5


class SimulatedJob(NamedTuple):
    arrival: float
    model: str
    priority: Priority = NORMAL
    deadline: float = math.inf


def simulate(jobs, seconds):
    """Run one job a second. Return the models in the order of their loads, and each job's start."""
    coming, waiting, started = sorted(jobs, reverse=True), [], {}
    loads, left_at, ready_at, ran_at, last_priority = [], {}, 0, 0, LOW

    def work_of(model):
        work = {}
        for job in (job for job in waiting if job.model == model):
            oldest, deadline, needed, _ = work.get(job.priority, QueuedWork(now - job.arrival))
            work[job.priority] = QueuedWork(oldest, min(deadline, job.deadline - now), needed + 1)
        return work

    for now in range(seconds):
        while coming and coming[-1].arrival <= now:
            waiting.append(coming.pop())
        residents = [
            Resident(model, work_of(model), None)
            if now < ready_at
            else Resident(
                model,
                work_of(model),
                LOAD_SECONDS,
                loaded_for=now - ready_at,
                idle_for=now - max(ran_at + 1, ready_at) if ran_at < now - 1 else None,
                priority=last_priority,
            )
            for model in loads[-1:]
        ]
        others = sorted({job.model for job in waiting} - {*loads[-1:]})
        challengers = [Challenger(m, work_of(m), now - left_at.get(m, -math.inf)) for m in others]
        if swap := choose_swap(residents, challengers, has_room=not loads):
            left_at |= dict.fromkeys(loads[-1:], now)
            loads, ready_at = [*loads, swap.load.model], now + LOAD_SECONDS
        elif now >= ready_at and (own := [job for job in waiting if [job.model] == loads[-1:]]):
            waiting.remove(job := min(own, key=lambda job: job.priority))
            started[job], ran_at, last_priority = now, now, job.priority
    return loads, started


def stream(model, priority, seconds, start=0):
    return [SimulatedJob(start + second + 0.5, model, priority) for second in range(seconds)]


def backlog(model, priority, count):
    return [SimulatedJob(-number / 1000, model, priority) for number in range(count)]


@pytest.mark.parametrize("seconds_to_submit", [0, 15])
def test_shuffled_work_for_three_models_takes_three_loads(seconds_to_submit):
    chance = random.Random(0)
    arrivals = (n / 10**6 + seconds_to_submit * n / 600 for n in range(600))
    loads, started = simulate([SimulatedJob(at, chance.choice("abc")) for at in arrivals], 700)
    assert (sorted(loads), len(started)) == (["a", "b", "c"], 600)


def test_models_load_by_priority_and_a_backlog_is_not_interrupted_for_less_urgent_work():
    jobs = backlog("a", LOW, 30) + backlog("b", NORMAL, 500) + backlog("c", HIGH, 10)
    assert simulate(jobs, 600)[0] == ["c", "b", "a"]


def test_an_urgent_job_interrupts_a_backlog_and_its_model_lingers_for_the_next():
    urgent = [SimulatedJob(at, "b", HIGH) for at in (50, 59)]
    loads, started = simulate(backlog("a", LOW, 100) + urgent, 200)
    assert loads == ["a", "b", "a"]
    assert [started[job] for job in urgent] == [50 + LOAD_SECONDS, 59]


def test_a_deadline_interrupts_work_of_the_same_priority_only_once_it_is_at_risk():
    due = SimulatedJob(10, "b", NORMAL, deadline=200)
    loads, started = simulate([*backlog("a", NORMAL, 400), due], 450)
    assert loads == ["a", "b", "a"]
    assert 100 < started[due] < 200


@pytest.mark.parametrize(("priority", "limit"), [(HIGH, 100), (LOW, 700)])
def test_an_endless_stream_starves_no_other_model(priority, limit):
    job = SimulatedJob(20, "b", priority)
    assert simulate([*stream("a", HIGH, 800), job], 800)[1][job] < limit


def test_two_urgent_streams_do_not_starve_a_third_model():
    job = SimulatedJob(20, "c", LOW)
    jobs = [*stream("a", HIGH, 1500)[::2], *stream("b", HIGH, 1500)[::2], job]
    loads, started = simulate(jobs, 1500)
    assert started[job] < 1200
    assert len(loads) * LOAD_SECONDS < 0.15 * 1500


WORK = {NORMAL: QueuedWork(100)}


def test_a_model_that_another_worker_serves_takes_only_an_idle_device():
    urgent = Challenger("b", {HIGH: QueuedWork(100)}, is_served_elsewhere=True)
    busy, idle = Resident("a", WORK, 1, 500), Resident("a", {}, 1, 500, idle_for=0)
    assert choose_swap([busy], [urgent], has_room=False) is None
    assert choose_swap([busy, idle], [urgent], has_room=False).unload == idle


@pytest.mark.parametrize(("oldest_in_flight", "gives_way"), [(5000, False), (1, True)])
def test_only_old_work_that_runs_keeps_a_starving_model_out(oldest_in_flight, gives_way):
    busy = Resident("a", {NORMAL: QueuedWork(5000, oldest_in_flight=oldest_in_flight)}, 1, 5000)
    starving = Challenger("b", {NORMAL: QueuedWork(1000)})
    assert bool(choose_swap([busy], [starving], has_room=False)) == gives_way


def test_a_model_whose_work_cannot_start_gives_way():
    challengers = [Challenger("b", {LOW: QueuedWork(1)})]
    swaps = [
        choose_swap(
            [Resident("a", WORK, 1, 50, idle_for=40, stuck_for=seconds)],
            challengers,
            has_room=False,
        )
        for seconds in (1, 10)
    ]
    assert [swap is not None for swap in swaps] == [False, True]
