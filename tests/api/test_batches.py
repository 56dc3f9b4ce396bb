"""The batch lifecycle. The tests run the background tasks and act as the worker."""

import openai
import pytest

from jobs.background import tasks
from jobs.messaging.broker import Queue
from jobs.model.attempt import Outcome
from jobs.model.job import Tier
from jobs.policies.window import Window
from tests.support.api_client import chat
from tests.support.batches import CHAT, ids_of, line, numbered
from tests.support.queue import MODEL, echo

pytestmark = pytest.mark.stacks("embedded", "redis", long=["rabbitmq"])


def counts(batch):
    return tuple(getattr(batch.request_counts, name) for name in ("total", "completed", "failed"))


def texts(lines):
    return [item["response"]["body"]["text"] for item in lines]


def test_a_batch_runs_from_upload_to_download(batches, openai_client, queue):
    lines = numbered(5)
    batch = batches.create(lines, metadata={"a": "\0"})
    assert (batch.status, counts(batch)) == ("validating", (0, 0, 0))
    assert batch.expires_at == batch.created_at + 86_400
    assert queue.answer(5) == []

    queue.step_batches()
    queue.answer(2)
    batch = batches.now(batch)
    assert (batch.status, counts(batch), batch.model) == ("in_progress", (5, 2, 0), MODEL)
    assert (batch.output_file_id, batch.completed_at) == (None, None)

    queue.answer(3)
    batch = batches.now(batch)
    assert (batch.status, batch.error_file_id, batch.metadata) == ("completed", None, {"a": "\0"})
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    usage = batch.usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (15, 10, 25)
    assert usage.input_tokens_details.cached_tokens == 5
    output, _ = batches.files(batch)
    assert ids_of(output) == ids_of(lines)
    assert texts(output) == [f"Say {name}" for name in ids_of(lines)]
    assert (output[0]["response"]["status_code"], output[0]["error"]) == (200, None)
    assert openai_client.files.retrieve(batch.output_file_id).purpose == "batch_output"


def test_two_batches_with_one_custom_id_each_get_their_own_answer(batches, openai_client, queue):
    both = [batches.create([line("request-1", text)]) for text in ("first", "second")]
    queue.step_batches()
    queue.answer(2)
    assert [texts(batches.files(batch)[0]) for batch in both] == [["first"], ["second"]]
    assert [batch.id for batch in openai_client.batches.list(limit=1)] == [both[1].id, both[0].id]


def test_results_of_a_running_batch_are_listed_in_order_of_completion(batches, client, queue):
    batch = batches.create([*numbered(4), line("bad", temperature=9)])

    def read(**params):
        page = client.get(f"/v1/batches/{batch.id}/results", params=params).json()
        return ids_of(page["data"]), page["has_more"], page["done"], page["next_cursor"]

    queue.step_batches()
    worker, claims = queue.take(4)
    *page, cursor = read()
    assert page == [["bad"], False, False]
    for index in (2, 0):
        worker.finish([Outcome(claims[index].attempt, echo(claims[index].body))])
    *page, cursor = read(after=cursor, limit=1)
    assert page == [["request-3"], True, False]
    for index in (3, 1):
        worker.finish([Outcome(claims[index].attempt, echo(claims[index].body))])
    *page, cursor = read(after=cursor)
    assert page == [["request-1", "request-4", "request-2"], False, True]
    assert read(after=cursor) == ([], False, True, cursor)


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_a_cancelled_or_expired_batch_keeps_its_finished_results(
    batches, openai_client, queue, monkeypatch, ending
):
    monkeypatch.setattr(tasks, "SWEEP_LINES", 7)
    batch = batches.create(numbered(30), completion_window="30m")
    queue.step_batches()
    queue.answer(2)
    worker, (running,) = queue.take(1)
    if ending == "cancelled":
        assert openai_client.batches.cancel(batch.id).status == "cancelling"
    else:
        queue.let_time_pass("batches", "expires_at due_at", 1801)
    queue.step_batches()
    # This result arrives after the batch has ended, and must be discarded.
    worker.finish([Outcome(running.attempt, echo(running.body))])

    batch = batches.now(batch)
    assert (batch.status, counts(batch)) == (ending, (30, 2, 28))
    assert getattr(batch, f"{ending}_at")
    output, errors = batches.files(batch)
    assert ids_of(output + errors) == ids_of(numbered(30))
    assert {(e["response"], e["error"]["code"]) for e in errors} == {(None, f"batch_{ending}")}
    assert queue.answer(30) == []
    assert openai_client.batches.cancel(batch.id) == batch


def test_a_batch_cancelled_while_it_validates_runs_nothing(batches, openai_client, queue):
    batch = openai_client.batches.cancel(batches.create(numbered(3)).id)
    queue.step_batches()
    assert batches.now(batch).status == "cancelled"
    assert ids_of(batches.files(batch)[1]) == ids_of(numbered(3))


def test_a_retry_runs_the_lines_that_did_not_succeed(batches, client, openai_client, queue):
    def retry(batch, **changes):
        return client.post(f"/v1/batches/{batch.id}/retry", json=changes or None)

    first = batches.create([line("late", model="later"), *numbered(3)], metadata={"a": "b"})
    queue.step_batches()
    queue.answer(1)
    assert retry(first).json()["error"]["code"] == "batch_not_retryable"
    openai_client.batches.cancel(first.id)
    queue.step_batches()

    second = openai_client.batches.retrieve(retry(first, model=MODEL, priority="high").json()["id"])
    openai_client.files.delete(batches.now(first).error_file_id)
    # The retry has yet to read the deleted error file, so this cleanup must keep its lines.
    queue.erase_expired()
    queue.step_batches()
    queue.answer(9, Tier.HIGH)
    assert (second.retry_of, second.metadata) == (first.id, {"a": "b"})
    assert texts(batches.files(second)[0]) == ["Say late", "Say request-2", "Say request-3"]
    assert "Every line" in retry(second).json()["error"]["message"]
    assert "error file is gone" in retry(first).json()["error"]["message"]


def test_lines_are_jobs_that_belong_to_their_batch(batches, client, queue):
    batch, single = batches.create(numbered(2)), client.submit(chat())
    queue.step_batches()
    assert [job["id"] for job in client.get("/v1/jobs").json()["data"]] == [single["id"]]
    second, first = client.get("/v1/jobs", params={"batch_id": batch.id}).json()["data"]
    assert (first["batch_id"], first["priority"], first["status"]) == (batch.id, "low", "queued")

    client.cancel(first)
    assert client.delete(f"/v1/jobs/{first['id']}").json()["error"]["code"] == "job_in_batch"
    assert [claim.attempt.job_id for claim in queue.answer(2)] == [second["id"]]
    assert (batches.now(batch).status, counts(batches.now(batch))) == ("completed", (2, 1, 1))


def test_a_lost_message_of_several_lines_is_published_again(batches, queue, monkeypatch):
    monkeypatch.setattr(Window, "group", 3)
    low, batch = Queue(MODEL, Tier.LOW), batches.create(numbered(7))
    queue.step_batches()
    worker = queue.add_worker(slots=32)
    queue.dispatcher.top_up()
    assert queue.broker.depth(low) == 3
    lost = queue.broker.pull(low, 1)
    for _ in range(4):
        queue.dispatcher.repair()
        queue.dispatcher.top_up()
    job_ids = queue.broker.pull(low, 100)
    assert (len(lost), len(job_ids), job_ids[4:]) == (3, 7, lost)
    worker.finish([Outcome(claim.attempt, echo(claim.body)) for claim in worker.claim(job_ids)])
    assert counts(batches.now(batch)) == (7, 7, 0)


def test_a_model_with_no_worker_does_not_hold_up_the_other_lines(batches, queue):
    queue.fleet.announce("asleep")
    batch = batches.create([*numbered(20, model="asleep"), line("awake", model=MODEL)])
    queue.step_batches()
    queue.answer(1)
    assert (counts(batches.now(batch)), batches.now(batch).model) == ((21, 1, 0), None)


def test_a_create_sent_again_with_its_key_gives_the_same_batch(batches, openai_client):
    file_id = batches.create(numbered(1)).input_file_id

    def create(window):
        return openai_client.batches.create(
            input_file_id=file_id,
            endpoint=CHAT,
            completion_window=window,
            extra_headers={"Idempotency-Key": "k"},
        )

    assert create("7d") == create("7d")
    with pytest.raises(openai.ConflictError):
        create("1h")


def test_a_bad_create_names_its_field(batches, client):
    good = {"input_file_id": batches.create(numbered(1)).input_file_id, "endpoint": CHAT}
    for name, value in [
        ("input_file_id", "file-\0"),
        ("endpoint", "/v1/images/generations"),
        *(("completion_window", window) for window in ("0h", "soon", "366d", 24)),
        ("model", "unknown"),
        ("webhook_url", "http://10.0.0.1/"),
    ]:
        response = client.post("/v1/batches", json=good | {name: value})
        assert (response.status_code // 100, response.json()["error"]["param"]) == (4, name)


def test_retention_erases_what_ended_long_ago_and_nothing_else(
    batches, client, openai_client, queue
):
    tables = ("batches", "files", "file_chunks", "jobs", "webhook_deliveries")
    ended = batches.create([*numbered(2), line("bad", n=0)])
    queue.step_batches()
    queue.answer(2)
    client.cancel(client.submit(chat()))
    waiting_job, waiting_batch = client.submit(chat()), batches.create(numbered(1))
    queue.step_batches()
    queue.erase_expired()
    assert queue.count_rows(*tables) == [2, 4, 2, 6, 0]

    openai_client.files.delete(batches.now(ended).output_file_id)
    queue.erase_expired()
    assert queue.count_rows(*tables) == [2, 3, 2, 4, 0]

    queue.erase_expired(older_than=0)
    assert queue.count_rows(*tables) == [1, 0, 0, 2, 0]
    assert client.job(waiting_job)["status"] == "queued"
    queue.answer(1)
    assert len(batches.files(waiting_batch)[0]) == 1
