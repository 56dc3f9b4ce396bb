"""Tests of a cluster of real `api`, `tasks` and `worker` processes, with each shared broker."""

from pathlib import Path
from types import SimpleNamespace

import psycopg
import pytest

from tests.support.api_client import chat, endless, text_of
from tests.support.servers import BROKERS, PostgreSQL
from tests.support.waiting import eventually

SLOTS = 2


@pytest.fixture
def cluster(stack, headrace, tiny_model):
    """Start a cluster with no workers, on its own database and broker that the test may stop."""
    with PostgreSQL() as postgresql, BROKERS[stack]() as broker:
        env = {
            "HEADRACE_DATABASE_URL": postgresql.url(),
            "HEADRACE_BROKER_URL": broker.url,
            "HEADRACE_LEASE_SECONDS": "5",
        }

        def add_workers(count):
            options = ("--model", f"tiny={tiny_model}", "--max-batch-size", SLOTS)
            workers = [headrace("worker", *options, env=env) for _ in range(count)]
            for worker in workers:
                worker.wait_for("Serving tiny")
            return workers

        assert headrace("migrate", env=env).wait() == 0
        api = headrace("api", "--port", 0, "--model", "tiny", env=env)
        for _ in range(2):
            headrace("tasks", env=env)
        yield SimpleNamespace(
            postgresql=postgresql,
            broker=broker,
            api=api,
            client=api.client(),
            add_workers=add_workers,
        )


@pytest.mark.stacks(long=["redis", "rabbitmq"])
def test_two_workers_share_the_work_and_every_job_outlives_one_of_them(cluster):
    client, body = cluster.client, chat(max_tokens=3000, ignore_eos=True)
    early = client.submit(chat(max_tokens=5))  # No worker is running yet.
    workers = cluster.add_workers(2)
    assert client.ended(early)["status"] == "completed"

    jobs = [client.submit(body) for _ in range(4 * SLOTS)]
    with psycopg.connect(cluster.postgresql.url(), autocommit=True) as connection:
        busy = "SELECT count(DISTINCT worker_id) FROM jobs WHERE status = 'in_progress'"
        eventually(lambda: connection.execute(busy).fetchone() == (2,))
    workers[0].kill()

    jobs = [client.ended(job) for job in jobs]
    assert len({text_of(job) for job in jobs}) == 1
    assert {job["attempts"] for job in jobs} == {1, 2}
    assert "torch" not in Path(f"/proc/{cluster.api.process.pid}/maps").read_text()

    blockers = [client.started(client.submit(endless())) for _ in range(SLOTS)]
    behind = client.submit(chat(max_tokens=5))
    client.cancel(blockers[0])
    assert client.ended(behind)["status"] == "completed"
    assert workers[1].stop() == 0
    assert client.job(blockers[1])["status"] == "queued"  # The worker handed the job back.


@pytest.mark.stacks(long=["redis", "rabbitmq"])
def test_work_goes_on_after_the_broker_and_the_database_come_back(cluster):
    client = cluster.client
    (worker,) = cluster.add_workers(1)
    blockers = [client.started(client.submit(endless())) for _ in range(SLOTS)]
    published = client.submit(chat(max_tokens=5))

    cluster.broker.stop()
    accepted_meanwhile = client.submit(chat(max_tokens=5))
    for blocker in blockers:
        # The broker is down, so the worker must learn of the cancellation from the database.
        client.cancel(blocker)
    cluster.broker.start()
    assert text_of(client.ended(published)) == text_of(client.ended(accepted_meanwhile))

    running = client.started(client.submit(chat(max_tokens=3000, ignore_eos=True)))
    cluster.postgresql.stop()
    refused = client.post_job(chat())
    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "2")
    assert (client.get("/healthz").status_code, client.get("/readyz").status_code) == (200, 503)
    worker.wait_for("Storing results is waiting")
    cluster.postgresql.start()
    assert client.ended(running)["attempts"] == 1
    assert client.run(chat(max_tokens=5))["status"] == "completed"
