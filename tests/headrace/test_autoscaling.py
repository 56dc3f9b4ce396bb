"""Starts and stops real workers as `desired_workers` says, as KEDA would."""

import pytest

from tests.support.api_client import chat, text_of
from tests.support.waiting import eventually


@pytest.mark.long
@pytest.mark.stacks("redis")
def test_workers_follow_the_signal_from_none_to_two_and_back(
    database_url, broker, headrace, tiny_model
):
    env = {"HEADRACE_DATABASE_URL": database_url, "HEADRACE_BROKER_URL": broker.url}
    env |= {"HEADRACE_MODEL": f"tiny={tiny_model}", "HEADRACE_LEASE_SECONDS": "3"}
    scaling = "--max-workers", 2, "--cold-start-seconds", 0, "--scale-down-seconds", 3
    headrace("tasks", *scaling, "--latency-target", "normal=1", env=env)
    client = headrace("api", "--port", 0, env=env).client()
    workers, sizes = [], [0]

    def follow_the_signal():
        models = client.get("/v1/queues").json()["models"]
        desired = models[0]["desired_workers"] if models else 0
        while len(workers) < desired:
            workers.append(headrace("worker", "--max-batch-size", 1, env=env))
        while len(workers) > desired:
            assert workers.pop().stop() == 0
        if desired != sizes[-1]:
            sizes.append(desired)
        return models and models[0]

    assert eventually(follow_the_signal)["desired_workers"] == 0
    body = chat(max_tokens=400, ignore_eos=True)
    jobs = [client.submit(body) for _ in range(10)]
    # These jobs are too many for one worker, and are cancelled once a second worker is busy.
    surplus = [client.submit(body | {"max_tokens": 4000}) for _ in range(200)]
    # Wait for the two workers separately, so that each gets a full timeout in which to start.
    eventually(lambda: follow_the_signal()["workers"])
    eventually(lambda: follow_the_signal()["workers"] == 2)
    eventually(lambda: all(w["running"] for w in client.get("/v1/workers").json()["data"]))
    for job in surplus:
        client.cancel(job)
    eventually(lambda: follow_the_signal()["workers"] == 0)
    assert (sizes[:3], sizes[-1]) == ([0, 1, 2], 0)
    assert len({text_of(client.job(job)) for job in jobs}) == 1
