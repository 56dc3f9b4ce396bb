from collections import Counter
from itertools import islice, repeat

import pytest

from jobs.model.errors import Refusal
from jobs.model.job import Priority
from jobs.policies.fairness import Calibration, FairQueue
from jobs.policies.fallback import Fallback
from jobs.policies.quota import TenantQuota, overbooking


def serve(fair_queue, costs, count):
    """Return the tenant chosen for each of `count` jobs, when slots become free one at a time."""
    queues = {tenant: repeat((1, None)) for tenant in costs}
    return [next(fair_queue.interleave(queues, lambda t: costs.get(t, 1)))[0] for _ in range(count)]


def test_tenants_get_equal_cost_whatever_the_size_of_their_jobs():
    assert Counter(serve(FairQueue(), {"small": 10, "large": 30}, 400)) == {
        "small": 300,
        "large": 100,
    }


def test_a_new_tenant_goes_next_but_has_no_saved_credit():
    serve(fair_queue := FairQueue(), {"busy": 1}, 1000)
    assert serve(fair_queue, {"busy": 1, "new": 1}, 5) == ["new", "busy", "new", "busy", "new"]


def test_a_share_that_is_not_used_goes_to_the_others():
    queues = {"a": iter([(1, None)]), "b": repeat((1, None))}
    assert [t for t, _ in islice(FairQueue().interleave(queues, lambda _: 1), 4)] == list("abbb")


def test_work_that_proves_cheap_holds_its_tenant_back_no_longer():
    assert serve(fair_queue := FairQueue(), {"a": 1000, "b": 1}, 4) == list("abbb")
    assert serve(fair_queue, {"a": 1, "b": 1}, 4) == list("aaba")


def test_a_tenant_pays_for_what_its_jobs_have_lately_used():
    calibration = Calibration()
    calibration.record("careless", estimated=4000, used=100)
    assert [calibration.ratio(tenant) for tenant in ("careless", "new")] == [1 / 40, 1]
    for _ in range(1000):
        calibration.record("careless", estimated=1000, used=1000)
    assert calibration.ratio("careless") == pytest.approx(1, rel=0.01)


def test_a_priority_above_the_quota_is_refused_only_if_it_is_explicit():
    quota = TenantQuota(max_priority=Priority.LOW)
    assert quota.priority(None, Priority.NORMAL) == quota.priority("low", Priority.NORMAL) == 2
    with pytest.raises(Refusal, match="above low"):
        quota.priority("normal", Priority.NORMAL)


def test_only_a_live_fleet_can_be_overbooked():
    quota = {"a": TenantQuota(reserved_slots=3), "b": TenantQuota(reserved_slots=2)}
    assert [bool(overbooking(quota, "m", slots)) for slots in (0, 4, 5)] == [False, True, False]


@pytest.mark.parametrize(
    ("current", "served", "expected"),
    [("a", "abc", "b"), ("a", "ac", "c"), ("c", "abc", "c"), ("c", "ab", "a"), ("b", "", "b")],
)
def test_fallback_moves_to_a_served_model_and_back_only_from_a_model_with_no_worker(
    current, served, expected
):
    assert Fallback(["a", "b", "c"], 1).next_model(current, served) == expected
