"""A stream sends comments while it has nothing else to send. The tests act as the worker."""

import threading
from itertools import islice

import openai
import pytest

from api.streams import sse
from jobs.model.attempt import Checkpoint, Delta, Outcome
from jobs.queue.store import JobFilter
from tests.support.api_client import chat
from tests.support.waiting import eventually

pytestmark = [
    pytest.mark.stacks("embedded", long=["redis"]),
    # The openai client warns that text completions are deprecated.
    pytest.mark.filterwarnings("ignore:deprecated"),
]

BODIES = {"chat/completions": chat(), "completions": {"prompt": "a"}, "responses": {"input": "a"}}
REFUSAL = {"code": "context_length_exceeded", "message": "The prompt is too long."}


@pytest.fixture
def quick_keep_alives(monkeypatch):
    monkeypatch.setattr(sse, "KEEP_ALIVE_SECONDS", 0.02)


def open_stream(openai_client, path):
    resource = openai_client
    for name in path.split("/"):
        resource = getattr(resource, name)
    return resource.create(model="tiny", stream=True, timeout=20, **BODIES[path])


def claim_next(queue):
    worker = queue.add_worker()
    (job,) = eventually(lambda: list(queue.store.page("default", 1, None, JobFilter())))
    (claim,) = worker.claim([job.id])
    return worker, claim.attempt


def wait_for_comments(lines):
    """Read lines until three comments have come."""
    comments = (line for line in lines if line.startswith(":"))
    assert len(list(islice(comments, 3))) == 3


@pytest.mark.parametrize("path", BODIES)
def test_a_stream_is_kept_alive_before_its_worker_starts(client, quick_keep_alives, path):
    body = BODIES[path] | {"stream": True}
    with client.stream("POST", f"/v1/{path}", json=body, timeout=20) as response:
        wait_for_comments(response.iter_lines())
    job = {"id": response.headers["X-Request-Id"]}
    assert client.ended(job)["status"] == "cancelled"


def test_the_openai_client_ignores_comments_before_and_between_chunks(
    openai_client, queue, monkeypatch, quick_keep_alives
):
    sent, send_text = [], sse.EventStream._send_text

    async def record(stream, send, text):
        await send_text(stream, send, text)
        sent.append(text)

    monkeypatch.setattr(sse.EventStream, "_send_text", record)
    stream = open_stream(openai_client, "chat/completions")
    worker, attempt = claim_next(queue)
    content = {"index": 0, "delta": {"content": "Nile"}, "finish_reason": "stop"}
    worker.save_deltas({attempt: [Delta(1, content, Checkpoint("fp_1", 7, []))]})
    eventually(lambda: "Nile" in "".join(sent[:-1]))
    worker.finish([Outcome(attempt, {"choices": []})])
    assert [chunk.choices[0].delta.content for chunk in stream] == ["Nile"]


@pytest.mark.parametrize("path", BODIES)
def test_a_refusal_after_the_headers_is_raised_by_the_openai_client(
    openai_client, queue, quick_keep_alives, path
):
    stream = open_stream(openai_client, path)
    worker, attempt = claim_next(queue)
    worker.finish([Outcome(attempt, error=REFUSAL)])
    with pytest.raises(openai.APIError, match=REFUSAL["message"]) as raised:
        list(stream)
    assert (raised.value.code, raised.value.type) == (REFUSAL["code"], "invalid_request_error")


@pytest.mark.parametrize("path", BODIES)
def test_a_refusal_before_the_headers_still_has_an_http_status(
    openai_client, queue, in_background, path
):
    def refuse(_):
        worker, attempt = claim_next(queue)
        worker.finish([Outcome(attempt, error=REFUSAL)])

    in_background(refuse)
    with pytest.raises(openai.BadRequestError, match=REFUSAL["message"]):
        open_stream(openai_client, path)


def test_a_stream_is_kept_alive_while_a_read_of_the_database_hangs(
    client, service, quick_keep_alives, monkeypatch
):
    has_recovered, read = threading.Event(), service.jobs.deltas
    monkeypatch.setattr(service.jobs, "deltas", lambda *a: has_recovered.wait(60) and read(*a))
    body = chat(stream=True)
    with client.stream("POST", "/v1/chat/completions", json=body, timeout=20) as response:
        wait_for_comments(lines := response.iter_lines())
        has_recovered.set()
        client.cancel({"id": response.headers["X-Request-Id"]})
        assert "event: error" in lines
