"""The order in which a batch's lines run, and changes to a batch that is running."""

import random

import pytest

from jobs.messaging.broker import Queue
from jobs.model.job import Tier
from tests.support.api_client import chat
from tests.support.batches import line, numbered
from tests.support.queue import MODEL, prompts

pytestmark = [
    pytest.mark.stacks("embedded", long=["redis"]),
    pytest.mark.usefixtures("fresh_counts"),
]

LOW = Queue(MODEL, Tier.LOW)


@pytest.fixture
def start(batches, queue):
    def start(lines, **options):
        batch = batches.create(lines, **options)
        queue.step_batches()
        return batch

    return start


@pytest.fixture
def change(client):
    return lambda batch, **changes: client.post(f"/v1/batches/{batch.id}", json=changes)


def lines_with_prompt(text, count):
    return [line(number, text, max_tokens=1000) for number in range(count)]


def test_each_prefix_of_a_shuffled_file_reaches_one_worker(start, queue):
    lines = [line(f"{k}{n}", f"{k * 1500}{n}", max_tokens=4) for k in "abcdef" for n in range(10)]
    random.Random(0).shuffle(lines)
    start(lines)
    worker = queue.add_worker(slots=8)
    messages = [prompts(queue.drain(worker, Tier.LOW, limit=1)) for _ in range(6)]
    assert sorted("".join(text[0] for text in m) for m in messages) == [k * 10 for k in "abcdef"]


def test_a_batch_runs_in_arrival_order_among_jobs_unless_its_window_is_at_risk(
    start, client, queue
):
    client.submit(chat("before"), priority="low")
    start(lines_with_prompt("patient", 8))
    client.submit(chat("after"), priority="low")
    start(lines_with_prompt("late", 2), completion_window="20m")
    order = prompts(queue.drain(queue.add_worker(slots=1, rate=10), Tier.LOW))
    assert order == ["late", "late", "before", *["patient"] * 8, "after"]


@pytest.mark.stacks("embedded", "redis")
def test_a_paused_batch_starts_no_line_and_loses_none(start, change, batches, queue):
    batch, worker = start(numbered(10)), queue.add_worker()
    queue.drain(worker, Tier.LOW, limit=2)
    assert change(batch, paused=True).json()["paused"] is True
    # The pause also stops a worker from claiming lines that are already on the broker.
    assert worker.claim(queue.broker.pull(LOW, 1)) == []
    other = start(numbered(1))
    queue.drain(worker, Tier.LOW)
    assert [batches.now(b).request_counts.completed for b in (batch, other)] == [2, 1]
    assert batches.now(batch).status == "in_progress"
    change(batch, paused=False)
    assert len(queue.drain(worker, Tier.LOW)) == 8


@pytest.mark.stacks("embedded", "redis")
def test_a_new_priority_moves_the_lines_that_are_on_the_broker_too(start, change, client, queue):
    batch, worker = start(numbered(10)), queue.add_worker()
    queue.dispatcher.top_up()
    assert change(batch, priority="high").json()["priority"] == "high"
    assert [claim.tier for claim in queue.drain(worker, Tier.HIGH)] == [Tier.HIGH] * 10
    listed = client.get("/v1/jobs", params={"batch_id": batch.id}).json()["data"]
    assert {job["priority"] for job in listed} == {"high"}


@pytest.mark.parametrize("window", ["2h", "none"])
@pytest.mark.parametrize("is_validated", [False, True])
def test_a_batch_that_is_given_more_time_outlives_its_first_deadline(
    batches, change, queue, window, is_validated
):
    batch = batches.create(numbered(2), "1h")
    if is_validated:
        queue.step_batches()
    changed = change(batch, completion_window=window).json()
    assert changed["expires_at"] == (None if window == "none" else batch.created_at + 7200)
    statuses = []
    for _ in range(2):
        queue.step_batches()
        queue.let_time_pass("batches", "created_at expires_at due_at", 4000)
        queue.step_batches()
        statuses.append(batches.now(batch).status)
    assert statuses == ["in_progress", "in_progress" if window == "none" else "expired"]


def test_a_line_past_its_window_takes_no_compute_even_before_the_sweep(start, queue):
    start(numbered(2), completion_window="1h")
    worker = queue.add_worker()
    queue.dispatcher.top_up()
    queue.let_time_pass("batches", "expires_at", 3600)
    assert worker.claim(job_ids := queue.broker.pull(LOW, 9)) == []
    assert len(job_ids) == 2


def test_a_change_with_one_invalid_field_changes_nothing(start, change, batches, queue):
    batch = start(numbered(1))
    queue.let_time_pass("batches", "created_at", 100)
    queue.tenants.change("default", max_priority=1)
    for changes, status, code in (
        ({"completion_window": "1m"}, 400, "invalid_value"),
        ({"completion_window": "-1h"}, 400, "invalid_value"),
        ({"priority": "high"}, 403, "priority_not_allowed"),
        ({"model": "other"}, 404, "model_not_found"),
        ({"cache": True}, 400, "unsupported_parameter"),
    ):
        response = change(batch, paused=True, **changes)
        assert (response.status_code, response.json()["error"]["code"]) == (status, code)
    assert change(batch).json()["paused"] is False
    queue.answer(1)
    assert change(batch, paused=True).status_code == 409


@pytest.mark.stacks("embedded", "redis")
def test_estimates_follow_the_measured_rate_and_what_is_ahead(
    start, change, batches, client, queue
):
    first, second = start(lines_with_prompt("a", 10)), start(lines_with_prompt("b", 30))
    assert batches.now(first).estimated_finish_at is None
    queue.add_worker(rate=10)  # At this rate, each line takes 100 seconds.
    job = client.submit(chat(max_tokens=1000), priority="low")
    ends = [batches.now(batch).estimated_finish_at for batch in (first, second)]
    ends.append(job["estimated_finish_at"])
    assert [end - job["created_at"] for end in ends] == pytest.approx([1000, 4000, 4100], abs=60)
    assert job["queue_position"] == 41
    change(second, paused=True)
    assert batches.now(second).estimated_finish_at is None
    assert client.job(job)["queue_position"] == 11


@pytest.mark.parametrize("failure", ["lost", "orphaned"])
def test_lines_that_a_repair_requeues_run_before_the_rest(start, queue, failure):
    # With the clock stopped, only the repair can make the dispatcher revisit earlier lines.
    queue.clock.stop()
    start(numbered(30))
    worker = queue.add_worker()
    queue.dispatcher.top_up()
    first = queue.broker.pull(LOW, 100)
    if failure == "orphaned":
        queue.add_worker(lease_seconds=-1).claim(first)
    for _ in range(2):
        queue.dispatcher.repair()
    assert [claim.attempt.job_id for claim in queue.drain(worker, Tier.LOW, limit=4)] == first
