"""The guard's judgement, on simulated traffic whose canary gets 5% of the jobs."""

import random

import pytest

from jobs.policies.canary import Sample, draw, why_worse

RUNS, JOBS, JOBS_PER_LOOK = 100, 6000, 100


def jobs_until_rollback(seed, spread=1.0, slowdown=1, failures=0.02, cut_offs=0.1):
    """Return the number of jobs after which the guard acts, or None if it never does.

    Running times are log-normal, and the baseline fails 2% of its jobs and cuts off 10%.
    """
    chance, canary, baseline = random.Random(seed), Sample(), Sample()
    for number in range(1, JOBS + 1):
        is_canary = chance.random() < 0.05
        sample = canary if is_canary else baseline
        if chance.random() < (failures if is_canary else 0.02):
            sample.failed += 1
        else:
            sample.completed += 1
            sample.cut_off += chance.random() < (cut_offs if is_canary else 0.1)
            sample.latencies.add(chance.lognormvariate(0, spread) * (slowdown if is_canary else 1))
        if number % JOBS_PER_LOOK == 0 and why_worse(canary, baseline, has_more_load=False):
            return number
    return None


@pytest.mark.parametrize("spread", [1.0, pytest.param(0.1, marks=pytest.mark.long)])
def test_an_equal_canary_is_left_alone_in_99_of_100_runs(spread):
    assert sum(bool(jobs_until_rollback(seed, spread)) for seed in range(RUNS)) <= 1


@pytest.mark.parametrize("fault", [{"slowdown": 2}, {"failures": 0.3}, {"cut_offs": 0.5}])
def test_a_clearly_worse_canary_is_always_taken_back(fault):
    assert all(jobs_until_rollback(seed, **fault) for seed in range(RUNS))


def test_a_canary_with_more_load_may_be_slower():
    canary, baseline = Sample(), Sample()
    for _ in range(100):
        canary.latencies.add(4)
        baseline.latencies.add(1)
    assert "4.1 times as long" in why_worse(canary, baseline, has_more_load=False)
    assert why_worse(canary, baseline, has_more_load=True) is None


def test_a_draw_leaves_out_models_that_are_not_available():
    assert draw({"a": 1, "b": 10**9}, ["a"]) == "a"
    assert draw({"a": 1}, []) is None
