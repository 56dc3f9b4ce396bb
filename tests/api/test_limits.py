"""Tests of the limits on waiting jobs and on HTTP header size."""

import socket

import pytest

from jobs.model.limits import Limits
from jobs.queue import admission
from tests.support.api_client import chat
from tests.support.batches import numbered


@pytest.fixture
def limits():
    return Limits(max_waiting_jobs=3)


def test_a_tenant_may_have_only_so_many_jobs_waiting(client, batches, queue):
    queue.clock.stop()
    batches.create(numbered(5))
    queue.step_batches()
    for _ in range(5):
        queue.submit(tenant="other")
    for _ in range(5):
        client.cancel(client.submit(chat()))

    first = client.submit(chat(), headers={"Idempotency-Key": "k"})
    *accepted, refused = (client.post_job(chat()) for _ in range(3))
    assert [response.status_code for response in (*accepted, refused)] == [202, 202, 429]
    assert "--max-waiting-jobs" in refused.json()["error"]["message"]
    assert (refused.headers["Retry-After"], refused.headers.get("x-should-retry")) == ("10", None)
    assert client.submit(chat(), headers={"Idempotency-Key": "k"})["id"] == first["id"]


def test_jobs_added_or_ended_elsewhere_affect_the_limit_at_the_next_recount(client, queue):
    queue.clock.seconds_per_reading = admission.RECOUNT_SECONDS
    first = client.submit(chat())
    for _ in range(2):
        queue.submit()
    assert client.post_job(chat()).status_code == 429
    client.cancel(first)
    assert client.post_job(chat()).status_code == 202


@pytest.mark.stacks("embedded")
@pytest.mark.parametrize(
    "start",
    [
        b"GET /",
        b"GET /healthz HTTP/1.1\r\nName: ",
        b"POST /v1/jobs HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nTrailer: ",
    ],
)
def test_an_endless_request_line_header_or_trailer_is_cut_off(client, start):
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60) as connection:
        connection.sendall(start)
        with pytest.raises(ConnectionError):
            connection.sendall(b"x" * 2**26)
