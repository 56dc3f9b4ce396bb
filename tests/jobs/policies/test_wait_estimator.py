from collections import Counter

import pytest

from jobs.model.job import Lane, Priority, Tier
from jobs.policies.quota import TenantQuota
from jobs.policies.wait_estimator import NO_LOAD, BacklogSpan, Load, WaitEstimator

MINE, THEIRS = (Lane("m", Priority.NORMAL, tenant) for tenant in ("me", "them"))
TEN = Load(10, 1000)


def busy_fleet(**more):
    """Return an estimator for ten busy slots that together finish 100 tokens a second."""
    return WaitEstimator(
        **{"now": 0, "slots": 10, "rate": 100, "running": Counter({Tier.NORMAL: 10})} | more
    )


def test_no_wait_is_estimated_before_a_rate_is_measured():
    estimator = busy_fleet(rate=0)
    assert (estimator.wait(MINE, TEN), estimator.conservative_wait(MINE, TEN)) == (None, None)


def test_higher_priorities_count_whole_and_lower_ones_not_at_all():
    estimator = busy_fleet(on_broker={Tier.HIGH: Load(1, 100), Tier.LOW: TEN})
    estimator.add_load(THEIRS._replace(priority=Priority.HIGH), Load(2, 200))
    estimator.add_load(THEIRS._replace(priority=Priority.LOW), TEN)
    assert estimator.wait(MINE, TEN) == 13


@pytest.mark.parametrize(
    ("theirs", "weight", "seconds"),
    [(TEN * 1000, 1, 20), (TEN * 1000, 4, 12.5), (TEN * 0.2, 1, 12)],
)
def test_another_tenant_counts_only_up_to_its_share(theirs, weight, seconds):
    estimator = busy_fleet(quotas={"me": TenantQuota(weight=weight)})
    estimator.add_load(THEIRS, theirs)
    assert estimator.wait(MINE, TEN) == seconds


def test_steady_higher_priority_traffic_counts_even_if_none_of_it_waits():
    assert busy_fleet(recent_rates={Tier.HIGH: 75}).wait(MINE, TEN) == 40


def test_max_running_lengthens_the_wait_and_reserved_slots_bound_it():
    assert busy_fleet(quotas={"me": TenantQuota(max_running=2)}).wait(MINE, TEN) == 50
    estimator = busy_fleet(
        quotas={"me": TenantQuota(reserved_slots=5)}, on_broker={Tier.NORMAL: TEN * 50}
    )
    assert estimator.wait(MINE, TEN) == 20


def test_a_slot_that_is_free_or_held_by_a_lower_priority_means_no_wait():
    for running in ({}, {Tier.LOW: 10}):
        assert busy_fleet(running=Counter(running)).wait(MINE, Load(1, 100)) == 0
    assert (
        busy_fleet(running=Counter(), on_broker={Tier.NORMAL: Load(1, 100)}).wait(MINE, NO_LOAD)
        == 1
    )


def test_the_longer_a_lane_the_earlier_its_deadlines_are_at_risk():
    estimator = busy_fleet(now=1000)
    estimator.add_span(MINE, span := BacklogSpan(TEN * 6, first=10, last=20))
    assert estimator.risk_horizon(MINE) == 1000 + 2 * 60 + 5
    assert [span.before(place).jobs for place in (10, 15, 21)] == [0, 30, 60]
