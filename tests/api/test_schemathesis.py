"""Valid and invalid requests for every route, generated from the OpenAPI document.

No worker runs here. test_fuzzed_jobs.py sends fuzzed bodies to real workers.
"""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error

from jobs.webhooks.sender import Reply
from tests.support.api_client import chat
from tests.support.batches import numbered

BACKGROUND = {"input": "Hello", "background": True}
UPLOAD = {"purpose": "batch", "filename": "in.jsonl", "bytes": 0}


class StubSender:
    """A webhook sender that sends nothing, because a generated URL could name a real host."""

    def __init__(self, sender):
        self.guard = sender.guard

    def send(self, *_):
        return Reply(error="This test sends nothing.")


@pytest.fixture
def sender(sender):
    return StubSender(sender)


# `make test` runs this test on the "redis" stack for the sake of its PostgreSQL database, which
# rejects values that SQLite accepts, such as NUL.
@pytest.mark.stacks("redis", long=["embedded"])
def test_no_request_gets_a_5xx(app, client, batches, queue, service, request, monkeypatch):
    def create_and_cancel(tenant, *arguments, submit=service.submitter.submit):
        """Cancel each new job. Otherwise a synchronous request would wait for an absent worker."""
        job, body = submit(tenant, *arguments)
        return service.jobs.cancel(tenant, job.id), body

    monkeypatch.setattr(service.submitter, "submit", create_and_cancel)
    batch = batches.create(numbered(2))
    queue.step_batches()
    queue.answer(2)  # The batch must end, or a long poll on it would block.
    hook = {"name": "n", "url": "http://127.0.0.1:9/", "event_types": ["job.cancelled"]}
    existing_ids = {
        "endpoint_id": client.post("/v1/webhook_endpoints", json=hook).json()["id"],
        "job_id": client.cancel(client.submit(chat()))["id"],
        "delivery_id": client.get("/v1/webhook_deliveries").json()["first_id"],
        "response_id": client.post("/v1/responses", json=BACKGROUND).json()["id"],
        "upload_id": client.post("/v1/uploads", json=UPLOAD).json()["id"],
        "batch_id": batch.id,
        "file_id": batch.input_file_id,
    }
    schema, statuses = schemathesis.openapi.from_dict(app.openapi()), set()
    operations = [result.ok() for result in schema.get_all_operations()]

    for operation in sorted(operations, key=lambda operation: operation.method == "delete"):

        @settings(
            max_examples=request.config.getoption("fuzz_examples"),
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(
            case=st.one_of(operation.as_strategy(mode) for mode in schemathesis.GenerationMode),
            exists=st.booleans(),
        )
        def attempt(case, exists):
            if exists and case.path_parameters:
                case.path_parameters = {
                    k: existing_ids.get(k, v) for k, v in case.path_parameters.items()
                }
            response = case.call(base_url=str(client.base_url))
            case.validate_response(response, checks=[not_a_server_error])
            statuses.add(response.status_code)

        attempt()
    assert {200, 400, 404} <= statuses
