from random import Random

from tests.chaos.faults import CLUSTER, schedule
from tests.chaos.trial import JOBS_PER_FAULT, run_trial


def test_no_job_is_lost_under_one_fault_of_each_kind():
    checker = run_trial("rabbitmq", schedule(CLUSTER, 1, Random(0)), seed=0)
    assert checker.problems == {}
    assert (
        checker.counts["completed"] + checker.counts["cancelled"] == len(CLUSTER) * JOBS_PER_FAULT
    )
    assert checker.counts["run again"]
    assert checker.counts["faults that met running jobs"]
