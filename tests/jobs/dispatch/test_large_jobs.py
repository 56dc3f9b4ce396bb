"""Tests that jobs are dispatched, claimed and finished in groups that are bounded in bytes."""

from collections import Counter

import pytest

from gpu_worker.intake import Intake, StarvationGuard
from gpu_worker.runtime.base import MAX_HELD_BYTES, Capacity
from jobs.db.tables.jobs import BODY_TEXT, jobs
from jobs.messaging.signals import Ended
from jobs.model.attempt import Outcome
from jobs.model.job import Tier
from jobs.model.limits import GROUP_BYTES
from jobs.policies.grouping import Candidate, split_into_groups
from tests.support.api_client import chat
from tests.support.queue import MODEL, NORMAL

pytestmark = pytest.mark.stacks("embedded", long=["redis", "rabbitmq"])

LARGE = chat("word " * (GROUP_BYTES // 5 // 2))  # Two such bodies fill a group.


@pytest.mark.parametrize("has_stored_sizes", [True, False])
def test_few_large_jobs_are_dispatched_and_claimed_at_once(queue, has_stored_sizes):
    job_ids = [queue.submit(body=LARGE) for _ in range(6)]
    if not has_stored_sizes:
        with queue.database.write() as connection:
            # This is how an earlier release stored them.
            connection.execute(jobs.update().values(body=BODY_TEXT, body_bytes=None))
    intake = Intake(queue.broker, queue.add_worker(slots=64), MODEL)
    for _ in range(2):
        queue.dispatcher.top_up()
    assert [bool(queue.job(i).dispatched_at) for i in job_ids] == [True] * 4 + [False] * 2

    taken = [intake.take(Capacity(64)) for _ in range(3)]
    assert [[c.attempt.job_id for c in each] for each in taken] == [job_ids[:2], job_ids[2:4], []]
    assert GROUP_BYTES / 2 < taken[0][0].body_bytes < GROUP_BYTES / 2 + 100
    queue.dispatcher.top_up()
    assert queue.broker.pull(NORMAL, 9) == job_ids[4:]


def test_a_group_ends_at_its_limit_in_bytes():
    sizes = [1, 1, GROUP_BYTES, GROUP_BYTES, 1, 1, 1, 1, 1]
    candidates = (Candidate("", 1, "", None, None, "tenant", MODEL, size) for size in sizes)
    assert list(map(len, split_into_groups(candidates, 4, 4))) == [3, 1, 4, 1]


def test_a_worker_that_holds_many_bytes_claims_only_higher_tiers():
    capacity = Capacity(64, held_bytes=Counter({Tier.NORMAL: MAX_HELD_BYTES}))
    assert [capacity.free(tier) for tier in Tier] == [16, 16, 0, 0]
    (guard := StarvationGuard()).note(Tier.HIGH, 16)
    assert [guard.owed(tier, capacity) for tier in (Tier.NORMAL, Tier.LOW)] == [0, 1]


def test_large_results_are_stored_a_few_at_a_time(queue):
    job_ids, worker, groups = [queue.submit() for _ in range(5)], queue.add_worker(), []
    queue.signals.listen(Ended, lambda signal: groups.append(list(signal.ids)))
    worker.finish([Outcome(claim.attempt, result=LARGE) for claim in worker.claim(job_ids)])
    assert groups == [job_ids[:2], job_ids[2:4], job_ids[4:]]


@pytest.mark.stacks("embedded", "redis")
def test_a_large_body_is_kept_apart_from_its_job_and_erased_with_it(queue):
    job_id, worker = queue.submit(body=LARGE, key="key"), queue.add_worker()
    assert queue.submit(body=LARGE, key="key") == job_id
    queue.submit()
    assert queue.count_rows("jobs", "large_bodies") == [2, 1]
    (claim,) = worker.claim([job_id])
    assert claim.body == queue.store.body(queue.job(job_id)) == LARGE
    worker.finish([Outcome(claim.attempt, result={})])
    queue.store.delete("default", job_id)
    assert queue.count_rows("jobs", "large_bodies") == [1, 0]
