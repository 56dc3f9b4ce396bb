"""What becomes of running jobs when their worker or its engine goes down."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psycopg
import pytest

from jobs.model.attempt import Checkpoint
from tests.support.api_client import chat, endless, text_of
from tests.support.tiny_model import save_tokenizer, save_weights
from tests.support.waiting import eventually

GREEDY = chat(max_tokens=100, ignore_eos=True)
SAMPLED = GREEDY | {"temperature": 1, "seed": 5, "frequency_penalty": 0.5, "stop": "never"}


@pytest.fixture
def serve(headrace, tiny_model, tmp_path, faults):
    options = ("--port", 0, "--model", tiny_model, "--data-dir", tmp_path, "--dtype", "float32")
    return lambda *more: headrace("serve", *options, *more, env=faults.env)


def answer(job):
    return text_of(job), job["result"]["usage"]["completion_tokens"]


@pytest.mark.stacks(long=["redis"])
def test_another_worker_resumes_from_the_checkpoint(
    headrace, database_url, broker, tiny_model, faults
):
    env = faults.env | {"HEADRACE_DATABASE_URL": database_url, "HEADRACE_BROKER_URL": broker.url}
    worker = ("worker", "--model", f"tiny={tiny_model}", "--dtype", "float32")
    first = headrace(*worker, "--lease-seconds", 3, "--checkpoint-seconds", 0.1, env=env)
    headrace("tasks", env=env)
    client = headrace("api", "--port", 0, "--model", "tiny", env=env).client()
    undisturbed = client.run(GREEDY)

    faults.hang.write_text("40")
    job = client.submit(GREEDY)
    with psycopg.connect(database_url, autocommit=True) as connection:

        def checkpoints():
            rows = connection.execute("SELECT checkpoint FROM jobs WHERE checkpoint IS NOT NULL")
            return [len(Checkpoint.read(json.loads(text)).progress[0].tokens) for (text,) in rows]

        eventually(lambda: checkpoints() == [40])
        first.kill_with_engine()
        faults.hang.unlink()
        headrace(*worker, env=env)
        job = client.ended(job)
        assert checkpoints() == []
    assert (answer(job), job["attempts"]) == (answer(undisturbed), 2)
    assert faults.num_generated() == 2 * 100
    assert job["result"]["system_fingerprint"] == undisturbed["result"]["system_fingerprint"]


@pytest.mark.long
def test_a_hung_engine_is_replaced_and_a_seeded_answer_is_unchanged(serve, faults):
    server = serve("--stall-seconds", 3, "--lease-seconds", 2)
    client = server.client()
    undisturbed = client.run(SAMPLED)
    faults.hang.write_text("40")
    job = client.submit(SAMPLED)
    server.wait_for("(?s)--stall-seconds.*The engine ended")
    faults.hang.unlink()
    job = client.ended(job)
    assert (answer(job), job["attempts"]) == (answer(undisturbed), 2)
    assert faults.num_generated() == 2 * 100


@pytest.mark.long
def test_sigterm_lets_jobs_finish_and_hands_back_the_rest_without_using_an_attempt(serve, faults):
    server = serve("--grace-seconds", 600, "--max-batch-size", 1)
    client = server.client()
    faults.hang.write_text("40")
    finishing, waiting = client.started(client.submit(GREEDY)), client.submit(GREEDY)
    server.process.terminate()
    server.wait_for("Giving 1 jobs 600 seconds")
    faults.hang.unlink()
    assert (server.wait(), faults.num_generated()) == (0, 100)  # The waiting job never started.

    faults.hang.write_text("40")
    server = serve("--grace-seconds", 1, "--checkpoint-seconds", 600)
    finished = server.client().job(finishing)
    eventually(lambda: faults.num_generated() == 140)
    assert server.stop() == 0
    faults.hang.unlink()

    job = serve().client().ended(waiting)
    assert (answer(job), job["attempts"]) == (answer(finished), 1)
    assert faults.num_generated() == 2 * 100


@pytest.mark.long
def test_a_job_that_kills_its_engine_fails_and_its_neighbours_complete(serve, faults):
    server = serve()
    client = server.client()
    faults.hang.write_text("40")
    neighbours = [client.started(client.submit(GREEDY)) for _ in range(3)]
    poison = client.started(client.submit(endless(content="a private matter", seed=666)))
    faults.hang.unlink()
    neighbours.append(client.submit(GREEDY))

    poison = client.ended(poison)
    assert (poison["status"], poison["error"]["code"]) == ("failed", "engine_crashed")
    assert len({answer(client.ended(job)) for job in neighbours}) == 1
    assert server.output.count("The engine ended") == 5
    assert "private" not in server.output


class SlowHub(BaseHTTPRequestHandler):
    """Serves `server.commits[commit][repository]`, a folder. Each branch is at `server.head`."""

    def do_HEAD(self):
        commits, path = self.server.commits, self.path.partition("?")[0]
        commit = next((commit for commit in commits if commit in path), self.server.head)
        folder = next(folder for name, folder in commits[commit].items() if f"/{name}/" in path)
        if "/revision/" in path:
            body = json.dumps({"id": "a/b", "sha": commit}).encode()
        elif "/tree/" in path:
            sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
            tree = [{"type": "file", "path": f, "oid": commit, "size": sizes[f]} for f in sizes]
            body = json.dumps(tree).encode()
        else:
            body = (folder / path.rpartition("/")[2]).read_bytes()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()
        for start in range(0, len(body), 2**20):
            time.sleep(0.1 if start else 0)
            self.wfile.write(body[start : start + 2**20])


@pytest.mark.long
def test_a_slow_download_goes_on_and_a_restarted_engine_ignores_a_moved_branch(
    headrace, tiny_model, tmp_path
):
    # The model's 100 MiB take ten seconds to download.
    save_weights(large := tmp_path / "large", intermediate_size=44_800)
    save_tokenizer(large)
    with ThreadingHTTPServer(("127.0.0.1", 0), SlowHub) as hub:
        # At the later commit, the draft model is too large to be accepted.
        hub.commits = {
            "a" * 40: {"model": large, "draft": tiny_model},
            "b" * 40: {"model": tiny_model, "draft": large},
        }
        hub.head = "a" * 40
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
        options = ("--port", 0, "--data-dir", tmp_path / "data", "--stall-seconds", 6)
        models = ("--model", "a/model", "--draft-model", "a/draft")
        server = headrace("serve", *options, *models, env=env | {"HF_HOME": str(tmp_path / "hub")})
        client = server.client()
        before = client.run(chat(max_tokens=4))
        hub.head = "b" * 40
        server.engine().kill()
        server.wait_for("(?s)The engine ended.*Serving")
        after = client.run(chat(max_tokens=4))
        hub.shutdown()
    assert after["result"]["system_fingerprint"] == before["result"]["system_fingerprint"]
    assert "no progress" not in server.output
