"""Fuzzed request bodies, sent through the API to real workers with tiny models."""

import logging
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings

from gpu_worker.engine.options import EngineOptions
from gpu_worker.runtime.engine_process import EngineProcess
from gpu_worker.runtime.local import LocalRuntime
from gpu_worker.runtime.model_source import ModelSource
from gpu_worker.timing import WorkerTiming
from gpu_worker.worker import Worker
from jobs.messaging.broker import Broker
from tests.support.api_client import chat
from tests.support.events import events_of
from tests.support.fuzzed_bodies import BODIES
from tests.support.queue import MODEL
from tests.support.waiting import eventually

ENCODER = "encoder"
MAY_REASON = "{% if enable_thinking %}<think>{% endif %}{# </think> #}"
# A worker fails a job with one of these codes if the request is at fault.
CLIENT_ERROR_CODES = {
    *("context_length_exceeded", "result_too_large", "unsupported_parameter"),
    *("invalid_grammar", "invalid_input", "invalid_logit_bias", "invalid_prompt", "invalid_value"),
    *("invalid_stop_token_ids", "schema_mismatch", "images_not_supported"),
}


@pytest.fixture(scope="module")
def model_folders(tmp_path_factory):
    from tests.support import tiny_encoder, tiny_model

    folders = {name: tmp_path_factory.mktemp(name) for name in (MODEL, ENCODER)}
    tiny_model.save_weights(folders[MODEL])
    tiny_model.save_tokenizer(folders[MODEL], tiny_model.HERMES_TEMPLATE + MAY_REASON)
    tiny_encoder.save_encoder(folders[ENCODER])
    return folders


@pytest.fixture
def workers(queue, model_folders, in_background):
    """Start a worker for each model. The short context bounds the work of any one job."""
    workers = []
    for name, folder in model_folders.items():
        options = EngineOptions(device="cpu", max_context=512 if name == MODEL else None)
        runtime = LocalRuntime(
            EngineProcess(ModelSource(name, str(folder)), options), default_max_tokens=8
        )
        broker, timing = Broker(queue.broker.url), WorkerTiming(lease=600, grace=0)
        workers.append(Worker(runtime, queue.database, broker, queue.signals, timing))
    in_background(queue.dispatcher.run, *(worker.run for worker in workers))
    return workers


def examples_of(strategy, count):
    """Return up to `count` examples. The "seeded" Hypothesis profile fixes the seed."""
    examples = []

    @settings(max_examples=count, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(strategy)
    def collect(example):
        examples.append(example)

    collect()
    return examples


def fuzzed_requests(app, count):
    """Yield endpoints with bodies, drawn from `BODIES` and from the OpenAPI document."""
    schema = schemathesis.openapi.from_dict(app.openapi())
    for endpoint, strategy in BODIES.items():
        from_schema = schema[endpoint]["POST"].as_strategy().map(lambda case: case.body)
        model = ENCODER if endpoint == "/v1/embeddings" else MODEL
        for body in examples_of(strategy, count) + examples_of(from_schema, count // 5):
            yield endpoint, body | {"model": model}


def run_as_job(client, endpoint, body):
    response = client.post_job(body, endpoint=endpoint)
    assert response.status_code in (202, 400), response.text
    if response.is_success:
        job = client.ended(response.json())
        *_, last_event = events_of(client.get(f"/v1/jobs/{job['id']}/events"))
        assert last_event[1:] == ("job", job)


def run_synchronously(client, endpoint, body):
    response = client.post(endpoint, json=body)
    assert response.status_code in (200, 400), response.text


def all_jobs(client):
    page = {"has_more": True, "last_id": None}
    while page["has_more"]:
        after = {"after": page["last_id"]} if page["last_id"] else {}
        page = client.get("/v1/jobs", params={"limit": 100, **after}).json()
        yield from page["data"]


@pytest.mark.stacks("embedded")
@pytest.mark.parametrize("count", [40, pytest.param(500, marks=pytest.mark.long)])
def test_every_accepted_job_completes_or_fails_with_a_client_error(
    app, client, workers, count, caplog
):
    requests = list(fuzzed_requests(app, count))
    eventually(lambda: all(worker.is_ready for worker in workers))

    def send(run, request):
        try:
            run(client, *request)
        except Exception as error:
            error.add_note(f"The request was {request!a}")
            raise

    # Concurrent requests make the engine mix unrelated sampling settings in one step.
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(send, cycle((run_as_job, run_synchronously)), requests))

    completed = Counter()
    for job in all_jobs(client):
        if not job["finished_at"]:  # A background response may still be running.
            job = client.ended(job)
        request = client.get(f"/v1/jobs/{job['id']}/request").text
        assert job["status"] in ("completed", "failed"), request
        if job["status"] == "failed":
            assert job["error"]["code"] in CLIENT_ERROR_CODES, (job["error"], request)
            assert job["error"]["message"], request
        completed[job["endpoint"]] += job["status"] == "completed"
    assert all(completed[endpoint] >= count // 3 for endpoint in BODIES), completed

    # A worker logs an error whenever its engine crashes, even if the jobs succeed on a retry.
    assert [r.getMessage() for r in caplog.records if r.levelno >= logging.ERROR] == []
    assert client.run(chat(model=MODEL))["status"] == "completed"
    assert client.run({"model": ENCODER, "input": "a"}, endpoint="/v1/embeddings")["result"]
