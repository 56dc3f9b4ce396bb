"""Streams, synchronous requests and background responses. The tests act as the worker."""

import contextlib
import json
import resource
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from jobs.messaging.signals import Ended
from jobs.model.attempt import Checkpoint, ChoiceProgress, Delta, Outcome
from jobs.model.job import Tier
from tests.support.api_client import chat
from tests.support.events import events_of, text_in
from tests.support.queue import echo
from tests.support.waiting import eventually

pytestmark = pytest.mark.stacks("embedded", long=["redis"])


def delta(number, text):
    content = {"index": 0, "delta": {"content": text}, "finish_reason": None}
    return Delta(number, content, Checkpoint("fp_1", 7, [ChoiceProgress(0, [number], [])]))


def read_events(client, job, **options):
    with client.stream("GET", f"/v1/jobs/{job['id']}/events", **options) as response:
        return list(events_of(response))


@pytest.mark.stacks("embedded", "redis")
def test_only_the_latest_attempt_streams_and_it_resumes_from_the_stored_deltas(client, queue):
    job, expired_worker = client.submit(chat(stream=True)), queue.add_worker(lease_seconds=-1)
    (stale,) = expired_worker.claim([job["id"]])
    # Write the deltas twice, as a worker does if the reply to its commit is lost.
    for _ in range(2):
        expired_worker.save_deltas({stale.attempt: [delta(1, "a"), delta(2, "\0")]})
    queue.dispatcher.repair()
    (current,) = (successor := queue.add_worker()).claim([job["id"]])
    assert (current.num_deltas, [p.tokens for p in current.checkpoint.progress]) == (2, [[1], [2]])
    expired_worker.save_deltas({stale.attempt: [delta(3, "stale")]})
    successor.save_deltas({current.attempt: [delta(n, "c") for n in range(3, 603)]})
    successor.finish([Outcome(current.attempt, result=echo(current.body))])
    assert text_in(read_events(client, job)) == "a\0" + "c" * 600
    assert text_in(read_events(client, job, headers={"Last-Event-ID": "599"})) == "cc"


@pytest.mark.parametrize("way", ["delete", "retention"])
@pytest.mark.stacks("embedded", "redis")
def test_deltas_are_erased_with_their_job(client, queue, way):
    jobs, worker = [client.submit(chat(stream=True)) for _ in range(2)], queue.add_worker()
    worker.save_deltas(
        {c.attempt: [delta(1, "a")] for c in worker.claim([job["id"] for job in jobs])}
    )
    client.cancel(jobs[0])
    assert [name for _, name, _ in read_events(client, jobs[0])] == [None, "error", None, "job"]
    if way == "delete":
        client.delete(f"/v1/jobs/{jobs[0]['id']}").raise_for_status()
    else:
        queue.erase_expired(older_than=-1)
    assert queue.count_rows("jobs", "deltas") == [1, 1]


def test_a_job_that_is_not_streamed_has_one_event(client):
    job = client.cancel(client.submit(chat()))
    assert read_events(client, job) == [(0, "job", job)]


@pytest.mark.long
def test_a_thousand_streams_and_long_polls_hold_no_database_connection(client, queue, service):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    job = client.submit(chat(stream=True))
    with contextlib.ExitStack() as stack:
        readers = []
        for suffix in ("/events", "?wait=60") * 500:
            reader = stack.enter_context(
                socket.create_connection(("127.0.0.1", client.base_url.port), 90)
            )
            head = (
                f"GET /v1/jobs/{job['id']}{suffix} HTTP/1.1\r\nHost: localhost\r\nConnection: close"
            )
            reader.sendall(f"{head}\r\n\r\n".encode())
            readers.append(stack.enter_context(reader.makefile("rb")))
        # The pool has at most 16 database connections, so this many requests can wait at once only
        # if waiting holds no connection.
        eventually(lambda: len(service.watcher._wakers.get((Ended, job["id"]), ())) == 1000)
        client.cancel(job)
        assert all(b'"status":"cancelled"' in reader.read() for reader in readers)
    eventually(lambda: not service.watcher._wakers)


def test_a_synchronous_request_with_an_idempotency_key_survives_a_disconnect(client, queue):
    asked = {"json": chat(), "headers": {"Idempotency-Key": "once"}}
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as caller:
        body = json.dumps(chat())
        head = f"Host: localhost\r\nIdempotency-Key: once\r\nContent-Length: {len(body)}"
        caller.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        eventually(lambda: client.get("/v1/jobs").json()["data"])
    with ThreadPoolExecutor(1) as pool:
        again = pool.submit(client.post, "/v1/chat/completions", **asked)
        assert len(queue.answer(2, Tier.HIGH)) == 1
        assert again.result().json()["text"] == "Hello"


def test_a_stopping_server_tells_its_callers_to_try_again(client, service):
    service.watcher._stopping.set()
    response = client.post("/v1/chat/completions", json=chat())
    assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
    assert client.get("/v1/jobs").json()["data"][0]["status"] == "cancelled"


def test_each_final_status_of_a_background_response_has_its_webhook_event(
    client, openai_client, queue
):
    kinds = ["completed", "incomplete", "failed", "cancelled"]
    hook = {"url": "http://127.0.0.1:9/", "event_types": [f"response.{kind}" for kind in kinds]}
    client.post("/v1/webhook_endpoints", json=hook).raise_for_status()
    made = [
        openai_client.responses.create(model="tiny", input=kind, background=True) for kind in kinds
    ]
    assert {response.status for response in made} == {"queued"}
    worker, claims = queue.take(4, Tier.NORMAL)
    assert openai_client.responses.retrieve(made[0].id).status == "in_progress"
    failure = Outcome(claims[2].attempt, error={"code": "invalid_grammar", "message": "No."})
    worker.finish([*(Outcome(c.attempt, {"status": c.body["input"]}) for c in claims[:2]), failure])
    assert openai_client.responses.cancel(made[3].id).status == "cancelled"
    client.cancel(client.submit({"input": "not in the background"}, endpoint="/v1/responses"))

    assert openai_client.responses.retrieve(made[2].id).error.message == "No."
    assert [e.type for e in openai_client.responses.retrieve(made[2].id, stream=True)] == [
        "response.created",
        "response.failed",
    ]
    deliveries = client.get("/v1/webhook_deliveries").json()["data"]
    assert {(d["event_type"], d["subject_id"]) for d in deliveries} == {
        (f"response.{kind}", response.id) for kind, response in zip(kinds, made, strict=True)
    }
    with pytest.raises(openai.NotFoundError):
        openai_client.responses.retrieve(client.submit(chat())["id"].replace("job_", "resp_"))
