"""Admission control and load shedding: which jobs are refused, and with what Retry-After."""

import math

import pytest

from jobs.model.limits import Limits
from tests.support.api_client import chat
from tests.support.batches import CHAT, numbered
from tests.support.queue import SPARE

pytestmark = [
    pytest.mark.stacks("embedded", long=["redis"]),
    pytest.mark.usefixtures("fresh_counts"),
]

JOB = chat(max_tokens=998)  # With its prompt, this job is estimated at 1,000 tokens.


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


@pytest.fixture
def backlog(queue):
    """Add a busy worker that needs 100 seconds per `JOB`, and return a function to queue `JOB`s."""
    queue.add_worker(slots=1, rate=10).claim([queue.submit(priority="high")])
    return lambda count, **fields: [queue.submit(body=JOB, **fields) for _ in range(count)]


def test_a_job_that_cannot_start_in_time_is_told_when_it_could(client, queue, backlog):
    ahead = backlog(10, priority="high")
    refused = client.post_job(JOB, expires_in=1000)
    assert refusal(refused) == (429, "deadline_unreachable")
    seconds = int(refused.headers["Retry-After"])
    assert 0 < seconds < 1000
    for job_id in ahead[: math.ceil(seconds / 100)]:
        queue.store.cancel("default", job_id)
    assert client.post_job(JOB, expires_in=1000).status_code == 202


def test_only_what_would_go_before_a_job_counts_against_its_deadline(client, backlog):
    backlog(10, priority="low")
    backlog(10)
    backlog(10, expires_in=86_400)
    assert client.post_job(JOB, expires_in=500).status_code == 202
    backlog(10, expires_in=400)
    assert client.post_job(JOB, expires_in=500).status_code == 429


def test_a_job_is_accepted_if_its_fallback_could_start_it_in_time(client, queue, backlog):
    backlog(10, priority="high")
    queue.fleet.announce(SPARE)
    options = {"expires_in": 60, "fallback_models": [SPARE]}
    body = JOB | {"model": "tiny"}
    # The fallback model has no worker yet, so it cannot help.
    assert client.post_job(body, **options, fallback_after=0).status_code == 429
    queue.add_worker(model=SPARE, rate=10)
    statuses = [client.post_job(body, **options, fallback_after=s).status_code for s in (30, 90)]
    assert statuses == [202, 429]


def test_nothing_is_shed_for_its_deadline_while_no_rate_is_known(client, queue):
    for _ in range(10):
        queue.submit(body=JOB, priority="high")
    assert client.post_job(JOB, expires_in=5).status_code == 202


@pytest.mark.parametrize("limits", [Limits(max_queue_seconds=1000)])
def test_a_long_queue_refuses_low_priority_first_and_drops_no_accepted_job(client, queue, backlog):
    accepted = backlog(10, priority="low")
    assert refusal(client.post_job(JOB, priority="low")) == (429, "overloaded")
    assert client.post_job(JOB).status_code == 202
    queue.dispatcher.repair()
    assert {queue.job(job_id).status for job_id in accepted} == {"queued"}


@pytest.mark.parametrize("limits", [Limits(max_waiting_jobs=10)])
def test_near_a_tenants_limit_low_priority_is_refused_first(client, backlog):
    backlog(9, priority="low")
    refused = client.post_job(JOB, priority="low")
    assert refusal(refused) == (429, "too_many_waiting_jobs")
    assert refused.headers["Retry-After"] == "100"
    assert [client.post_job(JOB, priority="high").status_code for _ in range(2)] == [202, 429]


@pytest.mark.stacks("embedded", "redis")
def test_a_request_rate_is_shared_by_all_processes_and_a_replay_is_free(client, batches, queue):
    queue.tenants.change("default", requests_per_minute=3)
    # Count one request against the rate limit directly, as another API process would.
    queue.tenants.charge_request("default", queue.tenants.quota("default"))
    # A request for an unknown model does not count towards the rate limit.
    assert client.post_job(chat(model="unknown")).status_code == 404
    batches.create(numbered(1))
    client.submit(chat(), headers=(key := {"Idempotency-Key": "k"}))
    refused = client.post_job(chat())
    assert refusal(refused) == (429, "rate_limit_exceeded")
    client.submit(chat(), headers=key)
    queue.let_time_pass("tenants", "paid_until", int(refused.headers["Retry-After"]))
    assert [client.post_job(chat()).status_code for _ in range(2)] == [202, 429]


def test_a_priority_that_the_key_may_not_use_is_refused_by_name(client, batches, queue):
    file_id = batches.create(numbered(1)).input_file_id
    queue.tenants.change("default", max_priority=2)
    batch = {"input_file_id": file_id, "endpoint": CHAT, "priority": "normal"}
    for response in (
        client.post_job(chat(), priority="high"),
        client.post("/v1/batches", json=batch),
    ):
        assert refusal(response) == (403, "priority_not_allowed")
    assert client.submit(chat())["priority"] == "low"


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"fallback_models": ["unknown"]}, 404, "fallback_models"),
        ({"fallback_models": "tiny"}, 400, "fallback_models"),
        ({"fallback_models": ["tiny"], "fallback_after": -1}, 400, "fallback_after"),
        ({"expires_in": -1}, 400, "expires_in"),
        ({"cache": "yes"}, 400, "cache"),
    ],
)
def test_bad_scheduling_fields_are_named(client, fields, status, param):
    response = client.post_job(chat(), **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)
