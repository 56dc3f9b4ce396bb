from random import Random

import pytest

from tests.chaos.faults import KINDS, UPSTREAM, schedule
from tests.chaos.trial import JOBS_PER_FAULT, run_trial

SAMPLE = ["kill worker", "flush broker"]
EVERY_KIND = schedule(KINDS["rabbitmq"], 1, Random(0))


@pytest.mark.parametrize(
    ("stack_name", "faults"),
    [
        pytest.param("redis", SAMPLE, id="sample"),
        pytest.param("rabbitmq", EVERY_KIND, id="every-kind", marks=pytest.mark.long),
        pytest.param("upstream", UPSTREAM, id="upstream", marks=pytest.mark.long),
    ],
)
def test_no_job_is_lost_under_faults(stack_name, faults):
    checker = run_trial(stack_name, faults, seed=0)
    assert checker.problems == {}
    ended = checker.counts["completed"] + checker.counts["cancelled"]
    assert ended == checker.counts["submitted"] >= len(faults) * JOBS_PER_FAULT
    assert checker.counts["run again"]
    assert checker.counts["faults that met running jobs"]
    assert bool(checker.counts["answered upstream"]) == (stack_name == "upstream")
