"""Validation of batch input files: the variants that are accepted, and the errors reported."""

import gzip
import io
import json
from functools import partial
from unittest.mock import Mock

import openai
import pytest

from jobs.background.tasks import batch_steps
from jobs.files import compression
from jobs.ingest import ingestion, sources
from jobs.model.errors import Refusal
from jobs.model.limits import Limits
from tests.support.batches import CHAT, ids_of, jsonl, line, numbered

LINES = numbered(3)
CLEAN = jsonl(LINES)


@pytest.fixture
def run(batches, queue):
    def run(content, limits=None):
        batch = batches.create(content)
        queue.step_batches(limits)
        queue.answer(100)
        return batches.now(batch)

    return run


def validation_errors(batch):
    assert (batch.status, batch.request_counts.total) == ("failed", 0)
    assert batch.failed_at
    return [(error.line, error.code) for error in batch.errors.data]


def answers(batches, batch):
    return [(o["custom_id"], o["response"]["body"]["text"]) for o in batches.files(batch)[0]]


def test_the_ways_of_saving_a_file_give_the_same_result(run, batches):
    expected = answers(batches, run(CLEAN))
    assert len(expected) == 3
    for content in [
        b"\xef\xbb\xbf" + CLEAN,
        b"".join(b"\xef\xbb\xbf" + text for text in CLEAN.splitlines(True)),  # Each line has a BOM.
        CLEAN.replace(b"\n", b"\r\n"),
        b"\n" + CLEAN.replace(b"\n", b"\n \t\r\n"),
        CLEAN.rstrip(),
        CLEAN.replace(b'"POST"', b'"post"'),
        CLEAN.replace(b'completions"', b'completions/"'),
        CLEAN.replace(b'"/v1', b'"v1'),
        CLEAN.replace(b'"/v1', b'"'),
        gzip.compress(CLEAN),
        gzip.compress(CLEAN[:50]) + gzip.compress(b"") + gzip.compress(CLEAN[50:]) + bytes(9),
        CLEAN.replace(b'"temperature"', b'"stream": true, "temperature"'),
        CLEAN.replace(b'"temperature"', b'"max_tokens": 40.0, "temperature"'),
        jsonl({"custom_id": item["custom_id"], "body": item["body"], "note": 1} for item in LINES),
    ]:
        assert answers(batches, run(content)) == expected, content


def test_an_endpoint_without_v1_is_the_same_endpoint(batches, client, queue):
    for content in (CLEAN, CLEAN.replace(b'"/v1', b'"')):
        batch = batches.create(content, endpoint="/chat/completions")
        queue.step_batches()
        assert (batch.endpoint, len(queue.answer(3))) == (CHAT, 3)
    other = batches.create(CLEAN.replace(b"/v1/chat", b""), endpoint="/chat/completions")
    queue.step_batches()
    assert validation_errors(batches.now(other))[0] == (1, "mismatched_endpoint")
    assert client.submit({"input": "a"}, endpoint="/embeddings")["endpoint"] == "/v1/embeddings"
    for endpoint in ("/v1/v1/embeddings", "/tokenize", 7):
        assert client.post_job({}, endpoint=endpoint).json()["error"]["param"] == "endpoint"


@pytest.mark.parametrize(
    "limits", [Limits(max_file_bytes=50_000, max_request_bytes=1000, max_batch_requests=100)]
)
def test_a_damaged_or_oversized_gzip_file_is_refused_and_leaves_nothing(openai_client, queue):
    def upload(content):
        return openai_client.files.create(file=("in.jsonl.gz", content), purpose="batch")

    whole = gzip.compress(CLEAN)
    # Each oversized file is also damaged at its end, to show that the check stops before that.
    oversized = (b" " * 999 + b"\n", b"x", b"{}\n", b"\n")
    bombs = [gzip.compress(piece * (10**6 // len(piece)))[:-1] for piece in oversized]
    for content, code, words in [
        (whole[:2], "invalid_gzip", "is truncated"),
        (whole[:-1], "invalid_gzip", "is truncated"),
        (whole + whole[:40], "invalid_gzip", "is truncated"),
        (whole[:-8] + bytes(8), "invalid_gzip", "CRC check failed"),
        (whole[:10] + b"\xff" * 50, "invalid_gzip", "is corrupt"),
        (whole + CLEAN, "invalid_gzip", "is corrupt"),
        (bombs[0], "file_too_large", "50,000 bytes (--max-file-bytes)"),
        (bombs[1], "line_too_long", "on line 1 (--max-request-bytes)"),
        (bombs[2], "too_many_requests", "--max-batch-requests"),
        (bombs[3], "too_many_requests", "--max-batch-requests"),
    ]:
        with pytest.raises(openai.APIStatusError) as refusal:
            upload(content)
        assert (refusal.value.code, words in refusal.value.body["message"]) == (code, True)
    assert queue.count_rows("files", "file_chunks") == [0, 0]
    at_the_limits = gzip.compress((b" " * 498 + b"}\n") * 100)
    assert openai_client.files.content(upload(at_the_limits).id).read() == at_the_limits


def test_a_gzip_bomb_is_known_by_its_start(monkeypatch):
    monkeypatch.setattr(compression, "SAMPLE_BYTES", 2**20)
    limits, member = Limits(max_file_bytes=100 * 2**20), gzip.compress(b" " * 2**20 + b"\n")
    with pytest.raises(Refusal, match="at that rate to more than 104,857,600 bytes"):
        compression.check_gzip(io.BytesIO(member * 200), len(member) * 200, limits)
    # A file that compresses as well is taken if it is within the limit.
    compression.check_gzip(io.BytesIO(member * 5), len(member) * 5, limits)


def test_each_process_expands_a_gzip_file_once_however_often_it_resumes(
    batches, queue, monkeypatch
):
    monkeypatch.setattr(ingestion, "GROUP_LINES", 4)
    monkeypatch.setattr(sources, "expand", expand := Mock(wraps=sources.expand))
    batch = batches.create(gzip.compress(jsonl(lines := numbered(22))))
    for readers in [sources.GzipReaders(), sources.GzipReaders()] * 3:
        next(batch_steps(queue.database, queue.signals, Limits(), batch.id, readers), None)
    queue.answer(22)
    assert (ids_of(batches.files(batch)[0]), expand.call_count) == (ids_of(lines), 2)


def test_a_file_that_is_not_utf8_jsonl_gets_a_message_that_names_the_cause(run):
    for content, words in [
        (CLEAN.decode().encode("utf-16"), "Save the file as UTF-8"),
        (CLEAN.decode().encode("utf-16-le"), "in UTF-8"),
        (CLEAN.replace(b"Say", "Sé".encode("latin-1")), "Save the file as UTF-8"),
        (json.dumps(LINES).encode(), "one JSON object a line"),
        (json.dumps(LINES, indent=2).encode(), "one JSON object a line"),
        (
            "\n".join(json.dumps(item, indent=2) for item in LINES).encode(),
            "one JSON object a line",
        ),
        (b"", "holds no request"),
        (b"\n\n", "holds no request"),
    ]:
        batch = run(content)
        assert validation_errors(batch)
        assert words in batch.errors.data[0].message


@pytest.mark.stacks("embedded", "redis", long=["rabbitmq"])
def test_any_character_survives_in_a_prompt_and_in_an_id(run, batches, openai_client):
    text = 'a\u2028b\u2029c\u0085d\0e🙂"\\N\t'
    batch = run(
        json.dumps(line(text, text), ensure_ascii=False).encode() + b"\n" + jsonl([line(7)])
    )
    assert answers(batches, batch) == [(text, text), (7, "Say 7")]
    assert openai_client.files.content(batch.output_file_id).read().isascii()


@pytest.mark.stacks("embedded", "redis", long=["rabbitmq"])
def test_structural_errors_are_reported_by_line_and_nothing_runs(run, queue):
    wrong = [
        None,
        [1],
        LINES[0],
        {"body": {}},
        {"custom_id": "a"},
        line("b") | {"method": "GET"},
        line("c") | {"url": "/v1/completions"},
        line("d") | {"body": "text"},
        line(["e"]),
    ]
    batch = run(CLEAN + b"\n" + jsonl(wrong) + b"[" * 5000 + b'\n{"custom_id": "cut')
    assert validation_errors(batch) == [
        (5, "invalid_json_line"),
        (6, "invalid_json_line"),
        (7, "duplicate_custom_id"),
        (8, "missing_required_parameter"),
        (9, "missing_required_parameter"),
        (10, "invalid_method"),
        (11, "mismatched_endpoint"),
        (12, "invalid_value"),
        (13, "invalid_value"),
        (14, "request_too_deep"),
        (15, "invalid_json_line"),
    ]
    assert "already on line 1" in batch.errors.data[2].message
    assert queue.count_rows("jobs", "feeds") == [0, 0]


def test_an_invalid_request_body_fails_only_its_own_line(run, batches):
    bad = {
        "body.temperature": line("hot", temperature=9),
        "body.model": line("unknown", model="gpt-4o-mini"),
        "body.messages[0].content": line("half \ud83d", "\ud83d"),
        "body.top_p": line("nan", top_p=float("nan")),
        "body.n": line("none", n=0),
    }
    batch = run([LINES[0], *bad.values(), LINES[1]])
    output, errors = batches.files(batch)
    assert (batch.status, ids_of(output)) == ("completed", ids_of(LINES[:2]))
    assert ids_of(errors) == ids_of(bad.values())
    assert [error["error"]["param"] for error in errors] == list(bad)
    response = errors[0]["response"]
    assert (response["status_code"], response["body"]["error"]["code"]) == (400, "invalid_value")
    # A batch whose lines are all invalid has nothing to run, and still completes.
    assert run(list(bad.values())).status == "completed"


def test_a_file_over_a_limit_gets_an_error_that_names_the_option(run):
    width = len(CLEAN.splitlines()[0])
    at_the_limits = Limits(max_request_bytes=width, max_batch_requests=3)
    assert run(CLEAN.replace(b"\n", b"\r\n"), at_the_limits).status == "completed"
    for content, limits, number, option in [
        (CLEAN, Limits(max_request_bytes=width - 1), 1, "--max-request-bytes"),
        # This file's excess lines are counted at upload, before parsing, so no line is named.
        (CLEAN.rstrip(), Limits(max_batch_requests=2), None, "--max-batch-requests"),
        (CLEAN.replace(b"\n", b" \n"), Limits(max_batch_requests=2), 3, "--max-batch-requests"),
        (b"\n" * 100, Limits(max_batch_requests=2), 9, "--max-batch-requests"),
    ]:
        (error,) = run(content, limits).errors.data
        assert (error.line, option in error.message) == (number, True)
    assert [number for number, _ in validation_errors(run(b"null\n" * 500))] == list(range(1, 101))
    assert len(validation_errors(run([LINES[0]] * 500))) == 100


@pytest.mark.stacks("embedded", "redis", long=["rabbitmq"])
def test_ingestion_resumes_after_a_crash_and_a_late_task_changes_nothing(
    batches, queue, monkeypatch
):
    monkeypatch.setattr(ingestion, "GROUP_LINES", 4)
    # The lines are long so that the file is stored in several chunks.
    lines = [line("bad", n=0), *numbered(20, content="x" * 150_000)]
    batch = batches.create(jsonl(lines).replace(b"\n", b"\n\n"))
    steps = partial(batch_steps, queue.database, queue.signals, Limits())
    late = steps(batch.id)
    next(late)
    for _ in range(3):
        next(steps(batch.id))
    assert (list(late), queue.count_rows("jobs"), queue.answer(1)) == ([], [16], [])

    queue.step_batches()
    queue.answer(100)
    output, errors = batches.files(batch)
    assert (ids_of(errors), ids_of(output)) == (["bad"], ids_of(lines[1:]))


@pytest.mark.parametrize(
    ("content", "limits", "expected"),
    [
        (b"x" * 1000 + b"\n" + CLEAN, Limits(max_request_bytes=600), [(1, "line_too_long")]),
        (CLEAN, Limits(max_batch_requests=2), [(None, "too_many_requests")]),
    ],
    ids=["long line", "many lines"],
)
def test_a_crash_before_validation_finishes_adds_no_false_error(
    batches, queue, monkeypatch, content, limits, expected
):
    batch = batches.create(content)
    with monkeypatch.context() as crashing:
        crashing.setattr(ingestion, "finish_validation", lambda *_: None)
        list(batch_steps(queue.database, queue.signals, limits, batch.id))
    queue.step_batches(limits)
    assert validation_errors(batches.now(batch)) == expected


def test_a_file_that_vanishes_half_way_fails_its_batch(batches, queue):
    batch = batches.create(numbered(20, content="x" * 150_000))
    with queue.database.write() as connection:
        connection.exec_driver_sql("DELETE FROM file_chunks WHERE number = 1")
    queue.step_batches()
    assert validation_errors(batches.now(batch)) == [(None, "input_gone")]
