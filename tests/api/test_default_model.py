"""Which model answers a request that names none."""

import pytest

from jobs.model.catalog import ModelKind
from jobs.queue.fleet import WorkerStatus
from tests.support.api_client import chat
from tests.support.batches import CHAT, numbered
from tests.support.queue import MODEL

EMBEDDINGS = "/v1/embeddings"
BODIES = {CHAT: chat(), "/v1/responses": {"input": "a"}, EMBEDDINGS: {"input": "a"}}
GENERATOR = WorkerStatus(MODEL, 1, kind=ModelKind.GENERATOR)
EMBEDDER = WorkerStatus("vectors", 1, kind=ModelKind.EMBEDDER)
UPSTREAM = WorkerStatus("remote", 1, is_upstream=True)


def serve(queue, *statuses):
    for status in statuses:
        queue.fleet.heartbeat(f"worker_{status.model}", status, 600)


def chosen_models(client):
    """Return the model that gets each endpoint's job, or None where the job is refused."""
    answers = [client.post_job(body, endpoint=endpoint).json() for endpoint, body in BODIES.items()]
    assert {a["error"]["code"] for a in answers if a["error"]} <= {"missing_required_parameter"}
    return [answer.get("model") for answer in answers]


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        ([GENERATOR, EMBEDDER], [MODEL, MODEL, "vectors"]),
        ([GENERATOR, GENERATOR._replace(model="large"), EMBEDDER], [None, None, "vectors"]),
        ([GENERATOR, UPSTREAM], [None, None, "remote"]),
        ([EMBEDDER, UPSTREAM], ["remote", "remote", None]),
        ([GENERATOR], [MODEL] * 3),
    ],
)
def test_a_job_goes_to_the_only_model_that_can_answer_it(client, queue, statuses, expected):
    serve(queue, *statuses)
    assert chosen_models(client) == expected


@pytest.mark.stacks("embedded", "redis")
def test_a_models_kind_outlasts_its_workers_but_not_a_change_of_model(client, queue):
    serve(queue, GENERATOR, EMBEDDER)
    queue.fleet.leave("worker_vectors")
    assert chosen_models(client) == [MODEL, MODEL, "vectors"]
    serve(queue, UPSTREAM._replace(model="vectors"))
    assert chosen_models(client) == [None, None, "vectors"]
    queue.fleet.reset(keep_models=[MODEL, "vectors"])
    assert f"before {MODEL} has loaded" in client.post_job(chat()).json()["error"]["message"]


def test_the_model_that_generates_text_tokenizes_unless_it_is_upstream(client, queue, service):
    serve(queue, EMBEDDER)
    assert service.catalog().default_for("/tokenize") == "vectors"
    serve(queue, GENERATOR)
    assert service.catalog().default_for("/detokenize") == MODEL
    serve(queue, UPSTREAM)
    refusal = client.post("/tokenize", json={"model": "remote", "prompt": "a"})
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (400, "unsupported_endpoint")


def test_a_batchs_lines_go_to_the_only_model_that_can_answer_them(batches, queue):
    serve(queue, GENERATOR, EMBEDDER)
    texts = [{"custom_id": 1, "body": BODIES[EMBEDDINGS]}]
    created = batches.create(numbered(1)), batches.create(texts, endpoint=EMBEDDINGS)
    queue.step_batches()
    assert [batches.now(batch).model for batch in created] == [MODEL, "vectors"]
