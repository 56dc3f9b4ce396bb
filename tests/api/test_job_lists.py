"""Finding jobs, lines and batches, and running a job again."""

import json

import pytest

from jobs.model.attempt import Outcome
from jobs.model.job import Tier
from jobs.model.preview import preview_of
from tests.support.api_client import chat
from tests.support.batches import line, numbered
from tests.support.queue import MODEL, SPARE

pytestmark = pytest.mark.stacks("embedded", "redis")


def listed(client, field, path="/v1/jobs", **wanted):
    page = client.get(path, params={"limit": 100} | wanted).raise_for_status().json()
    return [item[field] for item in page["data"]]


def test_lines_come_in_file_order_with_numbers_ids_and_a_preview(client, queue, batches):
    lines = [line("a"), line(7, "x" * 200_000), line("100%_é", max_token=5), line("\ud800")]
    batch = batches.create(b"\n".join(json.dumps(each).encode() + b"\n" for each in lines))
    queue.step_batches()
    wanted = {"batch_id": batch.id, "order": "asc"}
    assert listed(client, "line", **wanted) == [1, 3, 5, 7]
    assert listed(client, "custom_id", **wanted) == ["a", 7, "100%_é", "\\ud800"]
    assert listed(client, "preview", preview=True, **wanted) == [
        "Say a",
        None,
        "Say 100%_é",
        "Say ?",
    ]
    assert listed(client, "preview", **wanted) == [None] * 4
    first = listed(client, "id", **wanted)[0]
    assert listed(client, "line", after=first, **wanted) == [3, 5, 7]
    assert listed(client, "line", search="%_é", **wanted) == [5]
    assert listed(client, "line", error_code="unsupported_parameter", **wanted) == [5]


def test_jobs_are_found_by_status_model_cause_cut_off_and_id(client, queue):
    queue.fleet.announce(SPARE)
    cut_off, whole, failed = (client.submit(chat(model=MODEL))["id"] for _ in range(3))
    other = client.cancel(client.submit(chat(model=SPARE)))["id"]
    worker, (first, second, third) = queue.take(3, Tier.NORMAL)
    error = {"code": "too_long", "message": 'It quotes "code":"other".'}
    worker.finish(
        [
            Outcome(first.attempt, {"choices": [{"finish_reason": "length"}]}),
            Outcome(second.attempt, {"choices": [{"finish_reason": "stop"}]}),
            Outcome(third.attempt, error=error),
        ]
    )
    for wanted, ids in [
        ({"status": "failed"}, [failed]),
        ({"model": SPARE}, [other]),
        ({"error_code": "too_long"}, [failed]),
        ({"error_code": "other"}, []),
        ({"cut_off": True}, [cut_off]),
        ({"search": whole[-8:]}, [whole]),
        ({"search": whole, "status": "failed"}, []),
    ]:
        assert listed(client, "id", **wanted) == ids, wanted
    assert listed(client, "cut_off", order="asc") == [True, False, False, False]
    assert client.get("/v1/jobs", params={"search": "\0"}).status_code == 400


def test_batches_are_found_and_cancelled_lines_are_not_called_failed(
    client, queue, batches, command
):
    first, second = batches.create(numbered(6)), batches.create(numbered(1))
    queue.step_batches()
    queue.answer(2)
    client.post(f"/v1/batches/{first.id}/cancel")
    queue.step_batches()
    for wanted, ids in [
        ({"status": "cancelled"}, [first.id]),
        ({"search": second.id[-8:]}, [second.id]),
        ({"model": SPARE}, []),
    ]:
        assert listed(client, "id", "/v1/batches", **wanted) == ids
    counts = "2 of 6 completed, 0 failed, 4 cancelled"
    assert command("status", first.id) == f"{first.id} is cancelled: {counts}\n"
    assert counts in command("batches", "--status", "cancelled")
    assert len(listed(client, "id", batch_id=first.id, error_code="batch_cancelled")) == 4


def test_the_batches_command_reads_several_pages(queue, command, monkeypatch):
    monkeypatch.setattr("headrace.remote.PAGE_SIZE", 2)
    for _ in range(6):
        queue.add_batch(1)
    listing = command("batches", "--last", "5", "--json")
    assert (len({batch["id"] for batch in listing["data"]}), listing["has_more"]) == (5, True)


def stored_options(queue, job):
    columns = "endpoint, model, priority, webhook_url, metadata, fallback, digest, route"
    query = f"SELECT {columns}, expires_at - created_at FROM jobs WHERE id = '{job['id']}'"
    with queue.database.read() as connection:
        return list(connection.exec_driver_sql(query).one())


def test_running_a_job_again_gives_the_same_job_once(client, queue):
    queue.fleet.announce(SPARE)
    client.post("/v1/routes", json={"name": "chat", "shares": {MODEL: 1}})
    options = {"priority": "low", "metadata": {"a": 1}, "webhook_url": "http://127.0.0.1:9/"}
    options |= {"cache": True, "expires_in": 900, "fallback_models": [SPARE], "fallback_after": 5}
    job = client.cancel(client.submit(chat(model="chat"), **options))
    path, headers = f"/v1/jobs/{job['id']}/retry", {"Idempotency-Key": "once"}
    again, twice = (client.post(path, headers=headers).json() for _ in range(2))
    assert again["id"] == twice["id"] != job["id"]
    assert stored_options(queue, again) == pytest.approx(stored_options(queue, job))


def test_running_a_line_again_uses_the_model_that_its_batch_chose(client, queue, batches):
    queue.fleet.announce(SPARE)
    lines = [line("a", model="gpt-4o-mini"), line("b", max_token=5), line("c", "\ud800")]
    batch = batches.create(lines, model=SPARE)
    queue.step_batches()
    valid, misspelt, not_text = (
        client.post(f"/v1/jobs/{job_id}/retry").json()
        for job_id in listed(client, "id", batch_id=batch.id, order="asc")
    )
    assert (valid["model"], valid["priority"], valid["batch_id"]) == (SPARE, "low", None)
    assert misspelt["error"]["param"] == "body.max_token"
    assert "surrogate" in not_text["error"]["message"]


@pytest.mark.parametrize(
    ("body", "preview"),
    [
        (
            {"messages": [{"role": "system", "content": "Rules"}, *chat("Ask\n me")["messages"]]},
            "Ask me",
        ),
        (
            chat([{"type": "image_url", "image_url": {}}, {"type": "text", "text": "What?"}]),
            "What?",
        ),
        ({"prompt": ["One", "Two"]}, "One"),
        ({"query": "Find", "documents": ["a"]}, "Find"),
        ({"input": "a" * 500}, "a" * 119 + "…"),
        ({"input": [[1, 2]]}, ""),
        ({"messages": 5, "prompt": {"text": None}}, ""),
    ],
)
def test_a_preview_is_the_start_of_what_was_asked(body, preview):
    assert preview_of(body) == preview
