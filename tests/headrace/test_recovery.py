"""What becomes of running jobs when their worker or its engine goes down."""

import json

import psycopg
import pytest

from jobs.model.attempt import Checkpoint
from tests.support.api_client import chat, endless, text_of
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
