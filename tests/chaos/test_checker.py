"""The chaos checker reports a trial that checked too little, or whose faults missed."""

from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest

from tests.chaos.checker import EFFECTS, Checker


@pytest.mark.parametrize("num_listed", [0, 1, 2, 3])
def test_a_batch_that_lists_too_few_or_too_many_lines_is_a_problem(num_listed):
    errors = [{"id": f"job_{number}", "custom_id": number} for number in range(2)]
    batch = {
        "id": "batch_1",
        "object": "batch",
        "status": "cancelled",
        "errors": None,
        "output_file_id": None,
        "error_file_id": "file_1",
        "request_counts": {"total": 2, "completed": 0, "failed": 2},
        "usage": {"output_tokens": 0},
    }
    jobs = [{"id": "job_0", "status": "cancelled", "attempts": 0, "error": None}] * num_listed
    user = SimpleNamespace(
        jobs={},
        batches={"batch_1": [0, 0]},
        cancelled={"batch_1"},
        first_seen={item["id"]: item for item in [batch, *errors]},
        each=lambda path, batch_id=None: jobs if batch_id else [batch] * (path == "/v1/batches"),
        lines_of=lambda file_id: errors if file_id else [],
        get=lambda _: {"data": []},
    )
    checker = Checker(user).check(defaultdict(lambda: [{"type": "batch.cancelled"}]))
    assert list(checker.problems) == ([] if num_listed == 2 else ["counts"])


def test_usage_that_no_result_explains_is_a_problem():
    row = {"model": "tiny", "jobs": 1, "input_tokens": 3, "cached_tokens": 0, "output_tokens": 2}
    user = SimpleNamespace(jobs={}, batches={}, each=lambda _: [], get=lambda _: {"data": [row]})
    assert list(Checker(user).check({}).problems) == ["daily usage"]


def problems_of(schedule, submitted=0, misses=0, effective=()):
    checker = Checker(user=None)
    checker.check_totals(schedule, submitted, len(schedule) - misses, Counter(effective))
    return list(checker.problems)


def test_a_job_that_was_not_checked_or_a_fault_that_met_no_job_is_a_problem():
    assert problems_of(["kill worker"]) == []
    assert problems_of(["kill worker"], submitted=1) == ["counts"]
    assert problems_of(["kill worker"], misses=1) == ["met no running job"]


@pytest.mark.parametrize("fault", EFFECTS)
def test_four_faults_of_a_kind_without_effect_are_a_problem(fault):
    assert problems_of([fault] * 3) == []
    assert problems_of([fault] * 4) == ["had no effect"]
    assert problems_of([fault] * 4, effective=[fault]) == []
