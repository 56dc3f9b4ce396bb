"""Each way in which an upstream server can refuse or fail one request, and who pays for it."""

import asyncio
import threading
import time

import openai
import pytest
from aiohttp import web

from api.errors import envelope
from gpu_worker.runtime.upstream import sender
from gpu_worker.runtime.upstream.translation import Translator
from tests.support.api_client import chat, text_of
from tests.support.batches import line
from tests.support.queue import MODEL
from tests.support.upstream import (
    END,
    always,
    chunk,
    completion,
    echo,
    error,
    hang,
    only_for,
    reason_of,
    replying,
    until,
    waiting,
)
from tests.support.waiting import eventually

pytestmark = pytest.mark.stacks("embedded")


async def cut_short(call):
    response = web.StreamResponse(headers={"Content-Length": "999"})
    await response.prepare(call.request)
    await response.write(b'{"choices": [{"message": {"content": "Half"}}]}')
    call.request.transport.close()
    return response


def endless(kind, piece):
    async def script(call):
        response = web.StreamResponse(headers={"Content-Type": kind})
        await response.prepare(call.request)
        while True:
            await response.write(piece)
            await asyncio.sleep(0)

    return script


@pytest.mark.parametrize(
    ("status", "body", "code"),
    [
        (400, {"error": {"message": "Too long.", "code": "context_length"}}, "context_length"),
        (400, {"error": {"message": "Too long.", "code": 400, "type": "exceeded"}}, "exceeded"),
        (400, {"object": "error", "message": "Too long.", "code": 400}, "invalid_request_error"),
        (402, {"error": "Too long."}, "invalid_request_error"),
        (403, {"error": "Too long."}, "invalid_request_error"),
        (404, {"detail": "Too long."}, "invalid_request_error"),
        (422, {"detail": "Too long."}, "invalid_request_error"),
        (501, {"error": {"message": "Too long.", "type": "not_supported"}}, "not_supported"),
        (200, {"error": {"message": "Too long.", "code": 400}}, "invalid_request_error"),
        (200, envelope(400, "context_length", "Too long."), "context_length"),
    ],
)
def test_a_rejection_fails_the_job_with_the_servers_message(
    client, server, worker, status, body, code
):
    server.script = only_for("bad", replying(lambda: web.json_response(body, status=status)))
    assert client.run(chat("bad"))["error"] == {"code": code, "message": "Too long."}
    assert (len(server.calls), text_of(client.run(chat("good")))) == (1, "Re: good")


def test_a_synchronous_request_gets_a_rejection_as_a_400(openai_client, server, worker):
    server.script = replying(lambda: error(400, "Too long."))
    with pytest.raises(openai.BadRequestError, match="Too long"):
        openai_client.chat.completions.create(model=MODEL, **chat(), stream=True)


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_server_costs_the_job_nothing_and_gets_its_pause(client, server, worker, status):
    times = []

    async def script(call):
        times.append(time.monotonic())
        if len(times) > sender.MAX_FAULTS + 1:
            return await echo(call)
        return error(status, "", {"Retry-After": "0.5"} if len(times) == 1 else {})

    server.script = script
    job = client.run(chat())
    assert (text_of(job), job["attempts"]) == ("Re: Hello", 1)
    assert times[1] - times[0] >= 0.5


@pytest.mark.parametrize(
    "refusal", [lambda: error(429), lambda: error(500, "Context size has been exceeded.")]
)
def test_a_server_that_takes_few_at_once_is_sent_few(client, queue, server, start_worker, refusal):
    async def script(call):
        if len(server.open) > 3:
            return refusal()
        await until(full)
        return await echo(call)

    server.script, full = script, threading.Event()
    jobs = [{"id": queue.submit(body=chat(str(number)))} for number in range(30)]
    start_worker()
    eventually(lambda: len(server.calls) > 3 and queue.fleet.workers()[0].slots <= 9)
    full.set()
    assert [text_of(client.ended(job)) for job in jobs] == [f"Re: {n}" for n in range(30)]


def test_a_job_that_is_always_refused_does_not_slow_the_others(client, server, worker, monkeypatch):
    refusals = []
    monkeypatch.setattr(sender.ConcurrencyLimit, "note_refusal", lambda _: refusals.append(1))
    monkeypatch.setattr(sender, "MAX_RETRY_SECONDS", 0.02)
    monkeypatch.setattr(sender, "MAX_BUSY_SECONDS", 600)
    server.script = only_for("huge", replying(lambda: error(429)))
    client.submit(chat("huge"))
    eventually(lambda: refusals)
    client.run(chat())
    before, tries = len(refusals), len(server.calls)
    eventually(lambda: len(server.calls) > tries + 3)
    assert len(refusals) == before


def test_a_rejection_that_quotes_a_sign_of_overload_is_a_rejection(client, server, worker):
    quoting = replying(lambda: error(400, "Bad: Context size has been exceeded."))
    server.script = lambda call: quoting() if call.text == "bad" else hang()
    client.submit(chat())
    eventually(lambda: server.open)
    assert client.run(chat("bad"))["error"]["code"] == "invalid_request_error"


def test_a_long_retry_after_returns_the_job_to_the_queue(client, server, worker):
    server.script = replying(
        lambda: error(429, headers={"Retry-After": "Fri, 01 Jan 2100 0:0:0 GMT"})
    )
    job = client.submit(chat())
    reason_of(client, "answered 429")
    waiting(client, job)
    assert len(server.received) == 1


BROKEN_REPLIES = {
    "500": (replying(lambda: error(500, "Parser broke.")), "answered 500: Parser broke."),
    "html": (replying(lambda: web.Response(text="<html>", content_type="text/html")), "HTML"),
    "cut": (cut_short, "broke off its reply"),
    "half": (replying(lambda: web.Response(text='{"choices": [{')), "invalid JSON"),
    "nan": (always(completion("a", score=float("nan"))), "invalid JSON"),
    "empty": (always({"choices": []}), "no answer"),
    "shape": (always({"choices": "many"}), "not in OpenAI's format"),
    "aborted": (always(completion("Half", "abort")), "broke off its answer"),
    "endless": (endless("application/json", b" " * 2**16), "a reply of more than 1 MiB"),
}


@pytest.mark.parametrize("kind", BROKEN_REPLIES)
def test_a_request_that_always_breaks_the_reply_fails_alone(
    client, server, worker, monkeypatch, kind
):
    monkeypatch.setattr("gpu_worker.runtime.upstream.client.MAX_REPLY_BYTES", 2**20)
    script, cause = BROKEN_REPLIES[kind]
    server.script = only_for("bad", script)
    bad, good = (client.submit(chat(text)) for text in ("bad", "good"))
    assert text_of(client.ended(good)) == "Re: good"
    failed = client.ended(bad)
    assert (failed["result"], failed["error"]["code"]) == (None, "upstream_error")
    assert cause in failed["error"]["message"]
    assert [call.text for call in server.calls].count("bad") >= sender.MAX_FAULTS


@pytest.mark.long
def test_a_request_that_always_hangs_fails_alone(client, server, start_worker):
    start_worker(timeout_seconds=1)
    server.script = only_for("bad", hang)
    assert "--upstream-timeout" in client.run(chat("bad"))["error"]["message"]
    eventually(lambda: not server.open)


def test_an_endpoint_that_the_server_fails_does_not_stop_the_others(client, server, worker):
    failing = replying(lambda: error(500))
    server.script = lambda call: failing() if call.path == "/v1/embeddings" else echo(call)
    assert client.run({"input": "a"}, endpoint="/v1/embeddings")["status"] == "failed"
    assert text_of(client.run(chat())) == "Re: Hello"


def test_an_embedding_model_that_forbids_chat_survives_a_fault(client, server, worker):
    async def script(call):
        if call.path != "/v1/embeddings":
            return error(403)
        return error(500) if server.calls == [call] else await echo(call)

    server.script = script
    assert client.run({"input": "a"}, endpoint="/v1/embeddings")["status"] == "completed"


def test_a_missing_embedding_is_no_result(client, worker):
    job = client.run({"input": ["a", "b"]}, endpoint="/v1/embeddings")
    assert "one embedding for each input" in job["error"]["message"]


def test_a_lone_faulty_job_ends_though_the_server_rejects_tests(client, server, worker):
    async def script(call):
        return error(422 if call.is_test else 500)

    server.script = script
    assert client.run(chat())["error"]["code"] == "upstream_error"


def test_a_line_that_the_server_fails_is_a_500_in_the_error_file(batches, queue, server, worker):
    server.script = only_for("bad", replying(lambda: error(500)))
    batch = batches.create([line("bad", "bad"), line("good")])
    queue.step_batches()
    _, (failed,) = batches.files(batches.ended(batch))
    status, cause = failed["response"]["status_code"], failed["response"]["body"]["error"]
    assert (status, cause["type"], cause["code"]) == (500, "server_error", "upstream_error")


STREAM_BREAKS = {
    "closed": [],
    "no reason": ["[DONE]"],
    "no end": [chunk({}, "stop")],
    "error": [{"error": {"message": "Engine died.", "code": 500}}, "[DONE]"],
    "busy": [{"error": {"message": "Full.", "code": 503}}, "[DONE]"],
    "aborted": [chunk({}, "abort"), *END[1:]],
    "garbled": ['{"choices": [', *END],
    "shape": [{"choices": [{"delta": "text"}]}, *END],
}


@pytest.mark.parametrize("kind", STREAM_BREAKS)
def test_a_stream_that_breaks_after_text_is_interrupted(openai_client, server, worker, kind):
    server.script = lambda call: call.stream(chunk("Half"), *STREAM_BREAKS[kind])
    stream = openai_client.chat.completions.create(model=MODEL, **chat(), stream=True)
    assert next(stream).choices[0].delta.content == "Half"
    with pytest.raises(openai.APIError) as raised:
        list(stream)
    assert (raised.value.code, len(server.calls)) == ("stream_interrupted", 1)


@pytest.mark.parametrize("kind", ["closed", "error", "busy"])
def test_a_stream_that_breaks_before_text_restarts(openai_client, server, worker, kind):
    def script(call):
        role = chunk({"role": "assistant", "content": ""})
        is_first = server.calls == [call]
        return call.stream(role, *STREAM_BREAKS[kind]) if is_first else echo(call)

    server.script = script
    stream = openai_client.chat.completions.create(model=MODEL, **chat(), stream=True)
    assert [piece.choices[0].delta.content for piece in stream] == ["Re: ", "Hello", None]


@pytest.mark.parametrize(
    ("piece", "cause"),
    [
        (b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n', "more than 200 events"),
        (b"data: " + b"a" * 2**16, "an event of more than 1 MiB"),
        (b'data: {"padding": "' + b"a" * 2**16 + b'"}\n\n', "a total of more than 1 MiB"),
        (b": ping\n\n" * 2**13, "a reply of more than 2 MiB"),
    ],
    ids=["events", "line", "kept", "comments"],
)
def test_an_endless_stream_is_cut_off(client, server, worker, monkeypatch, piece, cause):
    monkeypatch.setattr("gpu_worker.runtime.upstream.client.MAX_REPLY_BYTES", 2**21)
    monkeypatch.setattr("gpu_worker.runtime.upstream.client.MAX_EVENTS", 200)
    monkeypatch.setattr("gpu_worker.runtime.upstream.client.MAX_KEPT_BYTES", 2**20)
    monkeypatch.setattr(sender, "MAX_FAULTS", 1)
    server.script = only_for("bad", endless("text/event-stream", piece))
    job = client.run(chat("bad", stream=True))
    assert job["result"] is None
    assert cause in job["error"]["message"]
    eventually(lambda: not server.open)


@pytest.mark.parametrize("method", ["__init__", "request", "result"])
def test_an_unexpected_exception_fails_only_its_job(client, server, worker, monkeypatch, method):
    def failing(translator, *arguments, run=getattr(Translator, method)):  # noqa: B008
        result = run(translator, *arguments)
        return 1 / 0 if translator._given.get("user") == "bad" else result

    monkeypatch.setattr(Translator, method, failing)
    response = client.post("/v1/chat/completions", json=chat(user="bad"))
    assert (response.status_code, response.json()["error"]["code"]) == (500, "worker_error")
    assert text_of(client.run(chat("good"))) == "Re: good"
