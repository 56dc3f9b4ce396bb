"""While an upstream server is down, hung or set up wrongly, its jobs wait and none fails."""

import threading

import pytest
from aiohttp import web

from gpu_worker.runtime.upstream import availability, sender
from tests.support.api_client import chat, text_of
from tests.support.queue import MODEL, SPARE
from tests.support.upstream import (
    REMOTE,
    ScriptedServer,
    echo,
    error,
    hang,
    reason_of,
    replying,
    until,
    waiting,
)
from tests.support.waiting import eventually

pytestmark = pytest.mark.stacks("embedded")

KEY = "sk-secret/0123456789"


def test_jobs_wait_for_a_server_that_is_down_at_the_start(client, server, start_worker):
    server.stop()
    worker = start_worker(is_ready=False)
    assert reason_of(client, "cannot be reached") == worker.unready_reason
    job = client.submit(chat(mirostat=2))
    server.start()
    assert text_of(client.ended(job)) == "Re: Hello"


def test_an_unready_worker_is_not_counted_and_readyz_says_why(client, service, queue, start_worker):
    with ScriptedServer() as down:
        pass
    worker = start_worker(down.url, is_ready=False)
    service.unready_reason = lambda: worker.unready_reason
    failure = client.get("/readyz").json()["error"]
    assert failure["code"] == "upstream_unavailable"
    assert "cannot be reached" in failure["message"]
    assert str(down.port) not in failure["message"]
    queue.monitor.take_snapshot()
    assert [model["workers"] for model in client.get("/v1/queues").json()["models"]] == [0]


def test_running_jobs_restart_after_the_server_does(client, server, worker):
    server.script = hang
    jobs = [client.submit(chat(stream=stream)) for stream in (False, True)]
    eventually(lambda: len(server.open) == 2)
    server.stop()
    reason_of(client, "cannot be reached")
    for job in jobs:
        waiting(client, job)
    server.script = echo
    server.start()
    assert [text_of(client.ended(job)) for job in jobs] == ["Re: Hello"] * 2


@pytest.mark.parametrize(
    ("make_reply", "reason"),
    [
        (lambda: error(500), "answered 500"),
        (lambda: web.Response(status=502, text="<html>", content_type="text/html"), "answered 502"),
        (lambda: web.Response(text="<html>Log in", content_type="text/html"), "sent an HTML page"),
        (lambda: error(503, "Loading model"), "answered 503"),
        (lambda: error(402), "wants payment"),
        (lambda: error(403), "refuses the key"),
        (lambda: error(429, type="insufficient_quota"), "wants payment"),
    ],
)
def test_no_job_fails_while_the_server_fails_every_request(
    client, server, worker, monkeypatch, make_reply, reason
):
    monkeypatch.setattr(sender, "MAX_BUSY_SECONDS", 0.1)
    server.script = replying(make_reply)
    jobs = [client.submit(chat()) for _ in range(3)]
    reason_of(client, reason)
    for job in jobs:
        waiting(client, job)
    server.script = echo
    assert [text_of(client.ended(job)) for job in jobs] == ["Re: Hello"] * 3


def test_jobs_wait_for_a_server_whose_engine_hangs(client, server, start_worker):
    start_worker(timeout_seconds=0.5)
    server.script = hang
    job = client.submit(chat())
    reason_of(client, "has not answered")
    waiting(client, job)
    server.script = echo
    assert text_of(client.ended(job)) == "Re: Hello"


@pytest.mark.parametrize("is_list_hung", [False, True])
def test_a_silent_server_makes_the_worker_unready_but_may_still_answer(
    client, server, start_worker, monkeypatch, is_list_hung
):
    async def slow(call):
        await until(go)
        return await echo(call)

    go, server.script = threading.Event(), slow
    start_worker(stall_seconds=600 if is_list_hung else 0.2)
    job = client.submit(chat())
    eventually(lambda: server.open)
    if is_list_hung:
        monkeypatch.setattr(availability, "LIST_TIMEOUT_SECONDS", 0.2)
        server.pages["/v1/models"] = hang
    reason_of(client, "has not answered")
    go.set()
    assert (text_of(client.ended(job)), len(server.calls)) == ("Re: Hello", 1)


def test_a_job_leaves_a_hung_server_for_its_fallback_model(client, server, start_worker):
    server.script = hang
    with ScriptedServer() as spare:
        start_worker(spare.url, name=SPARE)
        start_worker(stall_seconds=0.2)
        job = client.run(chat(model=MODEL), fallback_models=[SPARE], fallback_after=1)
    assert job["result"]["model"] == SPARE


def test_a_wrong_key_fails_no_job_and_is_never_shown(client, server, start_worker, caplog):
    server.key = "another"
    start_worker(key=KEY)
    job = client.submit(chat())
    reason_of(client, "refuses the key")
    waiting(client, job)
    assert KEY not in client.get("/v1/workers").text
    server.key = KEY
    assert text_of(client.ended(job)) == "Re: Hello"
    server.script = replying(lambda: error(400, f"Bad request with\n{KEY}"))
    assert client.run(chat())["error"]["message"] == "Bad request with [key]"
    assert "refuses the key" in caplog.text
    assert KEY not in caplog.text


def test_a_redirect_is_not_followed(client, server, worker):
    with ScriptedServer() as other:
        location = {"Location": f"{other.url}/chat/completions"}
        server.script = replying(lambda: web.Response(status=307, headers=location))
        job = client.submit(chat())
        reason_of(client, "redirects are not followed")
        waiting(client, job)
        assert other.received == []


def test_a_server_that_returns_with_another_model_gets_no_jobs(client, server, worker):
    server.models, server.script = [{"id": "other"}], replying(lambda: error(404))
    job = client.submit(chat())
    reason_of(client, "does not have the model")
    waiting(client, job)
    server.models, server.script = [{"id": "other"}, {"id": REMOTE}], echo
    assert text_of(client.ended(job)) == "Re: Hello"
    assert {call.body["model"] for call in server.received} == {REMOTE}


@pytest.mark.parametrize(
    ("listed", "fragment", "remote"),
    [(["a"], "", "a"), (["a", MODEL], "", MODEL), (["a", "b:latest"], "#b", "b")],
)
def test_the_remote_name_is_the_given_one_or_the_only_one_or_ours(
    client, server, start_worker, listed, fragment, remote
):
    server.models = [{"id": name} for name in listed]
    start_worker(server.url + fragment)
    client.run(chat())
    assert server.calls[0].body["model"] == remote


def test_a_wrong_path_is_named_as_the_cause(client, server, start_worker):
    start_worker(f"{server.url}/chat/completions", is_ready=False)
    assert "ends in /v1" in reason_of(client, "answered 404")
