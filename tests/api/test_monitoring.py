"""Tests of /v1/queues, /metrics and the pausing of queues.

The tests act as the worker, and tell the monitor when to take a snapshot of the queues.
"""

from unittest.mock import Mock

import pytest
import sqlalchemy as sa

from jobs.metrics.journal import MetricsBuffer
from jobs.metrics.series import PREEMPTIONS
from jobs.model.attempt import Outcome
from jobs.model.errors import Unavailable
from jobs.model.job import Tier
from jobs.model.limits import Limits
from jobs.monitoring import monitor
from jobs.monitoring.monitor import Monitor
from jobs.policies.scaling import ScalingConfig
from tests.support.api_client import chat
from tests.support.batches import line, numbered
from tests.support.queue import MODEL, SPARE, echo
from tests.support.scraping import scrape

pytestmark = pytest.mark.stacks("embedded", long=["redis"])


def fresh_snapshot(client, queue):
    queue.monitor.take_snapshot()
    found = client.get("/v1/queues").raise_for_status().json()
    return {each["priority"]: each for each in found["data"]}, found["models"][0]


@pytest.mark.stacks("embedded", "redis")
def test_depth_age_and_running_count_jobs_and_lines_wherever_they_are(client, queue, batches):
    assert client.get("/v1/queues").json()["as_of"] is None
    batches.create(numbered(9))
    queue.step_batches()
    queue.submit()
    queue.let_time_pass("jobs", "created_at", 100)
    for _ in range(6):
        queue.submit(expires_in=999)
    queues, model = fresh_snapshot(client, queue)
    assert [queues[name]["depth"] for name in ("high", "normal", "low")] == [0, 7, 9]
    assert 100 <= queues["normal"]["oldest_seconds"] < 200
    assert (model["workers"], model["desired_workers"]) == (0, 1)

    queue.answer(2)
    # `take` sends more batch lines to the broker than it claims, so some wait there.
    _, claims = queue.take(1)
    queues, _ = fresh_snapshot(client, queue)
    assert (queues["low"]["depth"], queues["low"]["running"]) == (7 - len(claims), len(claims))
    assert (queues["normal"]["depth"], queues["normal"]["oldest_seconds"] >= 100) == (7, True)
    assert queues["low"]["drain_rate"] > 0 == queues["normal"]["drain_rate"]


def test_deadlines_decide_the_desired_workers(client, queue, batches):
    queue.add_worker(rate=1)
    batch = batches.create(numbered(4))
    queue.step_batches()
    assert fresh_snapshot(client, queue)[1]["desired_workers"] == 1
    client.post(f"/v1/batches/{batch.id}", json={"completion_window": "5m"}).raise_for_status()
    assert fresh_snapshot(client, queue)[1]["desired_workers"] == 4
    # A new monitor takes over. It must still wait out the scale-down delay, and so keep 4 workers
    # after the batch is cancelled.
    queue.monitor = Monitor(queue.database, ScalingConfig(), lease_seconds=60)
    client.post(f"/v1/batches/{batch.id}/cancel").raise_for_status()
    assert fresh_snapshot(client, queue)[1]["desired_workers"] == 4


def test_a_batch_ahead_of_a_single_job_is_scaled_for_by_that_jobs_target(client, queue, batches):
    queue.add_worker(rate=20)
    queue.submit(priority="low", body=chat(max_tokens=1))
    batches.create(numbered(40, max_tokens=4000))
    queue.step_batches()
    queue.submit("another", priority="low", body=chat(max_tokens=1))
    assert fresh_snapshot(client, queue)[1]["desired_workers"] == 1
    queue.submit(priority="low", body=chat(max_tokens=1))
    # The last job is due in an hour and waits behind 8,000 s of one worker's work, so 3 workers are
    # needed.
    assert fresh_snapshot(client, queue)[1]["desired_workers"] == 3


def test_cancelled_jobs_do_not_count_towards_the_desired_workers(client, queue):
    queue.monitor = Monitor(queue.database, ScalingConfig(scale_down_seconds=0), lease_seconds=60)
    queue.add_worker(rate=20)
    queue.monitor.take_snapshot()
    jobs = [client.submit(chat(max_tokens=4000)) for _ in range(5)]
    assert fresh_snapshot(client, queue)[1]["desired_workers"] == 5
    for job in jobs:
        client.cancel(job)
    assert fresh_snapshot(client, queue)[1]["desired_workers"] == 0


def test_each_model_of_a_batch_has_its_own_depth(client, queue, batches):
    queue.fleet.announce(SPARE)
    batches.create([*numbered(3, model=MODEL), line("a", model=SPARE), line("b", model=SPARE)])
    queue.step_batches()
    assert len(queue.drain(queue.add_worker(), Tier.LOW)) == 3
    queue.monitor.take_snapshot()
    found = client.get("/v1/queues").json()
    assert {q["model"]: q["depth"] for q in found["data"] if q["depth"]} == {SPARE: 2}
    assert {m["model"]: m["desired_workers"] for m in found["models"]} == {MODEL: 0, SPARE: 1}


@pytest.mark.parametrize("limits", [Limits(max_queue_seconds=60)])
def test_a_paused_queue_holds_up_no_other_and_has_no_estimate(client, queue, batches):
    queue.add_worker(rate=1)
    batch = batches.create(numbered(20), priority="normal")
    queue.step_batches()
    assert client.post_job(chat(), priority="low").status_code == 429
    client.post("/v1/queues/pause", json={"priority": "normal"}).raise_for_status()
    # Expire the cached backlog statistics, which were counted before the pause.
    queue.stats_clock.advance(60)
    assert batches.now(batch).estimated_finish_at is None
    assert client.submit(chat(), priority="low")["queue_position"] == 1
    assert client.submit(chat())["estimated_finish_at"] is None


def test_the_metrics_buffer_is_flushed_at_shutdown(client, queue):
    metrics = MetricsBuffer(queue.database)
    with metrics.flushing(), metrics.writing() as totals:
        totals.count(PREEMPTIONS, MODEL, by=3)
    queue.monitor.take_snapshot()
    assert scrape(client)("preemptions_total") == 3


def test_buffered_metrics_survive_a_database_outage(client, queue, monkeypatch):
    metrics = MetricsBuffer(queue.database)
    with metrics.writing() as totals:
        totals.count(PREEMPTIONS, MODEL, by=3)
    with monkeypatch.context() as patch:
        patch.setattr(queue.database, "write", Mock(side_effect=Unavailable("down")))
        metrics.flush()
    for _ in range(2):
        metrics.flush()
    queue.monitor.take_snapshot()
    assert scrape(client)("preemptions_total") == 3


@pytest.mark.parametrize("limits", [Limits(max_waiting_jobs=4)])
@pytest.mark.stacks("embedded", "redis")
def test_every_ended_job_is_counted_once_even_after_it_is_erased(
    client, queue, service, batches, monkeypatch
):
    monkeypatch.setattr(monitor, "ENTRIES_AT_ONCE", 2)
    quick, slow, cancelled = (client.submit(chat()) for _ in range(3))
    client.submit(chat(), expires_in=500)
    assert client.post_job(chat()).status_code == 429
    worker = queue.add_worker()
    for job, age in ((quick, 0), (slow, 1000)):
        queue.let_time_pass("jobs", "created_at expires_at", age)
        (claim,) = worker.claim([job["id"]])
        # Write the result twice, as a worker does if the reply to its commit is lost.
        for _ in range(2):
            worker.finish([Outcome(claim.attempt, echo(claim.body))])
    client.cancel(cancelled)
    queue.dispatcher.repair()
    batches.create([*numbered(1), {"custom_id": "bad", "body": {}}])
    # This batch fails validation as a whole, so none of its lines counts as a job.
    batches.create([{"custom_id": "twice", "body": {}}] * 2)
    queue.step_batches()
    service.metrics.flush()
    queue.erase_expired(older_than=-1)
    for _ in range(2):
        queue.monitor.take_snapshot()

    total = scrape(client)
    statuses = ("completed", "cancelled", "expired", "failed")
    assert [total("jobs_ended_total", status=status) for status in statuses] == [2, 1, 1, 1]
    assert [total("jobs_against_target_total", target=each) for each in ("met", "missed")] == [1, 2]
    assert [total(f"{kind}_tokens_total") for kind in ("prompt", "cached", "output")] == [6, 2, 4]
    assert total("jobs_shed_total", code="too_many_waiting_jobs") == 1
    assert [total("queue_delay_seconds_bucket", le=le) for le in ("900.0", "3600.0")] == [1, 2]
    assert 1000 <= total("job_duration_seconds_sum") < 1200
    assert queue.count_rows("journal") == [0]


def test_a_scrape_reads_no_job(client, queue):
    queue.submit()
    queue.monitor.take_snapshot()
    statements = []
    sa.event.listen(
        queue.database._backend.engine, "before_cursor_execute", lambda *a: statements.append(a[2])
    )
    assert scrape(client)("queue_depth") == 1
    assert statements
    assert not any("jobs" in statement or "batches" in statement for statement in statements)


@pytest.mark.stacks("embedded", "redis")
def test_nothing_starts_from_a_paused_queue_until_it_is_resumed(client, queue, batches):
    batches.create(numbered(3))
    queue.step_batches()
    early, urgent, worker = queue.submit(), queue.submit(priority="high"), queue.add_worker()
    queue.dispatcher.top_up()
    for priority in ("normal", "low"):
        client.post("/v1/queues/pause", json={"priority": priority}).raise_for_status()
    late = queue.submit()
    assert queue.drain(worker) == queue.drain(worker, Tier.LOW) == worker.claim([early, late]) == []
    assert [claim.attempt.job_id for claim in queue.drain(worker, Tier.HIGH)] == [urgent]
    queues, model = fresh_snapshot(client, queue)
    assert [(each["paused"], each["depth"]) for each in queues.values()] == [
        (False, 0),
        (True, 2),
        (True, 3),
    ]
    assert model["desired_workers"] == 0

    assert client.post("/v1/queues/resume", json={"model": "other"}).status_code == 404
    client.post("/v1/queues/resume").raise_for_status()
    for _ in range(2):
        queue.dispatcher.repair()
    assert (len(queue.drain(worker)), len(queue.drain(worker, Tier.LOW))) == (2, 3)
