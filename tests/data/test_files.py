"""Files as people save them give the same tokens as clean ones, or an error that names the cause."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorakeet_trainer.data import json_rows
from lorakeet_trainer.data.csv_rows import csv_rows
from tests.support.project import jsonl

ROWS = [
    {"prompt": "Who; or what, sings?", "completion": "007"},
    {"prompt": 'Say "é"', "completion": "two\nlines"},
    {"prompt": "NA", "completion": "1.10"},
]


def table(separator=",", header=("prompt", "completion"), rows=ROWS, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **options).writerows([header, *map(dict.values, rows)])
    return text.getvalue()


def arrow(write):
    sink = pyarrow.BufferOutputStream()
    write(pyarrow.Table.from_pylist(ROWS), sink)
    return sink.getvalue().to_pybytes()


def windows(text):
    return "\ufeff" + text.replace("\n", "\r\n")


SAME = {
    "windows.jsonl": windows(jsonl(ROWS)),
    "blank-lines.jsonl": "\n" + jsonl(ROWS).replace("\n", "\n  \n").rstrip(),
    "joined.jsonl": windows(jsonl(ROWS[:1])) + windows(jsonl(ROWS[1:])),
    "UPPER.JSONL.GZ": gzip.compress(jsonl(ROWS).encode()),
    "array.json": json.dumps(ROWS),
    "indented.json": windows(json.dumps(ROWS, indent=2, ensure_ascii=False)),
    "really-lines.json": jsonl(ROWS),
    "clean.csv": table(),
    "excel.csv": windows(table(";")),
    "old-mac.csv": table().replace("\n", "\r"),
    "stated.csv": "sep=;\n" + table(";"),
    "tabs.tsv": table("\t"),
    "pipes.csv": table("|"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "case.csv": table(header=(" Prompt", "COMPLETION ")),
    "title.csv": "Training data, March\n\n" + table(),
    "padded-title.csv": "Export;\n;\n" + table(";") + ";\n;\n",
    "title-text.csv": "Text,\n" + table(),
    "index.csv": table(
        header=("", "prompt", "completion", ""), rows=[{"i": i} | row | {"x": ""} for i, row in enumerate(ROWS)]
    ),
    "joined.csv": table(rows=ROWS[:1]) + table(rows=ROWS[1:]),
    "spaced.csv": 'prompt, completion\n"Who; or what, sings?", 007\n"Say ""é""", "two\nlines"\nNA, 1.10\n',
    "rows.csv.gz": gzip.compress(table().encode()),
    "rows.parquet": arrow(pyarrow.parquet.write_table),
    "rows.arrow": arrow(pyarrow.feather.write_feather),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_rows_in_any_form(project, name):
    project.write("rows.jsonl", jsonl(ROWS))
    project.write(name, SAME[name])
    assert project.examples(data={"uri": name}) == project.examples()
    assert "⟦007<|im_end|>⟧" in project.texts(data={"uri": name})[0]


REFUSED = {
    "latin.csv": (table().encode("cp1252"), "line 3: not UTF-8"),
    "utf16.jsonl": (jsonl(ROWS).encode("utf-16"), "line 1: not UTF-8"),
    "latin.json": (json.dumps(ROWS, indent=1, ensure_ascii=False).encode("cp1252"), "line 7: not UTF-8"),
    "comma.csv": ("prompt,completion\na,b\nc,d, and e\n", "line 3: the row has 3 cells and the header has 2"),
    "short.csv": ('prompt,completion\n"a\nb",c\nd\n', "line 4: the row has 1 cells"),
    "open-quote.csv": ('prompt,completion\na,"b\nc,d\n', "line 2: a quoted cell is not closed"),
    "twice.csv": ("prompt,completion,Prompt\na,b,c\n", "'prompt' appears twice"),
    "unknown.csv": (
        "My export\n\nquestion;answer\na;b\n",
        "line 4: unrecognised row with the columns 'question', 'answer'",
    ),
    "text-title.csv": ("Text,\nquestion,answer\na,b\n", "columns 'question', 'answer'"),
    "text-cell.csv": ("question,answer\nWhich type?,TEXT\nWhere?,Paris\n", "columns 'question', 'answer'"),
    "kto.csv": ("prompt,completion,label\nq,bad,False\n", "marks this answer as bad"),
    "header-only.csv": ("prompt,completion\n", "has no rows"),
    "empty.jsonl": ("", "has no rows"),
    "cut.json": (json.dumps(ROWS, indent=1)[:-30], "not valid JSON"),
    "comma.json": (json.dumps(ROWS, indent=1).replace("},", "}", 1), "line 6: not valid JSON: expected ','"),
    "bad-row.json": (json.dumps([*ROWS, {}], indent=1), "line 14: unrecognised"),
    "deep.json": ("[" * 100_000, "nested more than 64"),
    "cut.jsonl.gz": (gzip.compress(jsonl(ROWS).encode())[:-12], "cannot read the file"),
    "not.parquet": ("hello", "not valid Parquet"),
    "book.xlsx": ("PK", "not a valid workbook"),
    "book.xls": ("old", "cannot tell the format"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_read_rightly(project, name):
    content, cause = REFUSED[name]
    project.write(name, content)
    message = project.refusal("InvalidDataset", data={"uri": name})
    assert name in message and cause in message


def test_rows_under_a_key(project):
    project.write("rows.jsonl", jsonl(ROWS))
    project.write("nested.json", json.dumps({"version": 1.5, "test": [{"text": "no"}], "pairs": ROWS, "z": {}}))
    assert project.examples(data={"uri": "nested.json", "jsonKey": "pairs"}) == project.examples()
    assert "one of: 'version', 'test', 'pairs'" in project.refusal(
        "InvalidDataset", data={"uri": "nested.json", "jsonKey": "x"}
    )


def test_a_text_file_has_a_row_on_each_line(project):
    project.write("notes.log", windows("red blue\n\nseed\n"))
    assert project.texts(data={"uri": "notes.log", "format": "text"}) == ["<s>⟦red blue</s>⟧", "<s>⟦seed</s>⟧"]


def test_a_template_finds_its_header_below_a_title(project):
    project.write("a.csv", "Birds of note\nName;Call\nkea;keee-aa\n")
    assert project.texts(data={"uri": "a.csv", "template": {"text": "{{ name }}: {{ call }}"}}) == [
        "<s>⟦kea: keee-aa</s>⟧"
    ]


CELLS = st.text(st.sampled_from(list('ab ,;\t|"\né0')), max_size=8).map("x{}".format)


@given(
    st.lists(st.builds(lambda a, b: {"prompt": a, "completion": b}, CELLS, CELLS), max_size=25),
    st.sampled_from(",;\t|"),
)
def test_any_cells_come_back_as_written(rows, separator):
    lines = io.StringIO(table(separator, rows=rows))
    assert [row for _, row in csv_rows(lines, lambda names: "prompt" in names, lambda *_: None)] == rows


SCALARS = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False, allow_infinity=False), st.text()
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
)


@given(st.lists(VALUES, max_size=6), st.integers(1, 9), st.sampled_from([None, 1]))
def test_streamed_json_equals_json_loads_wherever_a_chunk_ends(values, chunk, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK", chunk)
        rows = json_rows.json_rows(io.StringIO(json.dumps(values, indent=indent)), None, bool, print)
        assert [row for _, row in rows] == values
