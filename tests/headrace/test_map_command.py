"""`headrace map` as a real process, with real models and servers."""

import json
import signal
import sqlite3
from contextlib import closing, suppress

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.support.llama_server import KEY, LlamaServer
from tests.support.tables import csv_text, read_rows
from tests.support.tiny_encoder import MAX_LENGTH, save_encoder
from tests.support.upstream import ScriptedServer
from tests.support.waiting import eventually

LABELS = ["bill", "billing", "tech"]
ASK_LABEL = "--prompt", "{text}", "--choices", ",".join(LABELS)


@pytest.fixture
def table(tmp_path):
    def table(texts):
        rows = [["id", "text"], *([f"{number:04}", text] for number, text in enumerate(texts))]
        (path := tmp_path / "in.csv").write_text(csv_text(rows))
        return path

    return table


def test_from_table_to_table_with_no_server(headrace, tiny_model, table, tmp_path):
    texts, output = ["one", "two " * 500, "three"], tmp_path / "out.csv"
    command = "map", table(texts), *ASK_LABEL, "--output", output, "--model", tiny_model
    assert headrace(*command, "--max-context", 256).wait() == 1
    first, long, last = read_rows(output)
    assert (long["answer"], long["error"][:23]) == ("", "context_length_exceeded")
    assert all(
        r["answer"] in LABELS and 1 / 3 <= float(r["confidence"]) <= 1 for r in (first, last)
    )
    assert [path.name for path in (tmp_path / "out.csv.headrace").iterdir()] == ["prompts.db"]

    again = headrace(*command, "--max-context", 256, "--truncate")
    assert (again.wait(), "2 of 3 rows keep their answers" in again.output) == (0, True)
    rows = read_rows(output)
    assert (rows[::2], rows[1]["text"], rows[1]["answer"] in LABELS) == (
        [first, last],
        texts[1],
        True,
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.csv"]


@pytest.mark.long
def test_killed_three_times_it_has_every_row_once_and_repeats_none(
    headrace, tiny_model, table, tmp_path
):
    texts, output = [f"row {number}" for number in range(2000)], tmp_path / "out.jsonl"
    (schema := tmp_path / "schema.json").write_text('{"type": "string", "pattern": "^[a-z]{30}$"}')
    command = ["map", table(texts), "--prompt", "{text}", "--schema", schema, "--output", output]
    command += ["--model", tiny_model, "--temperature", 2]
    command += ["--max-batch-requests", 800, "--max-batch-size", 16]

    def finished():
        """Return the answers in the service's database, by their rows' texts."""
        path = f"file:{output}.headrace/headrace.db?mode=ro"
        with suppress(sqlite3.OperationalError), closing(sqlite3.connect(path, uri=True)) as db:
            found = db.execute("SELECT body, result FROM jobs WHERE status = 'completed'")
            return [
                (
                    json.loads(body)["messages"][0]["content"].rpartition("\n")[2],
                    json.loads(json.loads(result)["choices"][0]["message"]["content"]),
                )
                for body, result in found
            ]
        return []

    for enough in (300, 800, 1500):
        run = headrace(*command)
        eventually(lambda least=enough: len(finished()) >= least, pause=0.05)
        run.process.send_signal(signal.SIGKILL)
        assert (run.wait(), output.exists()) == (-signal.SIGKILL, False)
    before = finished()
    assert len(dict(before)) == len(before) < len(texts)
    assert headrace(*command).wait() == 0
    rows = read_rows(output)
    assert [(row["id"], row["text"]) for row in rows] == [
        (f"{n:04}", t) for n, t in enumerate(texts)
    ]
    # The answers are sampled with no seed, so a row that ran again would differ.
    assert len({row["answer"] for row in rows}) > 1900
    assert set(before) <= {(row["text"], row["answer"]) for row in rows}


@pytest.mark.long
def test_a_row_that_leaves_no_room_for_its_answer_is_truncated(
    headrace, tiny_model, table, tmp_path
):
    command = "map", table(["x" * 175]), "--prompt", "{text}", "--output", tmp_path / "out.csv"
    (schema := tmp_path / "schema.json").write_text('{"type": "string", "pattern": "^[a-z]{30}$"}')
    options = "--schema", schema, "--model", tiny_model, "--max-context", 290
    first = headrace(*command, *options)
    assert (first.wait(), "1 failed with cut_off" in first.output) == (1, True)
    assert headrace(*command, *options, "--truncate").wait() == 0


def test_rows_are_shown_in_a_locale_that_lacks_their_letters(headrace, table):
    with ScriptedServer() as server:
        options = "--prompt", "{text}", "--limit", 1, "--model", f"m={server.url}"
        run = headrace("map", table(["café"]), *options, env={"PYTHONIOENCODING": "ascii"})
        assert (run.wait(), "Re: caf\\xe9" in run.output) == (0, True)


@pytest.mark.long
def test_vectors_are_those_of_sentence_transformers(headrace, table, tmp_path):
    oracle, output = save_encoder(model := tmp_path / "encoder"), tmp_path / "out.parquet"
    texts = [f"text {number}" for number in range(100)]
    texts[70] = "x" * 2 * MAX_LENGTH
    command = "map", table(texts), "--embed", "{text}", "--output", output, "--model", model
    assert headrace(*command, "--dtype", "float32").wait() == 1
    assert pq.read_table(output)["embedding"].null_count == 1
    assert headrace(*command, "--dtype", "float32", "--truncate").wait() == 0
    vectors = pq.read_table(output)["embedding"].to_pylist()
    np.testing.assert_allclose(vectors, oracle.encode(texts), atol=1e-4)


@pytest.mark.long
def test_an_upstream_gives_a_confidence_only_if_it_can(headrace, shared_server, table, tmp_path):
    command = "map", table(["one", "two"]), *ASK_LABEL, "--output", (output := tmp_path / "o.jsonl")
    assert headrace(*command, "--model", f"m={shared_server.client().base_url}").wait() == 0
    assert [(r["answer"] in LABELS, r["confidence"] > 0) for r in read_rows(output)] == [(1, 1)] * 2
    with LlamaServer() as llama:
        assert headrace(*command, "--model", f"m={llama.url}", "--upstream-key", KEY).wait() == 0
    assert [(r["answer"] in LABELS, r["confidence"]) for r in read_rows(output)] == [(1, None)] * 2


@pytest.mark.long
def test_an_estimate_counts_the_tokens_of_a_real_model(headrace, tiny_model, table):
    texts = [f"{number:04}" for number in range(1000)]
    options = "--model", tiny_model, "--estimate"
    run = headrace("map", table(texts), "--prompt", "{text}", "--choices", "a,b", *options)
    assert run.wait() == 0
    prompt = len("user: Answer with exactly one of these labels: a, b.\n\n0000assistant: ") + 2
    assert f"Tokens:   {prompt * 1000:,} in, 2,000 out" in run.output
