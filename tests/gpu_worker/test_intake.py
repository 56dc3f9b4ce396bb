from collections import Counter

from gpu_worker.intake import Intake, StarvationGuard
from gpu_worker.runtime.base import Capacity
from jobs.messaging.signals import Published
from jobs.model.job import Tier
from tests.support.queue import MODEL, NORMAL


def test_jobs_are_taken_in_priority_order_and_only_while_slots_are_free(queue):
    low, first, high, second = (
        queue.submit(priority=p) for p in ("low", "normal", "high", "normal")
    )
    claims = queue.add_worker()
    queue.dispatcher.top_up()
    intake = Intake(queue.broker, claims, MODEL)
    taken = [
        [claim.attempt.job_id for claim in intake.take(Capacity(slots))] for slots in (1, 1, 5)
    ]
    assert taken == [[high], [first], [second, low]]
    assert intake.seconds_until_due(Capacity(5)) > 0
    intake.on_published(Published(NORMAL))
    assert intake.seconds_until_due(Capacity(5)) == 0


def test_a_worker_takes_few_jobs_beyond_those_that_its_engine_runs():
    capacity, taken = Capacity(slots=10), []
    for running in (0, 0, 4, 4, 8, 10):
        capacity = Capacity(10, capacity.held, Counter({Tier.LOW: running}))
        taken.append(capacity.free(Tier.LOW))
        capacity = capacity.after(Tier.LOW, taken[-1])
    assert taken == [4, 0, 4, 0, 2, 0]


def test_a_full_worker_holds_a_few_jobs_ready_unless_they_are_urgent():
    for tier, expected in ((Tier.LOW, 4), (Tier.HIGH, 0)):
        full = Capacity(64, Counter({tier: 64}), Counter({tier: 64}), prefetch=4)
        assert (full.free(tier), full.after(tier, 4).free(tier)) == (expected, 0)


def test_a_full_worker_has_free_slots_for_higher_tiers():
    held = Counter({Tier.RESERVED: 1, Tier.NORMAL: 2})
    assert [Capacity(3, held, held).free(tier) for tier in Tier] == [3, 2, 0, 0]


def test_the_low_tier_is_owed_one_job_for_sixteen_that_overtake_it():
    guard, capacity, owed = StarvationGuard(), Capacity(slots=32), []
    for _ in range(4):
        guard.note(Tier.NORMAL, 15)
        owed.append(guard.owed(Tier.LOW, capacity))
    # The count stops at 2, because the low tier is owed at most a sixteenth of the 32 slots.
    assert owed == [0, 1, 2, 2]
    assert guard.owed(Tier.LOW, capacity.after(Tier.LOW, 2)) == 0
    guard.note(Tier.LOW, 0)
    assert guard.owed(Tier.LOW, capacity) == 0


def test_the_low_tier_is_owed_nothing_for_jobs_taken_while_its_queue_was_empty(queue):
    claims = queue.add_worker(slots=64)
    intake, full = Intake(queue.broker, claims, MODEL), Capacity(1, Counter({Tier.NORMAL: 1}))
    queue.signals.listen(Published, intake.on_published)

    def taken(capacity, *priorities):
        for priority in priorities:
            queue.submit(priority=priority)
        queue.dispatcher.top_up()
        return [claim.tier for claim in intake.take(capacity)]

    assert taken(Capacity(1)) == []
    for _ in range(15):
        assert taken(Capacity(1), "normal") == [Tier.NORMAL]
    assert taken(full, "low", "high") == [Tier.HIGH]
    overtaking = [tier for _ in range(15) for tier in taken(full, "low", "high")]
    assert overtaking == [Tier.HIGH] * 15
    assert taken(full) == [Tier.LOW]


def test_cancelled_jobs_do_not_use_up_the_low_tiers_share(queue):
    claims = queue.add_worker(slots=64)
    intake, full = Intake(queue.broker, claims, MODEL), Capacity(1, Counter({Tier.NORMAL: 1}))
    job_ids = []
    for priority in ["low"] * 3 + ["high"] * 16:
        job_ids.append(queue.submit(priority=priority))
        queue.dispatcher.top_up()
    for job_id in job_ids[:2]:
        queue.store.cancel("default", job_id)
    taken = [claim for _ in range(19) for claim in intake.take(full)]
    assert [claim.tier for claim in taken] == [Tier.HIGH] * 16 + [Tier.LOW]
