"""`headrace run` and `status` against the API. The tests act as its tasks and as its worker."""

import gzip
import json
import os
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

from headrace.cli import app
from headrace.client import PIECE_BYTES, ServiceClient
from jobs.model.catalog import ModelKind
from jobs.model.errors import DatabaseUnavailable, Unavailable
from jobs.queue.fleet import WorkerStatus
from tests.support.batches import ids_of, jsonl, limited_answer, line, numbered
from tests.support.queue import MODEL
from tests.support.small_disk import MB, small_disk

pytestmark = pytest.mark.stacks("embedded")


@pytest.fixture
def run(client, queue, tmp_path, monkeypatch):
    """Return a function that pipes content into `headrace run`. Each poll runs the whole batch."""

    def work_and_poll(self, batch_id, wait=0, poll=ServiceClient.batch):
        queue.step_batches()
        queue.answer(100, reply=run.reply)
        return poll(self, batch_id)

    def run(content, *options, output=tmp_path / "files" / "out.jsonl"):
        reader, writer = os.pipe()
        os.write(writer, content)
        os.close(writer)
        arguments = f"/dev/fd/{reader}", "--output", output, "--url", client.base_url, *options
        result = CliRunner().invoke(app, ["run", *map(str, arguments)], catch_exceptions=False)
        os.close(reader)
        lines = output.read_bytes().splitlines() if output.exists() else []
        return SimpleNamespace(status=result.exit_code, text=result.stderr, lines=lines)

    (tmp_path / "files").mkdir()
    run.reply = limited_answer
    monkeypatch.setattr(ServiceClient, "batch", work_and_poll)
    # The command's signal handlers must not replace pytest's.
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return run


def limits_of(finished):
    return [json.loads(text)["response"]["body"].get("limit") for text in finished.lines]


def test_run_and_status_say_what_was_cut_off_and_what_failed(run, client):
    assert "cut off" not in run(jsonl(numbered(2, max_tokens=10))).text
    cut_off = run(jsonl(numbered(2)))
    assert cut_off.status == 0
    assert "2 of 2 lines succeeded and 0 failed, with 2 of the answers cut off" in cut_off.text
    assert "--retry-max-tokens N" in cut_off.text

    finished = run(jsonl([line("é\x1b[2J\x9b"), line(5, **{"a\nb": 1})]))
    batch_id = client.get("/v1/batches").json()["first_id"]
    status = CliRunner().invoke(app, ["status", batch_id, "--url", str(client.base_url)]).stdout
    for text in (finished.text, status):
        assert '1 cut off by a token limit, such as "é\\u001b[2J\\x9b"\n' in text
        assert "1 failed with unsupported_parameter, such as 5: body.a\\nb is not" in text
    assert (finished.status, f"/v1/batches/{batch_id}/retry" in status) == (1, True)


def test_a_retry_replaces_only_the_cut_off_and_failed_lines_of_the_output(run):
    lines = [line("\ud83d", "é"), line("whole", max_tokens=50), line(3, n=0), line(4, max_tokens=2)]
    assert "needs a finished run" in run(jsonl(lines), "--retry-max-tokens", 20).text
    first = run(jsonl(lines))
    assert (first.status, limits_of(first)) == (1, [5, 50, None, 2])

    other = run(jsonl(lines[::-1]), "--retry-max-tokens", 20)
    assert (other.status, other.lines, "custom_ids differ" in other.text) == (2, first.lines, True)

    # One line has been mended since, and a cut-off line now fails, so it keeps its first answer.
    second = run(
        jsonl([*lines[:2], line(3, max_tokens=11), line(4, n=0)]), "--retry-max-tokens", 20
    )
    assert (second.status, limits_of(second)) == (1, [20, 50, 11, 2])
    assert second.lines[1::2] == first.lines[1::2]

    third = run(jsonl(lines), "--retry-max-tokens", 30)
    assert (third.status, limits_of(third)) == (0, [20, 50, 11, 30])
    assert ids_of(map(json.loads, third.lines)) == ids_of(lines)
    assert "No line of" in run(jsonl(lines), "--retry-max-tokens", 40).text


@pytest.mark.parametrize("lost_reply", ["upload", "create_batch"])
def test_a_piped_run_resumes_however_its_lines_are_compressed(
    run, queue, tmp_path, monkeypatch, lost_reply
):
    def lose_reply(*arguments, send=getattr(ServiceClient, lost_reply)):  # noqa: B008
        send(*arguments)
        raise Unavailable("The reply was lost")

    content = jsonl(numbered(3)).replace(b"/v1", b"")
    with monkeypatch.context() as failing:
        failing.setattr(ServiceClient, lost_reply, lose_reply)
        failing.setattr("headrace.run.state.RunState.remove", lambda _: None)  # As after a kill.
        failing.setattr("fcntl.flock", lambda *_: None)
        assert run(gzip.compress(content, mtime=1)).status == 2
    resumed = run(gzip.compress(content, mtime=2))
    assert (resumed.status, len(resumed.lines), "Resuming" in resumed.text) == (0, 3, True)
    assert queue.count_rows("batches") == [1]
    assert [path.name for path in (tmp_path / "files").iterdir()] == ["out.jsonl"]


def test_a_damaged_or_oversized_input_is_refused_before_it_is_uploaded(run, queue):
    content = jsonl(numbered(9))
    for given, options, words in [
        (gzip.compress(content)[:-1], [], "The gzip file is truncated"),
        (gzip.compress(content)[:-1], ["--check"], "The gzip file is truncated"),
        (gzip.compress(content), ["--max-file-bytes", 999], "expands to more than 999 bytes"),
        (content, ["--max-file-bytes", 999], "is larger than 999 bytes"),
        (b"", [], "holds no request"),
    ]:
        refused = run(given, *options)
        assert (refused.status, words in refused.text) == (2, True), refused.text
    assert queue.count_rows("files") == [0]


def test_a_finished_run_says_that_it_will_run_again(run):
    assert "exists" not in run(jsonl(numbered(1))).text
    again = run(jsonl(numbered(2)))
    assert "out.jsonl already exists. Every line will run again." in again.text.splitlines()[0]
    assert (again.status, len(again.lines)) == (0, 2)


def test_check_asks_the_service_about_its_models(run, queue):
    queue.fleet.announce("remote", is_upstream=True)
    unknown = run(jsonl(numbered(1)), "--check", "--model", "nope")
    assert (unknown.status, "has no model nope" in unknown.text) == (2, True)

    lines = [line(1, model="nope"), line(2, model="remote", own=1), line(3, model=MODEL, own=1)]
    named = run(jsonl(lines), "--check")
    assert (named.status, "of which 2 are invalid" in named.text) == (1, True)
    assert ":1: The model 'nope' is not known" in named.text
    assert ":3: body.own is not a supported parameter" in named.text
    assert run(jsonl(lines), "--check", "--model", "remote").status == 0


@pytest.mark.parametrize(
    ("other", "num_invalid"),
    [
        pytest.param({"kind": ModelKind.GENERATOR}, 2, id="a second chat model"),
        pytest.param({"is_upstream": True}, 2, id="an upstream model"),
        pytest.param({"kind": ModelKind.EMBEDDER}, 1, id="an embedding model"),
        pytest.param(None, 1, id="an upstream model with no worker"),
    ],
)
def test_check_agrees_with_the_service_on_lines_that_name_no_model(run, queue, other, num_invalid):
    queue.fleet.heartbeat("worker_1", WorkerStatus(MODEL, 1, kind=ModelKind.GENERATOR), 600)
    if other:
        queue.fleet.heartbeat("worker_2", WorkerStatus("other", 1, **other), 600)
    else:
        queue.fleet.announce("other", is_upstream=True)
    content = jsonl([line(1), line(2, own=1)])  # Only an upstream model would take the second.
    assert f"of which {num_invalid} are invalid" in run(content, "--check").text
    assert f"and {num_invalid} failed" in run(content).text


def test_long_lines_arrive_whole_and_in_order(run):
    # `str.splitlines` takes each of these characters for the end of a line.
    text = "\u2028\x85" + "x" * 2 * PIECE_BYTES
    run.reply = lambda body: limited_answer(body) | {"text": text}
    lines = [line(1, n=0), line("\u2028"), line(3), line(4, n=0), line(5)]
    for options in (), ("--retry-max-tokens", 20):
        results = [json.loads(text) for text in run(jsonl(lines), *options).lines]
        assert ids_of(results) == ids_of(lines)
        assert [result["response"]["body"].get("text") for result in results].count(text) == 3


def test_a_server_error_is_shown_in_the_services_words(run, service, monkeypatch):
    monkeypatch.setattr(service.fleet, "models", Mock(side_effect=DatabaseUnavailable))
    assert "answers 503: The database is unavailable" in run(jsonl(numbered(1))).text


def test_an_output_that_does_not_fit_is_written_once_there_is_room(run, queue, monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda *_: None)  # Only a process's end releases the lock.
    run.reply = lambda body: limited_answer(body) | {"text": "x" * MB}
    with small_disk(4 * MB) as disk:
        disk.fill(leave=MB)
        full = run(jsonl(numbered(2)), output=disk.path / "out.jsonl")
        assert (full.status, f"Cannot write to {disk.path}: No space" in full.text) == (2, True)
        assert disk.free > MB // 2
        disk.release()
        resumed = run(jsonl(numbered(2)), output=disk.path / "out.jsonl")
    assert (resumed.status, len(resumed.lines), queue.count_rows("batches")) == (0, 2, [1])


class TestWithTheServiceOnASmallDisk:
    @pytest.fixture
    def disk(self):
        with small_disk(32 * MB) as disk:
            yield disk

    @pytest.fixture
    def database_url(self, disk, migrated_sqlite):
        return f"sqlite:///{shutil.copy(migrated_sqlite, disk.path)}"

    def test_a_refused_upload_leaves_no_unfinished_run(self, run, disk, tmp_path):
        disk.fill(leave=MB)
        refused = run(jsonl(numbered(9)))
        assert (refused.status, "disk has no room" in refused.text) == (2, True)
        assert list((tmp_path / "files").iterdir()) == []
        disk.release()
        assert run(jsonl(numbered(1))).status == 0

    def test_a_run_waits_for_room_and_then_gives_up(self, run, disk, monkeypatch, caplog):
        def fill_and_poll(client, batch_id, wait=0):
            disk.fill(leave=MB)
            return client.get(f"/v1/batches/{batch_id}")

        monkeypatch.setattr("fcntl.flock", lambda *_: None)
        monkeypatch.setattr("headrace.run.batch_runner.POLL_SECONDS", 0.05)
        monkeypatch.setattr("headrace.run.host.REMOTE_DISK_WAIT_SECONDS", 0.2)
        disk.fill(leave=MB)
        refused = run(jsonl(numbered(2)))
        assert (refused.status, "disk has no room" in refused.text) == (2, True)
        disk.release()
        with monkeypatch.context() as filling:
            filling.setattr(ServiceClient, "batch", fill_and_poll)
            stalled = run(jsonl(numbered(2)))
        assert (stalled.status, "disk is full" in stalled.text) == (2, True)
        assert "The run is waiting. The service answers 503: The database's disk" in caplog.text
        disk.release()
        resumed = run(jsonl(numbered(2)))
        assert (resumed.status, "Resuming" in resumed.text) == (0, True)
