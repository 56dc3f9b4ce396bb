"""A table as people save it reads as a clean one does, or is refused with the cause."""

import gzip
import io
import re
import zipfile
from datetime import date, datetime

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from headrace.tables.reading import ReadOptions, open_table
from jobs.files.compression import expand
from jobs.model.errors import ConfigurationError
from tests.support.tables import csv_text, workbook

HEADER = ["id", "text"]
ROWS = [["007", 'Café, "open"; {late}'], ["1.50", "two\nlines"], ["", " =padded "]]
CLEAN = csv_text([HEADER, *ROWS], lineterminator="\n")


def read(name, content, wanted=("text",), **options):
    """Return a table's header and rows."""
    file = io.BytesIO(content.encode() if isinstance(content, str) else content)
    file = expand(file) if name.endswith(".gz") else file
    with open_table(name, file, ReadOptions(wanted, **options), None) as table:
        columns = range(len(table.columns))
        rows = [row for b in table.blocks() for row in zip(*map(b.column, columns), strict=True)]
        assert table.num_rows == len(rows)
        return [table.columns, *map(list, rows)]


SAVED = {
    "crlf": csv_text([HEADER, *ROWS]),
    "cr": csv_text([HEADER, *ROWS], lineterminator="\r", quoting=1),
    "mixed line ends": CLEAN.replace("text\n", "text\r\n"),
    "no last line end": CLEAN.removesuffix("\n"),
    "semicolons": csv_text([HEADER, *ROWS], delimiter=";"),
    "tabs": csv_text([HEADER, *ROWS], delimiter="\t"),
    "pipes": csv_text([HEADER, *ROWS], delimiter="|"),
    "all quoted, with a bom": "\ufeff" + csv_text([HEADER, *ROWS], quoting=1),
    "spaces after commas": re.sub('(?<="),(?=")', ", ", csv_text([HEADER, *ROWS], quoting=1)),
    "utf-16": csv_text([HEADER, *ROWS], delimiter="\t").encode("utf-16"),
    "empty rows": "\n,\n" + CLEAN.replace("text\n", "text\n\n   \n,\n") + ",\n\n",
    "a title": "Tickets\n\n" + CLEAN,
    "a padded title": '"Tickets, May",\n,\n' + CLEAN,
    "a title that is a column's name": "Text\n" + CLEAN,
    "a title with a stray quote": '"Best" tickets\n' + CLEAN,
    "comments": "# Exported: today\n# By: a script\n" + CLEAN,
    "a sep line": "sep=;\n" + csv_text([HEADER, *ROWS], delimiter=";"),
    "empty columns": csv_text([["", *row, "", ""] for row in (HEADER, *ROWS)]),
    "a separator after the header": CLEAN.replace("text\n", "text,\n"),
    "a separator after each row": csv_text([HEADER, *([*row, ""] for row in ROWS)]),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_csv_file_as_people_save_it_reads_as_a_clean_one(way):
    assert read("t.csv", SAVED[way]) == [HEADER, *ROWS]


CELLS = st.text(st.sampled_from("a0 ,;|\t\"'\r\n\0é{}"), max_size=6)


@given(st.lists(st.tuples(CELLS.map("x{}".format), CELLS), min_size=1), st.sampled_from(",;\t|"))
def test_any_cells_come_back_exactly(rows, delimiter):
    rows = [HEADER, *map(list, rows)]
    # A cell with a tab for each line break cannot be told from whole rows between plain quotes.
    assume(delimiter != "\t" or not any({"\t", "\n"} <= set("".join(row)) for row in rows))
    assert read("t.csv", csv_text(rows, delimiter=delimiter)) == rows


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('text\nhello, world\n"a, b"\nc; d\n', [["text"], ["hello, world"], ["a, b"], ["c; d"]]),
        ("Price, EUR;text\n1,5;a, b\n", [["Price, EUR", "text"], ["1,5", "a, b"]]),
        (",text\n0,a\n", [["", "text"], ["0", "a"]]),
        ("ID,Text \n1,a\n", [["ID", "Text "], ["1", "a"]]),
        ("kind,text\ntext,text\n", [["kind", "text"], ["text", "text"]]),
        ("id,text\n1,a 5\" nail\n2,'tis\n", [HEADER, ["1", 'a 5" nail'], ["2", "'tis"]]),
        ('id\ttext\n1\t"Hi" he said\n2\t"No\n', [HEADER, ["1", '"Hi" he said'], ["2", '"No']]),
        ('id\ttext\n1\t"So\n2\tsad"\n', [HEADER, ["1", '"So'], ["2", 'sad"']]),
        ("id, text,n\n1, a,2\n", [["id", " text", "n"], ["1", " a", "2"]]),
        ("id,text,\n1,a,note\n2,b,\n", [[*HEADER, ""], ["1", "a", "note"], ["2", "b", ""]]),
        ("Tickets, May\nid,text,n\n1,a,2\n", [[*HEADER, "n"], ["1", "a", "2"]]),
        (",text\n0,text\n", [["", "text"], ["0", "text"]]),
        ("text,kind,\na,text,b\n", [["text", "kind", ""], ["a", "text", "b"]]),
        ("id,text\nNA,null\n", [HEADER, ["NA", "null"]]),
    ],
)
def test_what_only_looks_like_structure_is_data(content, expected):
    assert read("t.csv", content) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", 'id,text\n1,"a\n2,b\n', "line 2 has a stray quote"),
        ("t.csv", 'id,text\n1,a\n2,"b\n3,"c" d\n', "line 3 has a stray quote"),
        (
            "t.csv",
            "id,text\n1,a\n2,b, c\n3,d, e\n",
            r"line 3 has 3 cell\(s\), and the header has 2",
        ),
        ("t.csv", "id,text\n1,a\nand more\n", "line 3 has 1 cell"),
        ("t.csv", "id,text,\n1,a, b,\n", "line 2 has 4 cell"),
        ("t.csv", "id,text,note\n1,a,\n2,b, c,\n", "line 3 has 4 cell"),
        ("t.csv", "id,text,note\n1,a, b,\n2,c,d\n", "line 2 has 4 cell"),
        ("t.csv", ",kind,body\n0,text,a\n", "more than a title"),
        ("t.json", '{"text": {"0": "a", "1": "b"}}', "single JSON object"),
        ("t.csv", "id,kind,body\n1,text,a\n2,link,b\n", r"row 1 \('id, kind, body'\) above it"),
        ("t.csv", CLEAN.encode("cp1252"), "not UTF-8 .* --encoding"),
        ("t.csv", "", "no rows"),
        ("t.csv", "id,text\n,\n", "no rows"),
        ("t.csv.gz", gzip.compress(CLEAN.encode())[:-12], "damaged"),
        ("t.jsonl", '{"text": "a"}\n{"text": "b",}\n', "line 2 is not JSON"),
        ("t.jsonl", '[{"text": "a"}]', "line 1 is not an object"),
        ("t.jsonl", "[" * 100_000, "nested too deeply"),
        ("t.parquet", CLEAN, "not a Parquet file"),
        ("t.xlsx", CLEAN, "not an xlsx workbook"),
        ("t.xlsx", workbook({"a": [HEADER, [1, "=A2"]]}), "formula in B2 has no saved result"),
        ("t.xlsx", workbook({"a": [HEADER, [1, 2]], "b": [HEADER]}), "choose one with --sheet"),
        ("t.xls", CLEAN, "should end in"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_a_file_that_is_broken_or_ambiguous_is_refused_with_the_cause(name, content, message):
    with pytest.raises(ConfigurationError, match=f"Cannot read {name}: .*{message}"):
        read(name, content)


def test_gzip_an_encoding_and_a_limit_apply():
    content = gzip.compress(f'{CLEAN}"broken'.encode("cp1252"))
    assert read("T.CSV.gz", content, encoding="cp1252", limit=2) == [HEADER, *ROWS[:2]]
    with_bom = f"\ufeff{CLEAN}"
    assert read("t.csv", with_bom, encoding="utf-8") == [HEADER, *ROWS]


def test_json_lines_have_the_keys_of_all_their_lines():
    content = '\ufeff{"text": "a\u2028b"}\r\n\r\n{"n": [1], "text": null}\r\n{}'
    assert read("t.jsonl", content) == [["text", "n"], ["a\u2028b", None], [None, [1]], [None] * 2]


def test_a_workbook_gives_the_values_that_it_shows():
    def edit(book):
        book["Data"]["B4"].number_format = "000\\-00"
        book["Old"].sheet_state = "hidden"

    noon = datetime(2024, 5, 1, 12)
    rows = [
        ["Tickets"],
        [],
        [None, "id", "text", "at"],
        [None, 501, "a_x000D_\n_x1080_", noon.date()],
    ]
    rows += [[], [None, "007", "#N/A", noon], [None, 1.5, True]]
    content = workbook({"Notes": [["Read me"]], "Old": [HEADER], "Data": rows}, edit)
    assert read("t.xlsx", content) == [
        ["id", "text", "at"],
        ["005-01", "a\r\n_x1080_", date(2024, 5, 1)],
        ["007", "#N/A", noon],
        [1.5, True, None],
    ]


def test_a_sheet_can_be_chosen():
    content = workbook({"a": [HEADER, ["1", "x"]], "b": [HEADER, ["2", "y"]]})
    assert read("t.xlsx", content, sheet="b") == [HEADER, ["2", "y"]]
    with pytest.raises(ConfigurationError, match=r"no sheet 'c'; it has \['a', 'b'\]"):
        read("t.xlsx", content, sheet="c")


def with_xml(content, changes):
    source = zipfile.ZipFile(io.BytesIO(content))
    with zipfile.ZipFile(changed := io.BytesIO(), "w") as target:
        for name in source.namelist():
            xml = source.read(name).decode()
            for pattern, replacement in changes.items():
                xml = re.sub(pattern, replacement, xml)
            target.writestr(name, xml)
    return changed.getvalue()


def test_a_formula_gives_its_saved_result_unless_that_is_a_placeholder():
    content = workbook({"a": [HEADER, ["=1-1", "x"], ["=A9", "y"]]})
    # The sheet's size is also made wrong, as some programs save it.
    changes = {"(?<=1-1</f>)<v ?/?>(</v>)?": "<v>0</v>", 'r="A3"': 'r="A3" t="str"', "A1:B3": "A1"}
    calculated = with_xml(content, changes | {'fullCalcOnLoad="1"': ""})
    assert read("t.xlsx", calculated) == [HEADER, [0, "x"], [None, "y"]]
    with pytest.raises(ConfigurationError, match="formula in A2 has no saved result"):
        read("t.xlsx", with_xml(content, changes))


def test_what_is_left_out_is_noted():
    file = io.BytesIO(b'Title\nid,text,\n1,a,\n""\n\n2,b, c\n\n')
    with open_table("t.csv", file, ReadOptions(["text"]), None) as table:
        assert table.notes == [
            "skipped row 1 ('Title'), above the header",
            "column 3 has values, and no name in the header",
            "left out 2 empty row(s)",
        ]
