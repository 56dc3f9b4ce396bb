"""`previous_response_id` continues only what the caller may read, and only within the limits."""

import pytest

from jobs.model.attempt import Outcome
from jobs.model.limits import Limits
from jobs.model.responses_api import ENDPOINT, message_item, response_id
from tests.support.api_client import chat

pytestmark = pytest.mark.stacks("embedded", long=["redis"])


@pytest.fixture
def limits():
    return Limits(max_request_bytes=2000)


@pytest.fixture
def answered(queue):
    """Give the test a function that stores a finished response, and returns its id."""

    def store(tenant="default", text="Hi"):
        job_id = queue.submit(tenant, endpoint=ENDPOINT, body={"input": "Hello"})
        (claim,) = (worker := queue.add_worker()).claim([job_id])
        output = [message_item(job_id, "completed", text)]
        worker.finish([Outcome(claim.attempt, {"status": "completed", "output": output})])
        return response_id(job_id)

    return store


def continue_from(client, previous, **headers):
    body = {"input": "And?", "previous_response_id": previous}
    return client.post_job(body, headers, endpoint=ENDPOINT)


def test_only_a_finished_response_of_the_same_tenant_is_continued(client, queue, answered):
    waiting = response_id(queue.submit(endpoint=ENDPOINT, body={"input": "Hello"}))
    a_chat = response_id(queue.submit(body=chat()))
    for previous, code in {
        answered("another"): "previous_response_not_found",
        a_chat: "previous_response_not_found",
        "resp_\0": "previous_response_not_found",
        waiting: "invalid_value",
        answered(text="x" * 2000): "request_too_large",
    }.items():
        error = continue_from(client, previous).json()["error"]
        assert (error["code"], error["param"]) == (code, "body.previous_response_id")


def test_sending_a_stored_request_again_does_not_repeat_its_history(client, answered):
    job = continue_from(client, answered()).json()
    request = client.get(f"/v1/jobs/{job['id']}/request").json()
    again = client.post("/v1/jobs", json=request).json()
    items = client.get(f"/v1/responses/{response_id(again['id'])}/input_items").json()["data"]
    assert [item["content"][0]["text"] for item in items] == ["And?", "Hi", "Hello"]


def test_a_repeated_key_finds_its_job_after_the_earlier_response_is_erased(client, answered):
    key, previous = {"Idempotency-Key": "once"}, answered()
    job = continue_from(client, previous, **key).json()
    client.delete(f"/v1/responses/{previous}").raise_for_status()
    assert continue_from(client, previous, **key).json()["id"] == job["id"]


def test_an_invalid_line_of_a_batch_is_not_a_response(client, batches, queue):
    batch = batches.create([{"custom_id": "a", "body": {"inptu": "Hello"}}], endpoint=ENDPOINT)
    queue.step_batches()
    (job,) = client.get("/v1/jobs", params={"batch_id": batch.id}).json()["data"]
    for method, path in ("GET", ""), ("GET", "/input_items"), ("POST", "/cancel"), ("DELETE", ""):
        reply = client.request(method, f"/v1/responses/{response_id(job['id'])}{path}")
        assert (reply.status_code, reply.json()["error"]["code"]) == (404, "response_not_found")
