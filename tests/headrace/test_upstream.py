"""Real processes in front of real servers: llama.cpp's, and a second Headrace."""

import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest

from tests.support.api_client import Client, chat, endless, text_of
from tests.support.batches import Batches, ids_of, jsonl, line, numbered
from tests.support.commands import Command
from tests.support.llama_server import KEY, LlamaServer
from tests.support.servers import free_port
from tests.support.tables import read_rows
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def llama():
    with LlamaServer() as server:
        yield server


@pytest.fixture(scope="module")
def front(llama, shared_server, tmp_path_factory):
    """Start a service with two upstream models, and no engine of its own."""
    second = shared_server.client()
    options = ["--port", 0, "--data-dir", tmp_path_factory.mktemp("front")]
    options += ["--model", f"llama={llama.url}", "--upstream-key", f"llama={KEY}"]
    options += ["--model", f"headrace={second.base_url}"]
    with Command("serve", *options) as command, (client := command.client()).openai() as stock:
        yield SimpleNamespace(command=command, client=client, stock=stock, second=second)


@pytest.fixture(params=["llama", "headrace"])
def upstream(request, llama, front):
    """Return one of the two models, with ways to ask its server directly."""
    if request.param == "llama":
        return SimpleNamespace(
            model="llama",
            token="270",
            ask=lambda body: llama.request("/v1/chat/completions", body).json(),
            running=lambda: any(slot["is_processing"] for slot in llama.slots()),
            was_cut_off=lambda: llama.latest_slot()["next_token"][0]["n_remain"] > 0,
        )
    return SimpleNamespace(
        model="headrace",
        token="70",
        ask=lambda body: front.second.post("/v1/chat/completions", json=body).json(),
        running=lambda: front.second.get("/v1/jobs?status=in_progress").json()["data"],
        was_cut_off=lambda: front.second.get("/v1/jobs").json()["data"][0]["status"] == "cancelled",
    )


def content_of(completion):
    return completion["choices"][0]["message"]["content"]


def test_a_batch_gets_the_servers_own_answers_and_errors(front, upstream):
    # One token is forced, so that the order of arithmetic in a batch cannot change an answer.
    good = [line(f"n{n}", max_tokens=n, logit_bias={upstream.token: 100}) for n in range(1, 13)]
    batches = Batches(front.stock)
    batch = batches.create([*good, line("long", "word " * 40_000)], model=upstream.model)
    assert batches.ended(batch).usage.output_tokens == sum(range(1, 13))
    output, (failed,) = batches.files(batch)
    answers = {item["custom_id"]: content_of(item["response"]["body"]) for item in output}
    assert answers == {item["custom_id"]: content_of(upstream.ask(item["body"])) for item in good}
    assert len(set(answers.values())) == 12
    assert "context" in failed["response"]["body"]["error"]["message"]


def test_a_stream_matches_its_stored_result(front, upstream):
    stream = front.stock.chat.completions.create(
        **chat(model=upstream.model, max_tokens=20),
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    )
    *pieces, last = stream
    job = front.client.job({"id": stream.response.headers["X-Request-Id"]})
    assert "".join(piece.choices[0].delta.content or "" for piece in pieces) == text_of(job) != ""
    assert (pieces[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("length", 20)


def test_responses_work_over_chat(front, upstream):
    request = {"input": "Hi", "max_output_tokens": 20, "extra_body": {"ignore_eos": True}}
    stream = front.stock.responses.create(model=upstream.model, stream=True, **request)
    *events, last = stream
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == last.response.output_text != ""
    assert (last.type, last.response.usage.output_tokens) == ("response.incomplete", 20)


@pytest.mark.parametrize("stream", [False, pytest.param(True, marks=pytest.mark.long)])
def test_cancel_frees_the_servers_slot(front, upstream, stream):
    job = front.client.submit(endless(model=upstream.model, stream=stream))
    eventually(upstream.running)
    assert front.client.cancel(job)["status"] == "cancelled"
    # Some releases of llama.cpp look for closed requests only after a second with no other call.
    eventually(lambda: not upstream.running(), pause=1.5)
    assert upstream.was_cut_off()


def test_llama_servers_own_parameters_and_fields_pass_through(front):
    job = front.client.run(chat(model="llama", grammar='root ::= "river"'))
    assert (text_of(job), "timings" in job["result"]) == ("river", True)
    with pytest.raises(openai.BadRequestError, match="--embeddings"):
        front.stock.embeddings.create(model="llama", input="a")


def test_no_model_library_is_loaded(front):
    libraries = Path(f"/proc/{front.command.process.pid}/maps").read_text()
    assert "pydantic_core" in libraries
    assert not any(f"/{name}/" in libraries for name in ("torch", "tokenizers", "numpy"))


@pytest.mark.long
@pytest.mark.stacks("redis")
def test_a_worker_with_a_wrong_key_says_so(headrace, llama, database_url, broker):
    cluster = "--database-url", database_url, "--broker-url", broker.url
    model = "--model", f"big={llama.url}", "--upstream-key", "sk-mistyped"
    worker = headrace("worker", *cluster, *model, "--health-port", port := free_port())
    worker.wait_for("refuses the key")
    reply = eventually(lambda: "key" in (r := Client(port).get("/readyz")).text and r)
    assert reply.status_code == 503
    assert "mistyped" not in worker.output + reply.text


@pytest.mark.long
def test_each_line_ends_once_though_the_server_is_killed_three_times(headrace, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    # llama.cpp has `mirostat` and Headrace does not, so `run` must not check the lines itself.
    lines = numbered(2000, max_tokens=2, ignore_eos=True, mirostat=0)
    source.write_bytes(jsonl(lines))

    def completed():
        with closing(sqlite3.connect(f"{output}.headrace/headrace.db")) as database:
            return database.execute("SELECT coalesce(max(completed), 0) FROM batches").fetchone()[0]

    with LlamaServer() as server:
        model = "--model", f"tiny={server.url}", "--upstream-key", KEY
        run = headrace("run", source, "--output", output, *model)
        for restarts in range(3):
            eventually(lambda n=restarts: run.output.count("Serving tiny") > n)
            before = completed()
            eventually(lambda before=before: completed() > before + 50, pause=0.005)
            server.kill()
            eventually(lambda n=restarts: run.output.count("cannot be reached") > n)
            server.start()
        assert run.process.wait(timeout=300) == 0
    results = read_rows(output)
    assert ids_of(results) == ids_of(lines)
    assert {item["response"]["body"]["usage"]["completion_tokens"] for item in results} == {2}


@pytest.mark.long
def test_local_and_upstream_models_mix_and_a_batch_spills(headrace, llama, tiny_model, tmp_path):
    models = "--model", f"local={tiny_model}", "--model", f"big={llama.url}", "--upstream-key", KEY
    client = headrace("serve", "--port", 0, "--data-dir", tmp_path, *models).client()
    batches = Batches(client.openai())
    lines = numbered(400, model="local", max_tokens=100, ignore_eos=True)
    batch = batches.ended(batches.create(lines, fallback_models=["big"], fallback_after=0))
    output, errors = batches.files(batch)
    assert ({item["response"]["body"]["model"] for item in output}, errors) == (
        {"local", "big"},
        [],
    )


@pytest.mark.long
def test_a_job_does_not_go_round_two_services(headrace, tmp_path):
    def serve(port, upstream_port):
        place = "--port", port, "--data-dir", tmp_path / str(port)
        return headrace("serve", *place, "--model", f"big=http://127.0.0.1:{upstream_port}/v1")

    one, other = free_port(), free_port()
    services = serve(one, other), serve(other, one)
    first, second = (service.client() for service in services)
    assert first.run(chat())["error"]["code"] == "loop_detected"
    assert [len(each.get("/v1/jobs").json()["data"]) for each in (first, second)] == [1, 1]
