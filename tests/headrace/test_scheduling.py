"""End-to-end tests of priorities, multiple models, the response cache and tenant quotas."""

import json

import pytest

from tests.support.api_client import chat, endless, text_of
from tests.support.commands import Command
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def server(tiny_model, folder):
    models = ("--model", f"main={tiny_model}", "--model", f"spare={tiny_model}")
    options = ("--max-batch-size", 1, "--max-wait-ms", 20, "--lease-seconds", 5)
    with Command("serve", "--port", 0, "--data-dir", folder, *models, *options) as server:
        yield server


@pytest.fixture
def client(server):
    client = server.client()
    yield client
    for job in client.get("/v1/jobs").json()["data"]:
        client.cancel(job)


@pytest.mark.long
def test_a_high_job_runs_on_a_full_worker_and_the_low_one_loses_nothing(client):
    body = chat(model="main", max_tokens=3000, ignore_eos=True)
    undisturbed = client.run(body, priority="low")
    blocker = client.started(client.submit(endless(model="main"), priority="low"))
    assert text_of(client.run(body, priority="high")) == text_of(undisturbed)
    assert (client.job(blocker)["status"], client.job(blocker)["attempts"]) == ("in_progress", 1)
    assert eventually(lambda: client.job(blocker)["estimated_finish_at"]) > blocker["started_at"]


def test_two_models_are_served_side_by_side(client):
    for name in ("main", "spare"):
        assert client.run(chat(model=name, max_tokens=2))["result"]["model"] == name


def test_the_result_names_the_model_that_answered(client):
    client.started(client.submit(endless(model="main")))
    job = client.run(
        chat(model="main", max_tokens=2), fallback_models=["spare"], fallback_after=0.1
    )
    assert (job["model"], job["result"]["model"]) == ("spare", "spare")


def test_a_cached_answer_has_its_own_id(client):
    first, second = (client.run(chat(model="main", max_tokens=9), cache=True) for _ in range(2))
    assert (text_of(second), second["result"]["cached"]) == (text_of(first), True)
    assert second["result"]["id"] == f"chatcmpl-{second['id'].removeprefix('job_')}"


@pytest.mark.long
def test_a_changed_tenant_quota_applies_to_the_running_service(client, headrace, folder):
    def set_quota(*options):
        command = headrace("tenants", "set", "default", "--data-dir", folder, *options)
        return command.wait(), command.output

    client.started(client.submit(endless(model="main")))
    status, output = set_quota("--reserved-slots", 2, "--max-priority", "normal", "--weight", 3)
    assert status == 0
    assert "Warning: 2 slots are reserved, and the workers of main have 1" in output
    assert client.post_job(chat(model="main"), priority="high").status_code == 403
    assert client.run(chat(model="main", max_tokens=2), priority="low")["status"] == "completed"

    assert set_quota("--weight", "nan")[0] != 0
    _, output = set_quota("--reserved-slots", 0, "--max-priority", "high", "--max-running", 0)
    assert json.loads(output) == {
        "name": "default",
        "weight": 3,
        "max_running": None,
        "reserved_slots": 0,
        "requests_per_minute": None,
        "max_priority": "high",
    }
