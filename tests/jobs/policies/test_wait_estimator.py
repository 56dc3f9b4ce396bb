from collections import Counter

import pytest

from jobs.model.job import Lane, Priority, Tier
from jobs.policies.quota import TenantQuota
from jobs.policies.wait_estimator import NOTHING, BacklogSpan, Load, WaitEstimator

MINE, THEIRS = (Lane("m", Priority.NORMAL, tenant) for tenant in ("me", "them"))
TEN = Load(10, 1000)


def full(**more):
    """Ten slots, and a job of 100 tokens a second."""
    return WaitEstimator(
        **{"now": 0, "slots": 10, "rate": 100, "running": Counter({Tier.NORMAL: 10})} | more
    )


def test_nothing_is_promised_before_a_rate_is_measured():
    estimator = full(rate=0)
    assert (estimator.wait(MINE, TEN), estimator.safe_wait(MINE, TEN)) == (None, None)


def test_higher_priorities_count_whole_and_lower_ones_not_at_all():
    estimator = full(on_broker={Tier.HIGH: Load(1, 100), Tier.LOW: TEN})
    estimator.note(THEIRS._replace(priority=Priority.HIGH), Load(2, 200))
    estimator.note(THEIRS._replace(priority=Priority.LOW), TEN)
    assert estimator.wait(MINE, TEN) == 13


@pytest.mark.parametrize(
    ("theirs", "weight", "seconds"),
    [(TEN * 1000, 1, 20), (TEN * 1000, 4, 12.5), (TEN * 0.2, 1, 12)],
)
def test_another_tenant_counts_only_up_to_its_share(theirs, weight, seconds):
    estimator = full(quotas={"me": TenantQuota(weight=weight)})
    estimator.note(THEIRS, theirs)
    assert estimator.wait(MINE, TEN) == seconds


def test_a_steady_stream_of_higher_work_counts_though_none_of_it_waits():
    assert full(recent_rates={Tier.HIGH: 75}).wait(MINE, TEN) == 40


def test_a_cap_lengthens_the_wait_and_a_reservation_bounds_it():
    assert full(quotas={"me": TenantQuota(max_running=2)}).wait(MINE, TEN) == 50
    estimator = full(
        quotas={"me": TenantQuota(reserved_slots=5)}, on_broker={Tier.NORMAL: TEN * 50}
    )
    assert estimator.wait(MINE, TEN) == 20


def test_a_slot_that_is_free_or_held_by_lower_work_means_no_wait():
    for running in ({}, {Tier.LOW: 10}):
        assert full(running=Counter(running)).wait(MINE, Load(1, 100)) == 0
    assert full(running=Counter(), on_broker={Tier.NORMAL: Load(1, 100)}).wait(MINE, NOTHING) == 1


def test_the_longer_a_lane_the_earlier_its_deadlines_are_at_risk():
    estimator = full(now=1000)
    estimator.add(MINE, span := BacklogSpan(TEN * 6, first=10, last=20))
    assert estimator.risk_horizon(MINE) == 1000 + 2 * 60 + 5
    assert [span.before(place).jobs for place in (10, 15, 21)] == [0, 30, 60]
