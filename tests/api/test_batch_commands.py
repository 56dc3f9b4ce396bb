"""`headrace run` and `status` against the API. The tests act as its tasks and as its worker."""

import gzip
import json
import os
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from headrace.cli import app
from headrace.client import ServiceClient
from jobs.model.errors import Unavailable
from tests.support.batches import ids_of, jsonl, limited_answer, line, numbered

pytestmark = pytest.mark.stacks("embedded")


@pytest.fixture
def run(client, queue, tmp_path, monkeypatch):
    """Return a function that pipes content into `headrace run`. Each poll runs the whole batch."""

    def work_and_poll(self, batch_id, wait=0, poll=ServiceClient.batch):
        queue.step_batches()
        queue.answer(100, reply=limited_answer)
        return poll(self, batch_id)

    def run(content, *options):
        reader, writer = os.pipe()
        os.write(writer, content)
        os.close(writer)
        arguments = f"/dev/fd/{reader}", "--output", output, "--url", client.base_url, *options
        result = CliRunner().invoke(app, ["run", *map(str, arguments)], catch_exceptions=False)
        os.close(reader)
        lines = output.read_bytes().splitlines() if output.exists() else []
        return SimpleNamespace(status=result.exit_code, text=result.stderr, lines=lines)

    (output := tmp_path / "files" / "out.jsonl").parent.mkdir()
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
