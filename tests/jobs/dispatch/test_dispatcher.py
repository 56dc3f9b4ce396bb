"""Tests of how many jobs the dispatcher keeps on the broker, of its repairs and of its lease."""

import pytest

from jobs.db.leases import LeaderLease
from tests.support.queue import NORMAL
from tests.support.waiting import eventually

pytestmark = pytest.mark.stacks("embedded", "redis", long=["rabbitmq"])


def test_the_broker_holds_only_a_window_of_the_backlog(queue):
    job_ids = [queue.submit() for _ in range(10)]
    queue.dispatcher.top_up()
    assert queue.broker.depth(NORMAL) == 0  # No job is published while the model has no worker.

    worker = queue.add_worker(slots=2)
    for _ in range(3):
        queue.dispatcher.top_up()
        queue.dispatcher.repair()
    assert queue.broker.depth(NORMAL) == 4

    worker.claim(queue.broker.pull(NORMAL, 3))
    queue.dispatcher.top_up()
    assert queue.broker.pull(NORMAL, 100) == job_ids[3:7]


@pytest.mark.stacks("embedded", "redis", "rabbitmq")
def test_an_id_that_was_pulled_and_never_claimed_is_published_again(queue):
    lost, kept = queue.submit(), queue.submit()
    queue.add_worker()
    queue.dispatcher.top_up()
    queue.broker.pull(NORMAL, 1)
    depths = []
    for _ in range(2):
        queue.dispatcher.repair()
        queue.dispatcher.top_up()
        depths.append(queue.broker.depth(NORMAL))
    assert depths == [1, 2]
    assert queue.broker.pull(NORMAL, 100) == [kept, lost]


def test_only_the_jobs_of_a_dead_worker_run_again(queue):
    orphan, safe = queue.submit(), queue.submit()
    queue.add_worker(lease_seconds=-1).claim([orphan])
    queue.add_worker().claim([safe])
    queue.dispatcher.repair()
    queue.dispatcher.top_up()
    assert queue.broker.pull(NORMAL, 100) == [orphan]
    assert (queue.job(orphan).status, queue.job(safe).status) == ("queued", "in_progress")


def test_a_job_that_waits_too_long_expires_and_takes_no_compute(queue):
    overdue, patient = queue.submit(expires_in=1e-9), queue.submit(expires_in=600)
    assert queue.add_worker().claim([overdue]) == []
    queue.dispatcher.repair()
    assert (queue.job(overdue).status, queue.job(patient).status) == ("expired", "queued")
    assert queue.job(overdue).error["code"] == "expired"


def test_one_leader_holds_the_lease_until_it_releases_it_or_stops_renewing(database):
    first, second, third = (LeaderLease(database, "x", seconds) for seconds in (600, 0.05, 600))
    assert (first.hold(), second.hold()) == (True, False)
    first.release()
    assert second.hold()
    eventually(third.hold)
    assert not second.hold()
