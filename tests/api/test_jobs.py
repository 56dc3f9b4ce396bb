"""The jobs API and the model list."""

import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from api import watcher
from jobs.model.attempt import Outcome
from tests.support.api_client import chat


def test_a_new_job_is_queued_and_has_every_field(client):
    response = client.post_job(chat(), priority="low", metadata={"run": "7"})
    job = response.json()
    assert response.status_code == 202
    assert client.get(response.headers["Location"]).json() == job
    assert job.pop("id").startswith("job_")
    assert job.pop("created_at") > 1.7e9
    assert job == {
        "object": "job",
        "endpoint": "/v1/chat/completions",
        "model": "tiny",
        "route": None,
        "fingerprint": None,
        "priority": "low",
        "status": "queued",
        "started_at": None,
        "finished_at": None,
        "attempts": 0,
        "batch_id": None,
        "line": None,
        "custom_id": None,
        "cut_off": None,
        "preview": None,
        "wait_reason": {"code": "no_worker", "message": "No worker is ready to run tiny."},
        "metadata": {"run": "7"},
        "queue_position": 1,
        "estimated_finish_at": None,
        "result": None,
        "error": None,
    }


def test_the_queue_position_counts_higher_priorities_and_earlier_jobs(client):
    jobs = [client.submit(chat(), priority=p) for p in ("low", "normal", "high", "normal")]
    assert [client.job(job)["queue_position"] for job in jobs] == [4, 2, 1, 3]


def test_a_long_poll_is_woken_by_the_end_of_its_job(client, service, queue, monkeypatch):
    # The watcher's poll interval is longer than the test, so only a signal can wake the request.
    service.watcher = watcher.Watcher(queue.signals, threading.Event(), poll_seconds=600)
    job, worker = client.submit(chat()), queue.add_worker()
    (claim,) = worker.claim([job["id"]])
    has_read, read = threading.Event(), service.jobs.get

    def read_and_tell(*key):
        found = read(*key)
        has_read.set()
        return found

    monkeypatch.setattr(service.jobs, "get", read_and_tell)
    with ThreadPoolExecutor() as threads:
        poll = threads.submit(client.job, job, wait=60)
        assert has_read.wait(60)
        worker.finish([Outcome(claim.attempt, result={"answer": 42})])
        assert poll.result(timeout=50)["result"] == {"answer": 42}


def test_a_long_poll_that_times_out_returns_the_unfinished_job(client):
    job = client.submit(chat())
    assert client.job(job, wait=0.05) == job


def test_the_job_list_is_paginated_newest_first_and_filters_by_status(client):
    job_ids = [client.submit(chat())["id"] for _ in range(5)][::-1]
    client.cancel({"id": job_ids[3]})
    first = client.get("/v1/jobs?limit=3").json()
    rest = client.get(f"/v1/jobs?limit=2&after={first['last_id']}").json()
    assert [job["id"] for job in first["data"] + rest["data"]] == job_ids
    assert (first["object"], first["has_more"], rest["has_more"]) == ("list", True, False)
    cancelled = client.get("/v1/jobs?status=cancelled").json()
    assert [job["id"] for job in cancelled["data"]] == [job_ids[3]]
    assert client.get("/v1/jobs?status=failed").json()["last_id"] is None


def test_only_an_ended_job_can_be_deleted(client):
    job = client.submit(chat())
    url = f"/v1/jobs/{job['id']}"
    assert client.delete(url).status_code == 409
    cancelled = client.cancel(job)
    assert cancelled["status"] == "cancelled"
    assert client.cancel(job) == cancelled
    assert client.delete(url).json() == {"id": job["id"], "object": "job", "deleted": True}
    assert client.get(url).status_code == client.delete(url).status_code == 404


@pytest.mark.stacks("embedded", "redis", long=["rabbitmq"])
def test_an_idempotency_key_makes_one_job_even_in_a_race(client):
    key = {"Idempotency-Key": "order-1"}
    with ThreadPoolExecutor(8) as threads:
        jobs = list(threads.map(lambda _: client.submit(chat(), headers=key), range(8)))
    reordered = client.submit(dict(reversed(chat().items())), headers=key, priority="normal")
    assert {job["id"] for job in jobs} == {reordered["id"]}
    assert len(client.get("/v1/jobs").json()["data"]) == 1

    conflict = client.post_job(chat("Another"), headers=key)
    assert (conflict.status_code, conflict.headers["x-should-retry"]) == (409, "false")


@pytest.mark.stacks("embedded", "redis", long=["rabbitmq"])
def test_nul_is_stored_and_returned_whole(client, queue):
    job = client.submit(chat("a\0b"), metadata={"k\0": "v\0"})
    assert client.job(job)["metadata"] == {"k\0": "v\0"}
    assert queue.add_worker().claim([job["id"]])[0].body == chat("a\0b")
    assert client.get("/v1/jobs/job_%00").status_code == 404
    assert client.post_job(chat(model="tiny\0")).status_code == 404


def test_the_model_may_be_left_out_only_when_one_is_served(client, queue):
    queue.fleet.announce("org/other")
    assert client.post_job(chat()).json()["error"]["param"] == "body.model"
    # A job for an announced model is accepted even while that model has no worker.
    assert client.submit(chat(model="org/other"))["status"] == "queued"
    queue.add_worker()
    assert client.submit(chat())["model"] == "tiny"


def test_an_unknown_model_is_a_404_that_lists_the_known_models(client):
    response = client.post_job(chat(model="gpt-4o"))
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (404, "model_not_found")
    assert "Known models: tiny." in error["message"]


def test_the_openai_client_lists_models(openai_client, queue):
    queue.fleet.announce("org/other")
    assert [model.id for model in openai_client.models.list()] == ["org/other", "tiny"]
    assert openai_client.models.retrieve("org/other").id == "org/other"
    with pytest.raises(openai.NotFoundError):
        openai_client.models.retrieve("none")
