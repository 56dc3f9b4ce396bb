import json
from dataclasses import asdict

import pytest

from benchmarks.scaling.__main__ import compare
from benchmarks.scaling.traffic import TRAFFIC
from jobs.model.job import Priority
from jobs.policies.scaling import Autoscaler, Demand, ScalingConfig, ScalingInput, tokens_due

CONFIG = ScalingConfig(max_workers=50)


def state(now=0, workers=1, rate=100, demands=(), jobs=None, **more):
    jobs = 1000 * len(demands) if jobs is None else jobs
    more = {"unfinished": {}, "finished": {}} | more
    return ScalingInput(now=now, workers=workers, rate=rate, jobs=jobs, demands=demands, **more)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (state(), 0),
        # With no measured rate, the autoscaler asks for one worker, whose rate it can then measure.
        (state(workers=0, rate=0, demands=[Demand(10**9, 1, 1)]), 1),
        (state(demands=[Demand(10**6, 86_400, 86_400)]), 1),
        # The work takes one worker 10,000 s, and is planned to finish in 900 s, before its
        # deadline. The running worker can do 900 s of it, and each new worker 780 s after its cold
        # start.
        (state(demands=[Demand(10**6, 1000, 1000)]), 13),
        (state(demands=[Demand(10**6, 1000, 1000)], jobs=3), 3),
        # Overdue work gets enough workers to catch up.
        (state(demands=[Demand(30_000, -500, -400)]), 3),
        (state(demands=[Demand(10**9, 0, 0)]), 50),
    ],
)
def test_the_autoscaler_asks_for_the_fewest_workers_that_finish_in_time(given, expected):
    assert Autoscaler().decide(given, CONFIG) == expected


def test_the_autoscaler_delays_scaling_down_keeps_its_minimum_and_remembers_its_rate():
    scaler, work, seen = Autoscaler(), [Demand(10**6, 1000, 1000)], []
    for now, demands in ((0, work), (299, []), (301, []), (9000, work)):
        given = state(now, workers=int(now < 300), rate=100 * (now < 300), demands=demands)
        seen.append(scaler.decide(given, ScalingConfig(min_workers=2, max_workers=50)))
        scaler = Autoscaler(**json.loads(json.dumps(asdict(scaler))))
    assert seen == [13, 13, 2, 13]


def test_workers_for_urgent_work_are_started_ahead_of_a_rising_trend():
    def desired(rate_at):
        scaler = Autoscaler()
        for now in range(0, 7201, 5):  # No queue builds up, because all work finishes on arrival.
            finished = {Priority.HIGH: 5 * rate_at(now)}
            count = scaler.decide(state(now, workers=40, finished=finished, jobs=1), CONFIG)
        return count

    # The work needs 15 workers, or 19 at a utilisation of 80%.
    assert desired(lambda _: 1500) == 19
    assert desired(lambda now: max(0, 1500 - (7200 - now) / 2)) == 20


def test_tokens_fall_due_evenly_or_at_once():
    demands = [Demand(100, 0, 100), Demand(7, 50, 50), Demand(1000, -9, -9)]
    assert tokens_due(demands, soonest=10) == {10: 1010, 50: 1057, 100: 1107}


@pytest.mark.parametrize("demand", [Demand(10**6, 900, 900), Demand(10, -1, 5)])
def test_a_rate_falls_only_when_workers_are_behind(demand):
    scaler = Autoscaler(at=0, rate=1000)
    scaler.decide(state(600, rate=100), CONFIG)
    assert scaler.rate == 1000
    scaler.decide(state(1200, rate=100, demands=[demand]), CONFIG)
    assert scaler.rate == pytest.approx(100, rel=0.01)


def test_on_a_ramp_the_autoscaler_is_in_time_and_cheaper_than_the_best_threshold_rule():
    found = compare(TRAFFIC["ramp"].draw(seed=1))
    assert found["in_time"] >= 0.99
    assert found["worker_hours"] < found["its_worker_hours"]
