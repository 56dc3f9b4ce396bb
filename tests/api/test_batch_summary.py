"""A batch's counts of cut-off answers and of failures, and the retry of its cut-off lines."""

import pytest

from jobs.model.attempt import Outcome
from jobs.model.batch import line_id
from jobs.model.batch_summary import MAX_CODES
from jobs.model.cut_off import with_larger_limit
from tests.support.batches import CHAT, ids_of, limited_answer, line, numbered

on_both_databases = pytest.mark.stacks("embedded", "redis", long=["rabbitmq"])


@pytest.fixture
def finish(client, queue):
    def finish(batch_id, reply=limited_answer):
        queue.step_batches()
        # A duplicate line ends one round of dispatch after the line that it waits for.
        for _ in range(2):
            queue.answer(100, reply=reply)
            queue.dispatcher.repair()
        return client.get(f"/v1/batches/{batch_id}").json()

    return finish


@pytest.fixture
def retry(client):
    return lambda batch, **fields: client.post(f"/v1/batches/{batch['id']}/retry", json=fields)


def failures_of(batch):
    return [(f["code"], f["count"], f["example"]["custom_id"]) for f in batch["failures"]]


@on_both_databases
def test_a_batch_counts_cut_off_answers_and_failures_with_an_example_of_each(
    batches, client, finish
):
    lines = [
        line("whole", max_tokens=10),
        line(7, max_tokens=3, n=2),
        line("short", max_tokens=1),
        line("lost", model="none"),
        line("half \ud83d", "Hi", temperature=9),
        line("none", n=0),
    ]
    batch = finish(batches.create(lines).id)
    assert batch["request_counts"] == {"total": 6, "completed": 3, "failed": 3}
    example = {"job_id": line_id(batch["id"], 2), "custom_id": 7, "message": None}
    assert batch["cut_off"] == {"count": 2, "example": example}
    assert failures_of(batch) == [
        ("invalid_value", 2, "half \\ud83d"),
        ("model_not_found", 1, "lost"),
    ]
    assert "body.temperature" in batch["failures"][0]["example"]["message"]
    assert client.get("/v1/batches").json()["data"] == [batch]


def test_only_an_answer_that_a_token_limit_ended_is_cut_off(batches, finish):
    prompts = [
        {"custom_id": n, "body": {"prompt": "a", "echo": True, "max_tokens": n}} for n in (0, 1)
    ]
    scored = finish(batches.create(prompts, endpoint="/v1/completions").id)
    assert (scored["cut_off"]["count"], scored["cut_off"]["example"]["custom_id"]) == (1, 1)
    for result, count in [
        ({"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}, 1),
        ({"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}, 0),
        ({"choices": [None, {"finish_reason": ["length"]}, {}]}, 0),
        ({"choices": 3}, 0),
    ]:
        batch = finish(batches.create(numbered(1)).id, lambda _, result=result: result)
        assert (batch["status"], batch["cut_off"]["count"]) == ("completed", count)


def test_a_cut_off_answer_from_the_cache_is_counted_too(batches, finish):
    lines = [line(name, "Same", max_tokens=1) for name in "abc"]
    for _ in range(2):
        assert finish(batches.create(lines, cache=True).id)["cut_off"]["count"] == 3


def test_a_batch_adds_up_its_reasoning_tokens(batches, finish):
    usage = {"completion_tokens": 9, "completion_tokens_details": {"reasoning_tokens": 7}}
    batch = finish(batches.create(numbered(2)).id, lambda _: {"usage": usage})
    assert batch["usage"]["output_tokens_details"] == {"reasoning_tokens": 14}


def test_the_failures_add_up_and_stay_small_whatever_the_errors_are(batches, client, queue, finish):
    batch = batches.create(numbered(total := MAX_CODES + 5))
    queue.step_batches()
    client.cancel({"id": line_id(batch.id, 1)})
    worker, claims = queue.take(total)
    errors = ({"code": f"code {n}", "message": "x" * 10_000} for n in range(total))
    worker.finish([Outcome(claim.attempt, error=next(errors)) for claim in claims])
    failures = finish(batch.id)["failures"]
    counts = {failure["code"]: failure["count"] for failure in failures}
    assert (sum(counts.values()), counts["batch_cancelled"], counts["other"]) == (total, 1, 5)
    assert len(failures[0]["example"]["message"]) == 500


def test_a_batch_of_an_earlier_release_shows_no_false_counts(batches, queue, finish, retry):
    batch = batches.create([line("bad", n=0), *numbered(2)])
    queue.step_batches()
    with queue.database.write() as connection:
        connection.exec_driver_sql("UPDATE batches SET summary = NULL, lines_summarised = 0")
    batch = finish(batch.id)
    assert (batch["status"], batch["cut_off"], batch["failures"]) == ("completed", None, None)
    assert "earlier release" in retry(batch, max_tokens=9).json()["error"]["message"]
    assert failures_of(finish(retry(batch).json()["id"])) == [("invalid_value", 1, "bad")]


def test_deleting_a_file_erases_its_examples_and_keeps_the_counts(
    batches, client, queue, finish, retry
):
    batch = finish(batches.create([line("bad", n=0), line("short")]).id)
    client.delete(f"/v1/files/{batch['output_file_id']}")
    queue.erase_expired()
    batch = finish(batch["id"])
    assert batch["cut_off"] == {"count": 1, "example": None}
    assert failures_of(batch) == [("invalid_value", 1, "bad")]
    assert "output file is gone" in retry(batch, max_tokens=9).json()["error"]["message"]


@on_both_databases
def test_a_retry_takes_the_cut_off_lines_with_a_larger_limit(batches, openai_client, finish, retry):
    lines = [
        line("whole", max_tokens=50),
        line("old name", max_tokens=2),
        line("new name", max_completion_tokens=2, max_tokens=99),
        line("no limit"),
        line("already larger", max_tokens=9),
        line("bad", n=0),
    ]
    batch = finish(batches.create(lines).id)
    assert finish(retry(batch).json()["id"])["request_counts"]["total"] == 1
    for limit, limits, cut_off in [(8, [8, 8, 8, 9], 4), (20, [20] * 4, 0)]:
        batch = finish(retry(batch, max_tokens=limit).json()["id"])
        output, errors = batches.files(openai_client.batches.retrieve(batch["id"]))
        assert ids_of(output + errors) == ids_of(lines[1:])
        assert [item["response"]["body"]["limit"] for item in output] == limits
        assert batch["cut_off"]["count"] == cut_off


@pytest.mark.parametrize(
    ("endpoint", "body", "name"),
    [
        ("/v1/responses", {"input": "a"}, "max_output_tokens"),
        (CHAT, line("a")["body"], "max_tokens"),
    ],
)
def test_a_retry_gives_a_line_the_limit_of_its_endpoint(
    batches, queue, finish, retry, endpoint, body, name
):
    batch = finish(batches.create([{"custom_id": 1, "body": body}], endpoint=endpoint).id)
    assert "give max_tokens" in retry(batch).json()["error"]["message"]
    assert retry(batch, max_tokens=0).json()["error"]["param"] == "max_tokens"
    retry(batch, max_tokens=20).raise_for_status()
    queue.step_batches()
    assert [claim.body for claim in queue.take(1)[1]] == [body | {name: 20}]


def test_a_retry_never_goes_below_the_default_that_cut_an_answer_off():
    result = {"choices": [{"finish_reason": "length"}] * 2, "usage": {"completion_tokens": 32}}
    retried = (with_larger_limit("/v1/completions", {"n": 2}, n, result) for n in (4, 20))
    assert [body["max_tokens"] for body in retried] == [16, 20]
