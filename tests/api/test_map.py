"""`headrace map` and `--estimate` against the API. The tests act as its tasks and its worker."""

import json
import re
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel
from typer.testing import CliRunner

from headrace.cli import app
from headrace.client import ServiceClient
from headrace.map.template import Template
from jobs.model.attempt import Outcome
from jobs.model.catalog import Catalog
from jobs.model.errors import Unavailable
from jobs.model.limits import Limits
from tests.support.api_client import chat
from tests.support.batches import jsonl
from tests.support.tables import csv_text, read_rows
from tests.support.upstream import completion

pytestmark = pytest.mark.stacks("embedded")

TOO_LONG = {"code": "context_length_exceeded", "message": "It does not fit."}
ECHO = "--prompt", "{text}"


def last_message(body):
    """Return the user's message, after any instruction that `map` has put before it."""
    return body["messages"][-1]["content"].rpartition("\n\n")[2]


def echo(body):
    """Answer with the prompt in capitals. Some words in it make the answer go wrong."""
    if "input" in body:
        if not body.get("truncate") and any("long" in text for text in body["input"]):
            return TOO_LONG
        data = [{"index": n, "embedding": [len(text), 0.5]} for n, text in enumerate(body["input"])]
        return {"data": data[::-1], "usage": {"prompt_tokens": len(data)}}
    if "long" in (text := last_message(body)):
        return TOO_LONG
    is_cut_off = "wordy" in text and body.get("max_tokens", 0) < 10
    return completion(text.upper(), "length" if is_cut_off else "stop")


@pytest.fixture
def command(client, queue, limits, tmp_path, monkeypatch):
    """Return a function that runs a command in a folder. Each poll runs the whole batch."""

    def work_and_poll(self, batch_id, wait=0, poll=ServiceClient.batch):
        queue.step_batches(limits)
        worker, claims = queue.take(500)
        command.bodies += [claim.body for claim in claims]
        replies = [(claim.attempt, command.reply(claim.body)) for claim in claims[::-1]]
        worker.finish([Outcome(a, None, r) if "code" in r else Outcome(a, r) for a, r in replies])
        return poll(self, batch_id)

    def command(*arguments):
        command.bodies = []
        arguments = *arguments, "--url", client.base_url
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        texts = {"text": result.stderr, "shown": result.stdout}
        return SimpleNamespace(status=result.exit_code, bodies=command.bodies, **texts)

    (command_folder := tmp_path / "files").mkdir()
    monkeypatch.chdir(command_folder)
    command.reply, command.folder = echo, command_folder
    monkeypatch.setattr(ServiceClient, "batch", work_and_poll)
    # The command's signal handlers must not replace pytest's.
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return command


@pytest.fixture
def run(command):
    """Return a function that maps a table of these texts, and adds the output's rows."""

    def run(texts, *options, output="out.csv"):
        rows = [["id", "text"], *([f"{number:03}", text] for number, text in enumerate(texts))]
        (command.folder / "in.csv").write_text(csv_text(rows))
        ended = command("map", "in.csv", "--output", output, *options)
        path = command.folder / output
        if path.exists():
            ended.rows = pq.read_table(path) if path.suffix == ".parquet" else read_rows(path)
        return ended

    return run


def column(ended, name):
    return [row[name] for row in ended.rows]


def error_codes(ended):
    return [error.partition(":")[0] for error in column(ended, "error")]


def test_every_row_comes_out_in_order_and_identical_prompts_run_once(run, command):
    ended = run(["b", "{id} {{a}}", "b"], "--prompt", "<{text}>", "--system", "Shout.")
    assert ended.status == 0
    assert ended.rows == [
        {"id": "000", "text": "b", "answer": "<B>", "error": ""},
        {"id": "001", "text": "{id} {{a}}", "answer": "<{ID} {{A}}>", "error": ""},
        {"id": "002", "text": "b", "answer": "<B>", "error": ""},
    ]
    assert len(ended.bodies) == 2
    messages = [{"role": "system", "content": "Shout."}, {"role": "user", "content": "<b>"}]
    assert {"messages": messages, "temperature": 0} in ended.bodies
    assert sorted(path.name for path in command.folder.iterdir()) == ["in.csv", "out.csv"]
    sampled = run(["b", "b"], *ECHO, "--temperature", 1)
    assert (len(sampled.bodies), "Every row will run again" in sampled.text) == (2, True)


def test_the_model_reads_an_accent_alike_however_it_was_stored(run):
    ended = run(texts := ["\xe9", "e\u0301"], *ECHO)
    assert (column(ended, "text"), list(map(last_message, ended.bodies))) == (texts, ["\xe9"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{a}, {b c}, {a}", "1, {a}, 1"),
        ('Like {"x": {"y": 1}}: {a}', 'Like {"x": {"y": 1}}: 1'),
        ('Like {{"x": {{"y": {a}}}}}', 'Like {"x": {"y": 1}}'),
        ("{{a}} {{{a}}} {} { } }{", "{a} {1} {} { } }{"),
    ],
)
def test_a_template_fills_columns_and_leaves_other_braces(text, expected):
    assert Template(text).render({"a": "1", "b c": "{a}"}) == expected


def test_running_again_tries_only_the_rows_that_failed(run, command):
    first = run(["a", "wordy", "too long", "b"], *ECHO)
    assert (first.status, column(first, "answer")) == (1, ["A", "", "", "B"])
    assert error_codes(first) == ["", "cut_off", "context_length_exceeded", ""]
    assert "1 failed with cut_off, such as row 2" in first.text
    assert "a larger --max-tokens or --truncate" in first.text

    assert run(["a"], *ECHO, "--model", "misspelt").status == 2
    assert "will be replaced with 1 rows" in run(["a", "b"], *ECHO, "--limit", 1).text
    second = run(["a", "wordy", "too long", "b"], *ECHO, "--max-tokens", 10)
    assert sorted(map(last_message, second.bodies)) == ["too long", "wordy"]
    assert (second.status, column(second, "answer")) == (1, ["A", "WORDY", "", "B"])

    # The rows have moved too, and each still gets its own answer.
    third = run(["b", "short", "wordy", "a"], *ECHO)
    assert list(map(last_message, third.bodies)) == ["short"]
    assert (third.status, column(third, "answer")) == (0, ["B", "SHORT", "WORDY", "A"])
    assert not (command.folder / "out.csv.headrace").exists()


def test_answers_to_another_question_or_of_another_model_are_never_reused(run, monkeypatch):
    assert run(["a", "wordy"], *ECHO).status == 1
    with monkeypatch.context() as patch:
        patch.setattr(ServiceClient, "catalog", lambda _: Catalog(["new"], "new"))
        changed = run(["a", "wordy"], *ECHO)
    assert (changed.status, "keep their answers" in changed.text) == (2, False)
    assert column(run(["a", "wordy"], "--prompt", "{text}!"), "answer") == ["A!", ""]
    assert column(run(["a", "wordy"], "--prompt", "{id}!"), "answer") == ["000!", "001!"]


@pytest.mark.parametrize("step", ["forget_batch", "remove"])
def test_a_run_that_is_stopped_between_its_steps_repeats_nothing(run, monkeypatch, step):
    def interrupt(_):
        raise KeyboardInterrupt

    texts, options = ["a", "long", *"bcdefgh"], ("--embed", "{text}")
    with monkeypatch.context() as patch:
        patch.setattr(f"headrace.run.state.RunState.{step}", interrupt)
        first = run(texts, *options)
    assert first.status == 130
    assert "unfinished run with another input" in run(texts[1:], *options).text
    second = run(texts, *options)
    assert column(second, "embedding") == ["[1.0, 0.5]", "", *["[1.0, 0.5]"] * 7]
    sizes = sorted(len(body["input"]) for body in first.bodies + second.bodies)
    assert sizes == [1] * 9 + [8, 9]


@pytest.mark.parametrize(
    ("limits", "options"),
    [
        (Limits(), ["--max-batch-requests", 3]),
        (Limits(), ["--max-file-bytes", 300]),
        (Limits(max_batch_requests=3), []),
        (Limits(max_file_bytes=300), []),
    ],
    ids=["our lines", "our bytes", "the service's lines", "the service's bytes"],
)
def test_a_table_past_the_limit_of_a_batch_becomes_several(run, client, limits, options):
    ended = run("abcdefgh", *ECHO, *options)
    assert (column(ended, "answer"), len(ended.bodies)) == (list("ABCDEFGH"), 8)
    batches = client.get("/v1/batches").json()["data"]
    assert sum(batch["status"] == "completed" for batch in batches) >= 3


def test_a_cancelled_batch_ends_the_run_and_its_rows_can_be_tried_again(run, client, monkeypatch):
    def cancel_and_poll(self, batch_id, wait=0, poll=ServiceClient.batch):
        client.post(f"/v1/batches/{batch_id}/cancel")
        return poll(self, batch_id)

    with monkeypatch.context() as patch:
        patch.setattr(ServiceClient, "batch", cancel_and_poll)
        cancelled = run("abc", *ECHO, "--max-batch-requests", 2)
    assert error_codes(cancelled) == ["batch_cancelled"] * 3
    assert column(run("abc", *ECHO), "answer") == list("ABC")


def test_an_outage_or_a_lost_batch_costs_no_earlier_answer(run, command, monkeypatch):
    faults = iter([None, Unavailable("It is down"), None, KeyboardInterrupt()])

    def upload(*arguments, upload=ServiceClient.upload):
        if fault := next(faults, None):
            raise fault
        return upload(*arguments)

    monkeypatch.setattr("headrace.run.batch_runner.POLL_SECONDS", 0.01)
    monkeypatch.setattr(ServiceClient, "upload", upload)
    stopped = run("abc", *ECHO, "--max-batch-requests", 1)
    assert (stopped.status, len(stopped.bodies)) == (130, 2)
    state = command.folder / "out.csv.headrace/run.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"batch_id": "batch_gone"}))
    resumed = run("abc", *ECHO)
    assert (column(resumed, "answer"), len(resumed.bodies)) == (list("ABC"), 1)


def test_a_label_is_whole_at_the_token_limit_unless_it_begins_another(run, command):
    command.reply = lambda body: completion(last_message(body), "length")
    ended = run(["yes", "no"], *ECHO, "--choices", "yes,no,none")
    assert (column(ended, "answer"), ended.rows[1]["error"][:7]) == (["yes", ""], "cut_off")


def test_every_property_that_a_schema_can_give_has_a_column(run, command):
    schema = {
        "$defs": {"base": {"properties": {"b": {"type": "integer"}}}},
        "$ref": "#/$defs/base",
        "properties": {"a": {"type": "string"}},
        "anyOf": [{"properties": {"c": {"type": "integer"}}}, {"required": ["a"]}],
        "required": ["d"],
    }
    (command.folder / "schema.json").write_text(json.dumps({"name": "mine", "schema": schema}))
    command.reply = lambda body: completion(last_message(body))
    answer = {"a": "x", "b": 1, "c": 2, "d": [3]}
    (row,) = run([json.dumps(answer)], *ECHO, "--schema", "schema.json", output="o.jsonl").rows
    assert list(row.items())[2:] == [*answer.items(), ("error", None)]


def test_labels_come_with_their_confidence_where_the_service_has_one(run, command):
    def reply(body):
        result = completion(label := last_message(body))
        found = {"a, b": 0.75, "c": 0.25} if label == "a, b" else None
        result["choices"][0]["choice_probabilities"] = found
        return result

    command.reply = reply
    ended = run(["a, b", "c", "d"], *ECHO, "--choices", '"a, b", c', "--column", "topic")
    assert list(ended.rows[0]) == ["id", "text", "topic", "confidence", "error"]
    assert column(ended, "topic") == ["a, b", "c", ""]
    assert column(ended, "confidence") == ["0.75", "", ""]
    assert "'d' is not one of the choices" in ended.rows[2]["error"]
    body = ended.bodies[0]
    assert (body["choice"], body["choice_probabilities"]) == (["a, b", "c"], True)
    assert '"a, b", c' in body["messages"][0]["content"]


class Dish(BaseModel):
    name: str
    price: float | None


class DinerReview(BaseModel):
    stars: int
    is_spam: bool = False
    dishes: list[Dish] = []
    either: int | str = 0
    replies: list["DinerReview"] = []


def test_a_schemas_properties_become_typed_columns(run, command):
    (command.folder / "schema.json").write_text(
        json.dumps(DinerReview.model_json_schema()), "utf-8-sig"
    )
    command.reply = lambda body: completion(last_message(body))
    full = {"stars": 4.0, "is_spam": True, "dishes": [{"name": "tea", "price": 2}], "either": "7"}
    texts = [json.dumps(full), '{"stars": 1}', '{"stars": "x"}', "{", '{"stars": 1e30}']
    ended = run(texts, *ECHO, "--schema", "schema.json", output="out.parquet")
    dish = pa.struct({"name": pa.string(), "price": pa.float64()})
    kinds = [pa.int64(), pa.bool_(), pa.list_(dish), pa.string(), pa.string(), pa.string()]
    assert ended.rows.column_names[2:] == [*DinerReview.model_fields, "error"]
    assert ended.rows.schema.types[2:] == kinds
    first, second, *failed = ended.rows.drop_columns(["id", "text"]).to_pylist()
    assert first == full | {"either": '"7"', "replies": None, "error": None}
    assert second == dict.fromkeys(second) | {"stars": 1}
    assert [(row["stars"], row["error"][:15]) for row in failed] == [(None, "schema_mismatch")] * 3
    assert '"stars"' in ended.bodies[0]["messages"][0]["content"]


def test_rows_to_embed_share_requests_and_a_bad_one_fails_alone(run):
    texts = ["x" * number for number in range(1, 101)]
    ended = run(texts, "--embed", "{text}", output="out.parquet")
    assert sorted(len(body["input"]) for body in ended.bodies) == [36, 64]
    assert ended.rows.schema.field("embedding").type == pa.list_(pa.float32())
    assert ended.rows["embedding"].to_pylist() == [[n, 0.5] for n in range(1, 101)]
    texts[70] = "long"
    ended = run(texts, "--embed", "{text}", output="out.jsonl")
    assert [number for number, row in enumerate(ended.rows) if row["error"]] == [70]
    assert column(ended, "embedding")[69:72] == [[70, 0.5], None, [72, 0.5]]
    ended = run(texts, "--embed", "{text}", "--truncate", output="out.jsonl")
    assert (ended.status, ended.bodies) == (0, [{"input": ["long"], "truncate": True}])


@pytest.mark.parametrize("options", [[], ["--max-tokens", 20]], ids=str)
def test_truncation_shortens_only_the_long_cells_and_leaves_room_to_answer(
    run, command, monkeypatch, options
):
    monkeypatch.setattr(ServiceClient, "context_length", lambda *_: 120)

    def reply(body):
        prompt = len(text := last_message(body))
        usage = {"prompt_tokens": prompt, "completion_tokens": min(20, 120 - prompt)}
        if "wordy" in text:
            return completion(text, "length", usage=usage | {"completion_tokens": 5})
        reason = "length" if prompt > 100 else "stop"
        return TOO_LONG if prompt >= 120 else completion(text, reason, usage=usage)

    command.reply = reply
    texts = ["short", "x" * 140, "y" * 3000, "z" * 110, "wordy" * 9]
    ended = run(
        texts, "--prompt", "<{text}|{id}>", "--truncate", "--max-request-bytes", 999, *options
    )
    assert column(ended, "text") == texts
    assert column(ended, "answer")[:2] == ["<short|000>", f"<{'x' * 78}|001>"]
    assert re.fullmatch(r"<y{70,94}\|002>", ended.rows[2]["answer"])
    assert "3 truncated to fit: row 2, 3, 4" in ended.text
    # Another limit than the context has cut this answer off, so a shorter prompt would not help.
    assert sum("wordy" in last_message(body) for body in ended.bodies) == 1


def test_a_row_beyond_the_limit_of_a_request_fails_alone(run):
    ended = run(["a", "b" * 1000], *ECHO, "--max-request-bytes", 999)
    assert (ended.status, column(ended, "answer")) == (1, ["A", ""])
    assert ended.rows[1]["error"].startswith("request_too_large")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--prompt", "{txt}"], "{txt} is not a column. The columns are 'id', 'text'"),
        (["--prompt", "{{text}}"], "names no column"),
        ([*ECHO, "--column", "id"], "already has a column 'id'"),
        ([*ECHO, "--column", "error"], "adds a column 'error' itself"),
        ([*ECHO, "--schema", "schema.json"], "already has a column 'id'"),
        ([*ECHO, "--schema", "example.json"], "is not a JSON schema"),
        ([*ECHO, "--schema", "impossible.json"], "no answer can match"),
        ([*ECHO, "--choices", "a b c"], "two or more different labels"),
        ([*ECHO, "--choices", f"a,{'b' * 2000}"], "at most 1024 characters"),
        ([*ECHO, "--embed", "{text}"], "exactly one of"),
        (["--prompt-file", "missing.txt"], "Cannot read missing.txt"),
        ([*ECHO, "--output", "out.xlsx"], "--output should end in"),
        ([*ECHO, "--output", "in.csv"], "not the input"),
        ([*ECHO, "--output", "missing/out.csv"], "There is no folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_option_is_refused_before_anything_runs(run, command, client, options, message):
    for name, schema in {
        "schema.json": {"properties": {"id": {"type": "string"}}},
        "example.json": {"city": "string"},
        "impossible.json": {"type": "integer", "minimum": 2, "maximum": 1},
    }.items():
        (command.folder / name).write_text(json.dumps(schema))
    ended = run(["a"], *options)
    assert ended.status == 2
    assert message in ended.text
    assert client.get("/v1/files").json()["data"] == []
    assert not list(command.folder.glob("out*"))


def test_an_output_can_be_mapped_again_with_a_prefix(run, command):
    run(["a"], *ECHO)
    (command.folder / "prompt.txt").write_bytes("\ufeffSay\r\n{Answer}\r\n".encode())
    again = "map", "out.csv", "--prompt-file", "prompt.txt", "--output", "again.jsonl"
    assert "already has a column 'error'" in command(*again, "--column", "second").text
    assert command(*again, "--column-prefix", "2_").status == 0
    (row,) = read_rows(command.folder / "again.jsonl")
    assert list(row.items())[-2:] == [("2_answer", "SAY\nA"), ("2_error", None)]


def test_a_column_before_a_long_constant_text_is_pointed_out(run):
    rubric, texts = "Mind the rules. " * 50, ["a" * 30, "b" * 30, ""]
    slow = run(texts, "--prompt", "{text}" + rubric).text
    assert re.search(r"800 constant characters after {text}.* by about 9\.9 times", slow)
    assert "1 of the rows have nothing in the template's columns" in slow
    assert "faster" not in run(texts, "--prompt", rubric + "{text} Which?").text


def test_a_limit_shows_the_first_rows_as_text(command):
    (command.folder / "in.csv").write_text("text\n[red]a\x1b[2J\nb\nc\n")
    ended = command("map", "in.csv", *ECHO, "--limit", 2)
    assert [line.split() for line in ended.shown.splitlines()] == [
        ["text", "answer", "error"],
        ["[red]a\\x1b[2J", "[RED]A\\x1b[2J"],
        ["b", "B"],
    ]
    assert (ended.status, len(ended.bodies), len(list(command.folder.iterdir()))) == (0, 2, 1)


# A text's kind shows in its length, over which the sample is spread evenly.
MIXED_TEXTS = [f"{kind}{n:04}" for kind in ("a", "b", "long", "wordy") for n in range(250)]


def test_an_estimate_of_a_table_runs_a_sample_and_writes_nothing(run, command):
    ended = run(MIXED_TEXTS * 2, *ECHO, "--estimate")
    assert (ended.status, len(ended.bodies)) == (0, 41)
    assert "Estimate for 2,000 rows (1,000 distinct), from 40 of them:" in ended.shown
    assert "Tokens:   5,250 in, 2,250 out" in ended.shown
    assert "Too long: 25.0% of the rows\n  Cut off:  25.0% of the rows" in ended.shown
    assert [path.name for path in command.folder.iterdir()] == ["in.csv"]


def test_an_estimate_of_a_batch_file_counts_its_invalid_lines_too(command):
    bodies = [chat(text, temperature=9 if text[0] in "ab" else 0) for text in MIXED_TEXTS]
    lines = [{"custom_id": number, "body": body} for number, body in enumerate(bodies)]
    (command.folder / "in.jsonl").write_bytes(jsonl(lines))
    shown = command("run", "in.jsonl", "--estimate").shown
    assert "Tokens:   1,750 in, 750 out" in shown
    assert "Too long: 25.0% of the lines\n  Cut off:  25.0% of the lines" in shown
    assert "Failed:   50.0% of the lines, such as with invalid_value: body.temperature" in shown


@pytest.mark.parametrize(
    ("name", "content"), [("t.csv", "text\na\n"), ("t.xlsx", "PK"), ("t.jsonl", '{"text": "a"}')]
)
def test_run_given_a_table_points_to_map(command, name, content):
    (command.folder / name).write_text(content)
    for options in (["--output", "out.jsonl"], ["--check"], ["--estimate"]):
        ended = command("run", name, *options)
        assert (ended.status, "use `headrace map`" in ended.text) == (2, True)
