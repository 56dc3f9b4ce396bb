import gzip
import json
import re
import signal
import sqlite3
from contextlib import closing

import pytest

from jobs.db.tables.webhooks import deliveries
from jobs.model.job import Tier
from tests.support.batches import ids_of, jsonl, line, numbered
from tests.support.servers import free_port
from tests.support.small_disk import MB, small_disk
from tests.support.tables import read_rows
from tests.support.waiting import eventually


@pytest.fixture
def files(tmp_path):
    (folder := tmp_path / "files").mkdir()
    return folder / "in.jsonl", folder / "out.jsonl"


def finished(output):
    with closing(sqlite3.connect(f"{output}.headrace/headrace.db")) as database:
        rows = database.execute("SELECT result FROM jobs WHERE status = 'completed'")
        return [json.loads(result) for (result,) in rows]


def test_from_file_to_file_with_no_server(headrace, tiny_model, files):
    source, output = files
    good = numbered(4, model=str(tiny_model), max_tokens=4)
    lines = [*good[:2], line("bad", temperature=9), *good[2:]]
    source.write_bytes(jsonl(lines))
    run = headrace("run", source, "--output", output)
    assert run.wait() == 1
    assert "4 of 5 lines succeeded and 1 failed" in run.output
    assert ids_of(read_rows(output)) == ids_of(lines)
    assert [item["response"]["status_code"] for item in read_rows(output)] == [
        200,
        200,
        400,
        200,
        200,
    ]
    assert sorted(source.parent.iterdir()) == [source, output]


@pytest.mark.parametrize(
    "how",
    [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.long)],
    ids=["ctrl-c", "kill"],
)
def test_the_same_command_resumes_and_repeats_no_finished_line(
    headrace, tiny_model, files, faults, how
):
    source, output = files
    lines = numbered(30, model="gpt-4o-mini", max_tokens=150, ignore_eos=True, temperature=1)
    # The first run finishes these short lines, and then hangs in a long one until it is stopped.
    for short in lines[:4]:
        short["body"]["max_tokens"] = 50
    faults.hang.write_text("100")
    source.write_bytes(jsonl(lines))
    command = ("run", source, "--output", output, "--model", tiny_model, "--max-batch-size", 2)
    first = headrace(*command, env=faults.env)
    first.wait_for("Serving")
    eventually(lambda: finished(output))
    first.process.send_signal(how)
    assert first.wait() == (130 if how == signal.SIGINT else -how)
    before = finished(output)
    assert len(before) < len(lines)
    assert not output.exists()

    source.write_bytes(jsonl(lines[1:]))
    changed = headrace(*command)
    assert (changed.wait(), "another input" in changed.output) == (2, True)

    # The same lines are the same input, also when they are compressed and on standard input.
    source.write_bytes(gzip.compress(jsonl(lines)))
    with source.open("rb") as stdin:
        resumed = headrace("run", "-", *command[2:], stdin=stdin)
    assert (resumed.wait(), "30 of the answers cut off" in resumed.output) == (0, True)
    assert ids_of(read_rows(output)) == ids_of(lines)
    after = [item["response"]["body"] for item in read_rows(output)]
    # The answers are sampled with no seed, so a line that ran again would differ.
    assert all(answer in after for answer in before)


@pytest.mark.long
@pytest.mark.parametrize("leave", [0, 50_000, MB], ids=["no room", "no schema", "no upload"])
def test_a_run_that_starts_on_a_full_disk_says_so(headrace, tiny_model, files, leave):
    files[0].write_bytes(jsonl(numbered(2, max_tokens=2)))
    with small_disk(32 * MB) as disk:
        command = "run", files[0], "--output", disk.path / "out.jsonl", "--model", tiny_model
        disk.fill(leave)
        run = headrace(*command)
        assert run.wait() == 2
        assert re.search(r"(is full|No space left).* the same command resumes$", run.output)
        disk.release()
        assert headrace(*command).wait() == 0


@pytest.mark.long
def test_a_run_whose_disk_fills_ends_and_later_resumes(headrace, tiny_model, files):
    lines = numbered(60, max_tokens=50, ignore_eos=True)
    files[0].write_bytes(jsonl(lines))
    with small_disk(32 * MB) as disk:
        output = disk.path / "out.jsonl"
        command = "run", files[0], "--output", output, "--model", tiny_model, "--max-batch-size", 2
        first = headrace(*command)
        first.wait_for("Serving")
        eventually(lambda: finished(output))  # The model may be ready before the file is stored.
        disk.fill()
        assert first.wait() == 2
        assert f"The disk that holds {output}.headrace is full" in first.output.splitlines()[-1]
        disk.release()
        resumed = headrace(*command)
        assert (resumed.wait(), "Resuming" in resumed.output) == (0, True)
        assert ids_of(read_rows(output)) == ids_of(lines)


@pytest.mark.long
def test_a_run_against_a_service_resumes_its_one_batch(headrace, shared_server, files):
    source, output = files
    client = shared_server.client()

    def count_batches():
        return len(client.get("/v1/batches", params={"limit": 100}).json()["data"])

    before = count_batches()
    source.write_bytes(jsonl(lines := numbered(8, max_tokens=4)))
    command = ("run", source, "--output", output, "--url", client.base_url.join("/v1"))
    # The queues are paused, so that the first run cannot end before it is killed.
    client.post("/v1/queues/pause").raise_for_status()
    try:
        first = headrace(*command)
        eventually(lambda: count_batches() > before)
        first.process.send_signal(signal.SIGSTOP)
        second = headrace(*command)
        assert (second.wait(), "Another run is writing" in second.output) == (2, True)
        first.kill()
    finally:
        client.post("/v1/queues/resume").raise_for_status()
    assert headrace(*command).wait() == 0
    assert ids_of(read_rows(output)) == ids_of(lines)
    assert count_batches() == before + 1


@pytest.mark.long
@pytest.mark.stacks("embedded")
def test_a_run_in_a_services_folder_leaves_the_webhooks_alone(
    headrace, tiny_model, files, queue, receivers
):
    source, output = files
    queue.submit(webhook_url=receivers().url)
    queue.answer(1, Tier.NORMAL)
    source.write_bytes(jsonl(numbered(1, max_tokens=1)))
    options = "--model", tiny_model, "--data-dir", queue.database.file.parent
    assert headrace("run", source, "--output", output, *options).wait() == 0
    with queue.database.read() as connection:
        assert connection.execute(deliveries.select()).one().attempts == []


@pytest.mark.long
def test_a_model_that_the_lines_name_and_that_cannot_load_points_to_the_option(
    headrace, files, tmp_path
):
    source, output = files
    source.write_bytes(jsonl(numbered(1, model=str(tmp_path))))
    run = headrace("run", source, "--output", output)
    assert (run.wait(), "--model runs them on another" in run.output) == (2, True)


@pytest.mark.parametrize(
    ("lines", "status", "pattern"),
    [
        (numbered(2), 0, "2 requests, of which 0"),
        ([line("a"), line("b", top_p=2)], 1, r"in.jsonl:2: body.top_p"),
        ([line("a"), None, line("a")], 2, r":2: The line is not an object.*\n.*:3: .* on line 1"),
        ([line("a") | {"url": "/v1/videos"}], 2, "should be /v1/chat/completions or"),
        ([line("a", **{"\x1b[2J\n": 1})], 1, r"body.\\x1b\[2J\\n is not"),
        ([line("a") | {"url": "https://a.invalid/"}], 2, "The url is 'https://a.invalid/'"),
        ([{"custom_id": 1, "body": {"prompt": "Once"}}], 0, "1 requests, of which 0"),
        ([], 2, "holds no request"),
    ],
)
def test_check_reports_each_problem_and_exits_by_the_worst(headrace, files, lines, status, pattern):
    files[0].write_bytes(jsonl(lines))
    run = headrace("run", files[0], "--check")
    assert run.wait() == status
    assert re.search(pattern, run.output)


@pytest.mark.long
def test_a_run_that_cannot_start_says_why_and_leaves_nothing(headrace, files, tmp_path):
    source, output = files
    source.write_bytes(jsonl([line("a", model="one"), line("b", model="two")]))
    (empty := tmp_path / "empty").mkdir()
    for arguments, words in [
        ((output, "--output", source), "Cannot read"),
        ((source,), "Give --output"),
        ((source, "--output", source), "not the input"),
        ((source, "--output", output), "choose one with --model"),
        ((source, "--output", tmp_path / "no" / "out", "--model", empty), "No such file"),
        ((source, "--output", output, "--model", empty), "config.json"),
        ((source, "--output", output, "--url", f"http://127.0.0.1:{free_port()}"), "Cannot reach"),
    ]:
        run = headrace("run", *arguments)
        assert run.wait() == 2
        assert words in run.output.splitlines()[-1]
        assert list(source.parent.iterdir()) == [source]


@pytest.mark.parametrize("draft", ["@x", "{model}"])
@pytest.mark.long
def test_a_draft_model_that_cannot_be_used_is_named(headrace, tiny_model, files, draft):
    source, output = files
    source.write_bytes(jsonl(numbered(1, model=str(tiny_model))))
    draft = draft.format(model=tiny_model)
    run = headrace("run", source, "--output", output, "--draft-model", draft)
    assert (run.wait(), "Cannot use --draft-model: " in run.output) == (2, True)
    assert " --model" not in run.output
