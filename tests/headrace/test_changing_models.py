"""Real services whose weights change: restarts, a canary under load, and `--max-loaded`."""

import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace.options import RunOptions
from tests.support import tiny_model as tiny
from tests.support.api_client import chat, endless, text_of
from tests.support.batches import Batches, jsonl, line, numbered
from tests.support.tables import read_rows
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def fine_tune(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fine-tune")
    tiny.save_weights(folder, initializer_range=0.2)
    tiny.save_tokenizer(folder)
    return folder


@pytest.fixture
def serve(headrace, tmp_path):
    def serve(*options, **folders):
        models = (f"--model={name}={folder}" for name, folder in folders.items())
        return headrace("serve", "--port", 0, "--data-dir", tmp_path / "data", *models, *options)

    return serve


def loads_of(command):
    return re.findall(r"Serving (\S+):", command.output)


@pytest.mark.long
def test_after_a_restart_with_other_weights_a_batch_says_so_or_waits(serve, tiny_model, fine_tune):
    first = serve("--max-batch-size", 2, chat=tiny_model)
    batches = Batches((client := first.client()).openai())
    lines = numbered(30, max_tokens=300, ignore_eos=True)
    made = []
    for is_pinned in (False, True):
        made.append(batch := batches.create(lines, pin_weights=is_pinned))
        batches.wait_until(batch, lambda now: now.request_counts.completed)
        client.post(f"/v1/batches/{batch.id}", json={"paused": True})
    old = client.get("/v1/models/chat").json()
    assert (old["source"], old["revision"]) == (str(tiny_model), None)
    first.stop()

    second = serve(chat=fine_tune)
    batches = Batches((client := second.client()).openai())
    new = client.get("/v1/workers").json()["data"][0]["fingerprint"]
    for batch in made:
        client.post(f"/v1/batches/{batch.id}", json={"paused": False})
    mixed = batches.ended(made[0])
    assert [each["fingerprint"] for each in mixed.fingerprints] == [old["fingerprint"], new]
    assert batches.now(made[1]).wait_reason["code"] == "pinned"
    second.stop()

    batches = Batches(serve(chat=tiny_model).client().openai())
    output, _ = batches.files(batches.ended(made[1]))
    answered_by = {each["response"]["body"]["system_fingerprint"] for each in output}
    assert (len(output), answered_by) == (30, {old["fingerprint"]})


@pytest.mark.long
def test_a_canary_goes_to_100_percent_and_the_old_model_is_retired_under_load(
    serve, tiny_model, fine_tune
):
    server = serve(old=tiny_model, new=fine_tune)
    client, jobs, done = server.client(), [], threading.Event()

    def submit():
        while not done.wait(0.005):
            jobs.append(client.submit(chat(model="chat", max_tokens=3)))

    def route(**shares):
        request = {"name": "chat", "shares": shares}
        client.post("/v1/routes", json=request).raise_for_status()

    def after_more_jobs(count):
        wanted = len(jobs) + count
        eventually(lambda: len(jobs) >= wanted or load.done())

    route(old=95, new=5)
    batches = Batches(client.openai())
    batch = batches.create(numbered(150, max_tokens=3), model="old")
    client.post(f"/v1/batches/{batch.id}", json={"paused": True})
    with ThreadPoolExecutor(1) as thread:
        load = thread.submit(submit)
        try:
            for shares in ({"old": 50, "new": 50}, {"new": 100}):
                after_more_jobs(30)
                route(**shares)
            assert client.delete("/v1/models/old").json()["error"]["code"] == "model_has_work"
            client.delete("/v1/models/old", params={"move_to": "new"}).raise_for_status()
            after_more_jobs(30)
        finally:
            done.set()
        load.result()
    client.post(f"/v1/batches/{batch.id}", json={"paused": False})
    ended = [client.ended(job) for job in jobs]
    assert {job["status"] for job in ended} == {"completed"}
    assert {(job["model"], job["result"]["model"]) for job in ended} == {("old",) * 2, ("new",) * 2}
    assert len({(job["model"], job["fingerprint"], text_of(job)) for job in ended}) == 2
    assert (batches.ended(batch).request_counts.completed, batches.now(batch).model) == (150, "new")
    eventually(lambda: len(server.engines()) == 1)
    assert [worker["model"] for worker in client.get("/v1/workers").json()["data"]] == ["new"]
    assert client.is_ready()


def test_run_loads_each_model_once_and_a_model_that_fails_holds_up_no_other(
    headrace, tiny_model, fine_tune, tmp_path
):
    (broken := shutil.copytree(tiny_model, tmp_path / "broken")).joinpath("config.json").unlink()
    names = ["broken", "a", "b"] * 8
    lines = [line(n, "Hello", model=name, max_tokens=8) for n, name in enumerate(names)]
    (file := tmp_path / "in.jsonl").write_bytes(jsonl(lines))
    models = f"--model=a={tiny_model}", f"--model=broken={broken}", f"--model=b={fine_tune}"
    arguments = "run", file, "--output", tmp_path / "out.jsonl", "--max-loaded", 1, *models
    first = headrace(*arguments)
    assert first.wait() == 2
    assert loads_of(first) == ["a", "b"]
    assert "config.json" in first.output.splitlines()[-1]

    shutil.copy(tiny_model / "config.json", broken)
    second = headrace(*arguments)
    assert second.wait() == 0
    assert loads_of(second) in (["broken"], ["a", "broken"])  # The first model loads at the start.
    assert "Several models answered: a (fp_" in second.output
    bodies = [item["response"]["body"] for item in read_rows(tmp_path / "out.jsonl")]
    assert [body["model"] for body in bodies] == names
    texts = {body["model"]: body["choices"][0]["message"]["content"] for body in bodies}
    assert texts["a"] == texts["broken"] != texts["b"]


@pytest.mark.long
@pytest.mark.stacks("redis")
def test_a_worker_swaps_for_an_urgent_job_and_resumes_the_answer_that_it_interrupted(
    headrace, database_url, broker, tiny_model, fine_tune
):
    env = {"HEADRACE_DATABASE_URL": database_url, "HEADRACE_BROKER_URL": broker.url}
    headrace("tasks", env=env)
    client = headrace("api", "--port", 0, env=env).client()
    options = "--max-loaded", 1, "--checkpoint-seconds", 0.2
    worker = headrace(
        "worker", *options, env=env | {"HEADRACE_MODEL": f"a={tiny_model} b={fine_tune}"}
    )
    eventually(lambda: len(client.get("/v1/models").json()["data"]) == 2)
    assert client.get("/v1/models/b").json()["wait_reason"]["code"] == "not_loaded"
    slow = client.started(client.submit(endless(model="a"), priority="low"))
    urgent, most_engines = client.submit(chat(model="b", max_tokens=3), priority="high"), 0
    while not client.job(urgent, wait=0.05)["finished_at"]:
        most_engines = max(most_engines, len(worker.engines()))
    assert (client.job(urgent)["status"], client.job(slow)["status"]) == ("completed", "queued")
    assert client.started(slow)["attempts"] == 1
    assert (loads_of(worker), most_engines) == (["a", "b", "a"], 1)


@pytest.mark.long
def test_run_and_map_warn_when_they_resume_with_other_weights(
    headrace, tiny_model, fine_tune, tmp_path
):
    (link := tmp_path / "current").symlink_to(tiny_model)
    (file := tmp_path / "in.jsonl").write_bytes(
        jsonl([line("a", max_tokens=2, ignore_eos=True), line("b", choice=["x"])])
    )
    (table := tmp_path / "in.csv").write_text(f"text\nShort\n{'Long ' * 50}\n")
    run = "run", file, "--output", tmp_path / "out.jsonl", "--model", f"chat={link}"
    label = "map", table, "--prompt", "{text}", "--choices", "a,b", "--model", f"chat={link}"
    label += "--output", tmp_path / "out.csv"
    for command, status in ((headrace(*run), 0), (headrace(*label, "--max-context", 200), 1)):
        assert command.wait() == status
        assert "Warning" not in command.output
    link.unlink()
    link.symlink_to(fine_tune)
    for command in (headrace(*run, "--retry-max-tokens", 4), headrace(*label)):
        assert command.wait() == 0
        assert "Warning: the answers come from different weights" in command.output


@pytest.mark.parametrize(
    ("variable", "models"),
    [("chat=/my  models/v1", ["chat=/my  models/v1"]), ("a=x b=y", ["a=x", "b=y"])],
)
def test_the_model_variable_may_still_be_one_folder_with_spaces(monkeypatch, variable, models):
    monkeypatch.setenv("HEADRACE_MODEL", variable)
    assert RunOptions(model=variable.split()).models == models


@pytest.mark.long
def test_run_finds_a_misspelt_or_missing_model_before_any_line_runs(headrace, tiny_model, tmp_path):
    lines = [line("a", model=str(tiny_model)), line("b", model=f"{tiny_model}x"), line("c")]
    (file := tmp_path / "in.jsonl").write_bytes(jsonl(lines))
    check = headrace("run", file, "--check", "--max-loaded", 1)
    assert (check.wait(), "in.jsonl:3: body.model is required" in check.output) == (1, True)
    run = headrace("run", file, "--output", tmp_path / "out.jsonl", "--max-loaded", 1)
    assert (run.wait(), loads_of(run), list(tmp_path.iterdir())) == (2, [], [file])
    assert f"{tiny_model}x is not a folder" in run.output
