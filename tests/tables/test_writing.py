"""A table's own columns come out as they went in, and the new ones have their types."""

import gzip
import io
import json
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace.tables.reading import ReadOptions, open_table
from headrace.tables.table import BLOCK_ROWS, NewColumn
from headrace.tables.writing import write_table
from tests.support.tables import workbook

ANSWER = [NewColumn("answer", "string")]


def convert(name, content, output, added=ANSWER, values=("yes",)):
    """Return the table in the output's format, with the same new values in every row."""
    file = io.BytesIO(content.encode() if isinstance(content, str) else content)
    with open_table(name, file, ReadOptions(["text"]), None) as table:
        blocks = ((block, [[value] * len(block) for value in values]) for block in table.blocks())
        write_table(output, target := io.BytesIO(), table, added, blocks)
    return target.getvalue()


def as_parquet(table):
    pq.write_table(table, content := io.BytesIO(), row_group_size=1)
    return content.getvalue()


def from_parquet(content):
    return pq.read_table(io.BytesIO(content))


TYPED = pa.table(
    {
        "text": pa.array(["007", None], pa.large_string()),
        "small": pa.array([1, None], pa.int8()),
        "ratio": pa.array([0.1, float("nan")], pa.float32()),
        "price": pa.array([Decimal("1.50"), None]),
        "kind": pa.array(["a", "b"]).dictionary_encode(),
        "at": pa.array([1, None], pa.timestamp("ns", "UTC")),
        "events": pa.array([[{"on": 1}], []], pa.list_(pa.struct({"on": pa.timestamp("ns")}))),
        "took": pa.array([3600 * 10**9, None], pa.duration("ns")),
        "zero": pa.array([Decimal(0), None], pa.decimal128(20, 10)),
        "blob": [b"\xff\0", None],
    },
    metadata={"origin": "shop"},
)


def test_parquet_keeps_its_types_and_metadata():
    content = as_parquet(TYPED)
    original = from_parquet(content)
    written = from_parquet(convert("t.parquet", content, "o.parquet"))
    assert written.drop_columns("answer").schema.equals(original.schema)
    assert written.schema.metadata == {b"origin": b"shop"}
    assert written.drop_columns(["answer", "ratio"]).equals(original.drop_columns("ratio"))


def test_parquet_values_keep_their_digits_as_text():
    first, second = map(json.loads, convert("t.parquet", as_parquet(TYPED), "o.jsonl").splitlines())
    assert first == {
        "text": "007",
        "small": 1,
        "ratio": 0.1,
        "price": "1.50",
        "kind": "a",
        "at": "1970-01-01 00:00:00.000000001Z",
        "events": [{"on": "1970-01-01 00:00:00.000000001"}],
        "took": "1:00:00",
        "zero": "0.0000000000",
        "blob": "/wA=",
        "answer": "yes",
    }
    assert second["ratio"] is None


def test_csv_cells_stay_text_in_every_format():
    content = 'id,text\n007,"a\rb"\n1e3,=1+1\n'
    assert convert("t.csv", content, "o.csv") == b'id,text,answer\n007,"a\rb",yes\n1e3,=1+1,yes\n'
    assert gzip.decompress(convert("t.csv", content, "o.tsv.gz")).endswith(b"1e3\t=1+1\tyes\n")
    assert json.loads(convert("t.csv", content, "o.jsonl").splitlines()[0])["id"] == "007"
    zipped = convert("t.csv", content, "o.parquet.gz")
    assert from_parquet(zipped)["id"].to_pylist() == ["007", "1e3"]


def test_json_lines_keep_their_own_spelling():
    lines = '{"text":"\\u00e9", "n": 1.10, "big": 123456789012345678901234567890}\n{ }\n'
    assert convert("t.jsonl", lines, "o.jsonl").decode() == (
        '{"text":"\\u00e9", "n": 1.10, "big": 123456789012345678901234567890, "answer": "yes"}\n'
        '{"answer": "yes"}\n'
    )


@pytest.mark.parametrize("gap", [0, BLOCK_ROWS], ids=["in one block", "in two"])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2], [1, 2]),
        ([1, 2.5], [1.0, 2.5]),
        ([2**60 + 1, 2.5], [str(2**60 + 1), "2.5"]),
        ([2**70, 1], [str(2**70), "1"]),
        ([7, "007"], ["7", "007"]),
        ([True, 2.5], ["true", "2.5"]),
        ([{"a": 1}, {"b": ["x"]}], [{"a": 1, "b": None}, {"a": None, "b": ["x"]}]),
        ([{"a": [1.5]}, {"a": [True]}], ['{"a": [1.5]}', '{"a": [true]}']),
        ([{}, {}], ["{}", "{}"]),
        ([[1], ["a"]], ["[1]", '["a"]']),
        (["\ud83d", "a"], ["\\ud83d", "a"]),
    ],
    ids=ascii,
)
def test_a_column_gets_the_parquet_type_that_holds_all_its_values(values, expected, gap):
    lines = "\n".join(json.dumps({"text": v}) for v in [values[0], *[None] * gap, values[1]])
    first, *_, last = from_parquet(convert("t.jsonl", lines, "o.parquet"))["text"].to_pylist()
    assert repr([first, last]) == repr(expected)


def test_objects_with_ever_new_keys_are_kept_as_json():
    lines = [json.dumps({"text": {f"k{number // 8}": 1}}) for number in range(4000)]
    written = from_parquet(convert("t.jsonl", "\n".join(lines), "o.parquet"))
    assert written["text"][0].as_py() == '{"k0": 1}'


def test_ids_that_pandas_keeps_in_the_metadata_become_a_column():
    index = {"kind": "range", "name": "id", "start": 5, "stop": 9, "step": 2}
    described = json.dumps({"index_columns": [index], "columns": []})
    content = as_parquet(pa.table({"text": ["a", "b"]}, metadata={"pandas": described}))
    assert convert("t.parquet", content, "o.csv") == b"text,id,answer\na,5,yes\nb,7,yes\n"
    written = from_parquet(convert("t.parquet", content, "o.parquet"))
    assert written.schema.pandas_metadata["index_columns"] == ["id"]


def test_a_workbooks_dates_lose_no_time_of_day():
    day, noon = date(2024, 5, 1), datetime(2024, 5, 1, 12)
    content = workbook({"a": [["text", "mixed"], [day, day], [day, noon]]})
    written = from_parquet(convert("t.xlsx", content, "o.parquet")).to_pydict()
    assert (written["text"], written["mixed"]) == ([day] * 2, ["2024-05-01", "2024-05-01 12:00:00"])


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        *((text, f"'{text}") for text in ("=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\uff1d1")),
        *((value, str(value)) for value in (-5, -0.5, "-5", "+1", "a=1")),
    ],
)
def test_an_answer_that_a_spreadsheet_would_run_stays_text(value, cell):
    added = [NewColumn("=name", None)]
    written = convert("t.csv", "text\nx\n", "o.csv", added, [value])
    assert written.decode() == f"text,'=name\nx,{cell}\n"
    assert json.loads(convert("t.csv", "text\nx\n", "o.jsonl", added, [value]))["=name"] == value
