"""Each format gives the values that were typed, and names what it holds besides its rows."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import zipfile
from decimal import Decimal

import openpyxl
import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from lorakeet_trainer.data import json_rows, xlsx_rows
from tests.support.project import jsonl
from tests.support.reading import read, refusal, write

ROWS = [{"prompt": f"Size {number}, é?", "completion": f"00{number}"} for number in range(12)]
FRAME = pandas.DataFrame(ROWS)


@pytest.fixture
def file(tmp_path):
    return lambda name, content: write(tmp_path, {name: content}) / name


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}


@pytest.mark.parametrize("ending", COMPRESSORS)
def test_compressed_files_whole_joined_and_cut(file, ending):
    packed = COMPRESSORS[ending](jsonl(ROWS).encode())
    assert read(file(f"a.jsonl.{ending}", packed + packed)).rows == ROWS + ROWS
    assert read(file("download", packed), format="jsonl").rows == ROWS
    assert read(file(f"unpacked.jsonl.{ending}", jsonl(ROWS))).rows == ROWS
    assert read(file(f"a.csv.{ending}", COMPRESSORS[ending](FRAME.to_csv().encode()))).rows == ROWS
    for damaged in (packed[:-9], packed + packed[:10] + b"\xff" * 9 + packed[19:] + packed):
        assert "copy it again" in refusal(file(f"damaged.jsonl.{ending}", damaged))
    if ending != "zst":
        assert read(file(f"padded.jsonl.{ending}", (packed + bytes(10_000)) * 2)).rows == ROWS + ROWS


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("indent", [0, 2])
def test_json_as_pandas_writes_it(file, name, indent):
    shuffled = FRAME.sample(frac=1, random_state=0)
    for frame in (FRAME, FRAME[:1], shuffled, FRAME.set_axis(list("abcdefghijkl"))):
        for orient in ("columns", "index", "split", "records", "table"):
            rows = read(file(name, frame.to_json(orient=orient, indent=indent))).rows
            assert [{key: row[key] for key in row.keys() - {"index"}} for row in rows] == frame.to_dict("records")
    assert read(file(name, json.dumps(FRAME.to_dict("list"), indent=indent or None))).rows == ROWS


def test_one_row_is_not_taken_for_a_table(file):
    turns = [{"role": "user", "content": "a"}]
    pairs = [{"prompt": value, "completion": value} for value in (turns, turns[0])]
    for row in (*pairs, {"input_ids": [1, 2], "labels": [1, 2]}):
        assert read(file("a.json", json.dumps(row))).rows == [row]
    row = {"q": {"en": "a", "fr": "b"}, "a": {"en": "c", "fr": "d"}}
    assert read(file("a.json", json.dumps(row)), template={"text": "{{ q.en }} {{ a.fr }}"}).rows == [row]


def test_a_table_may_be_larger_than_a_row(file, monkeypatch):
    frame = pandas.DataFrame({"text": ["a" * (1 << 20)] * 9})
    assert read(file("a.jsonl", frame.to_json())).rows == frame.to_dict("records")
    monkeypatch.setattr(json_rows, "MAX_TABLE_CHARACTERS", 1 << 20)
    assert "orient='records', lines=True" in refusal(file("a.json", frame.to_json()))


def test_a_bad_first_line_of_jsonl_stays_one_bad_row(file):
    for first in ('[{"role": "user"}]', "[INFO] started", '{"a": {"b": 1'):
        rows = read(file("a.jsonl", f"{first}\n{jsonl(ROWS)}")).rows
        assert "line 1" in rows[0] and rows[1:] == ROWS


def test_other_keys_with_rows_are_named(file):
    found = read(file("a.json", json.dumps({"tags": ["a"], "old": ROWS[:2], "new": ROWS})), jsonKey="new")
    assert found.rows == ROWS and "1 (a.json: 'old' with 2)" in found.warnings["KeyIgnored"]


STRAY = 'prompt,completion\nSize?,"Large\nBrand?,Acme\nScreen?,12"\n'


@pytest.mark.parametrize("separator", "\t,;|")
def test_a_stray_quote_that_joins_rows_is_named(file, separator):
    path = file("a.tsv", table := STRAY.replace(",", separator))
    message = refusal(path) if separator == "\t" else read(path).warnings["StrayQuote"]
    assert all(part in message for part in ("a.tsv", "lines 2 to 4", 'quote (")', 'double each "'))
    mended = read(file("a.tsv", table.replace('"Large', '"""Large"')))
    assert [row["completion"] for row in mended.rows] == ['"Large', "Acme", '12"'] and not mended.warnings


@pytest.mark.parametrize(
    "table",
    [
        "system," + STRAY.replace("\n", "\n,", 3),
        STRAY.replace("Acme", "Acme,,"),
        STRAY.replace("Acme", '""'),
    ],
)
def test_empty_cells_do_not_hide_a_stray_quote(file, table):
    assert "joins lines 2 to 4" in refusal(file("a.tsv", table.replace(",", "\t")))


def test_a_cell_that_does_hold_rows_of_tabs_is_read_when_saved_with_commas(file):
    frame = pandas.DataFrame(rows := [{"prompt": "A table?", "completion": "Prices\ntea\t2\ncake\t3"}])
    assert "save the file with commas" in refusal(file("a.tsv", frame.to_csv(sep="\t", index=False)))
    found = read(file("a.csv", frame.to_csv(index=False)))
    assert found.rows == rows and not found.warnings


def test_cells_that_rightly_span_lines_give_no_warning(file):
    for separator, answer in (("\t", "def f():\n\treturn 1"), (",", "Dear Al\nThanks, Bo"), (",", "a\nb")):
        rows = [{"prompt": "q", "completion": answer}]
        found = read(file("a.csv", pandas.DataFrame(rows).to_csv(sep=separator)))
        assert found.rows == rows and not found.warnings


def test_a_header_cell_with_a_line_break(file):
    path = file("a.csv", 'Export\r\n"Customer\r\nquestion";"Our\nanswer"\r\na;b\r\nc\r\n')
    for gap in " \n":
        found = read(path, columns={"prompt": f"Customer{gap}question", "completion": f"Our{gap}answer"})
        assert list(found.rows[0].values()) == ["a", "b"] and "line 6: the row has 1 cells" in found.rows[1]
    assert read(path).rows[0] == {"Customer question": "a", "Our answer": "b"}
    assert read(file("b.csv", 'prompt,"completion\n"\na,b\n')).rows == [{"prompt": "a", "completion": "b"}]


def test_an_open_quote_in_a_title_or_a_cell_that_spans_lines_is_no_header(file):
    assert read(file("a.csv", '"Export\nprompt,completion\na,Text\n')).rows == [{"prompt": "a", "completion": "Text"}]
    assert read(file("b.csv", 'prompt,completion\n"a\n",Text\n')).rows == [{"prompt": "a\n", "completion": "Text"}]


def test_cells_with_no_column_name_are_named(file):
    found = read(file("a.csv", "prompt,,completion\na,Bonjour,b\n"))
    assert "column 2, which holds 'Bonjour'" in found.warnings["CellsIgnored"]
    found = read(file("a.csv", "a,b\nc,d\nprompt,completion\ne,f\n"))
    assert "the 2 rows above the header" in found.warnings["CellsIgnored"]


@pytest.mark.parametrize(
    ("form", "content"),
    [
        ("jsonl", jsonl(ROWS)),
        ("json", json.dumps(ROWS, indent=1)),
        ("csv", FRAME.to_csv(index=False)),
        ("csv", "My export\n" + FRAME.to_csv(index=False, sep="\t")),
    ],
)
def test_rows_in_a_text_file_are_refused_with_the_format_to_set(file, form, content):
    path = file("a.txt", content)
    assert f"set `format: {form}`, or `format: text`" in refusal(path)
    assert read(path, format=form).rows == ROWS
    assert read(path, format="text").texts == content.splitlines()


@pytest.mark.parametrize(
    ("form", "content"),
    [
        ("jsonl", '{"q": "a"}\n{"q": "b"}\n'),
        ("json", json.dumps(ROWS)),
        ("csv", "question, answer\na, b\n"),
        ("csv", "text,label\nWhere is my card?,card_arrival\n"),
        ("csv", "Where is my card today?\tIn the post\nAnd the PIN?\tIt follows\n"),
        (None, "Instruction, input, output\nThese three make up a step.\nIt repeats.\n"),
        (None, "Well, yes\nOh, no\nText, then\n"),
        (None, "\tif a:\n\tb\n\tc\n"),
        (None, "[Chorus]\n{softly} la la\n"),
    ],
)
def test_text_that_only_looks_like_rows_is_read_with_a_warning(file, form, content):
    found = read(path := file("a.txt", content))
    assert found.texts == content.splitlines() and not read(path, format="text").warnings
    assert f"looks like `format: {form}`" in found.warnings["ReadAsText"] if form else not found.warnings


@pytest.mark.parametrize(
    ("name", "save"), [("a.parquet", pyarrow.parquet.write_table), ("a.arrow", pyarrow.feather.write_feather)]
)
def test_numbers_in_typed_columns(tmp_path, name, save):
    single = pyarrow.float32()
    nan = float("nan")
    columns = {
        "single": pyarrow.array([0.1, nan], single),
        "half": pyarrow.array([0.1, None], single).cast(pyarrow.float16()),
        "double": pyarrow.array([0.1 + 0.2, nan]),
        "exact": pyarrow.array([Decimal("0.00000010"), Decimal(0)]),
        "coded": pyarrow.array([0.1, 0.1], single).dictionary_encode(),
        "nested": pyarrow.array([[{"x": 0.1}], [{"x": nan}]], pyarrow.list_(pyarrow.struct({"x": single}))),
        "pairs": pyarrow.array([[("x", 0.1)], []], pyarrow.map_(pyarrow.string(), single)),
    }
    save(pyarrow.table(columns), tmp_path / name)
    first, second = read(tmp_path / name).rows
    assert list(map(str, first.values())) == [
        *("0.1", "0.1", "0.30000000000000004", "0.00000010", "0.1", "[{'x': 0.1}]", "[('x', 0.1)]")
    ]
    assert list(map(str, second.values())) == ["None", "None", "None", "0.00000000", "0.1", "[{}]", "[]"]
    assert json.loads(json.dumps(first))["exact"] == 1e-7
    save(pyarrow.table([["a"], ["b"]], names=["text", "text"]), tmp_path / name)
    assert "'text' appears twice" in refusal(tmp_path / name)
    save(pyarrow.table({"until": pyarrow.array([3_000_000], pyarrow.date32())}), tmp_path / name)
    assert "export that column as text" in refusal(tmp_path / name)


def workbook(edit=lambda sheet: None, replace=(b"", b""), **sheets):
    """`edit` changes the last sheet, and `replace` its XML, for what only other programs write."""
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    edit(sheet)
    book.save(saved := io.BytesIO())
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(changed := io.BytesIO(), "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(*replace))
    return changed.getvalue()


HEADER = ["prompt", "completion"]
CELLS = [list(row.values()) for row in ROWS]


def test_a_workbook_gives_the_tokens_of_the_same_rows(project):
    project.write("rows.jsonl", jsonl(ROWS))
    FRAME.to_excel(project.folder / "a.xlsx")
    assert project.examples(data={"uri": "a.xlsx"}) == project.examples()


def test_sheets_titles_and_empty_rows(file):
    laid_out = [["Text"], [], [None, *HEADER], *([None, *cells] for cells in CELLS[:5]), [], [" "]]
    laid_out += [[None, *cells] for cells in CELLS[5:]]
    path = file("a.xlsx", workbook(About=[["Made by us"]], Pairs=laid_out, Old=[HEADER, ["a", None, None, "why?"]]))
    found = read(path)
    assert found.rows == ROWS and "2 (a.xlsx: 'About', a.xlsx: 'Old')" in found.warnings["SheetIgnored"]
    assert not read(path, sheet="pairs").warnings
    old = read(path, sheet="Old")
    assert old.rows == [{"prompt": "a", "completion": ""}] and "column 4" in old.warnings["CellsIgnored"]
    assert "one of: 'Sheet', 'About', 'Pairs', 'Old'" in refusal(path, sheet="New")
    assert "`sheet` is for Excel" in refusal(file("a.csv", "text\na\n"), sheet="Pairs")
    assert "'Prompt' appears twice" in refusal(file("b.xlsx", workbook(A=[["Prompt", *HEADER]])))
    assert read(file("c.xlsx", workbook(replace=(b'"A1:B13"', b'"A1"'), A=[HEADER, *CELLS]))).rows == ROWS


DAY = datetime.datetime(2024, 3, 9, 14, 5, 7)
SHOWN = [
    (4, "General", "4"),
    (0.1 + 0.2, "General", "0.3"),
    (1e-7, "General", "0.0000001"),
    (True, "General", "TRUE"),
    ("007", "@", "007"),
    ("a_x000D_\nb", "General", "a\nb"),
    (7, "000", "007"),
    (1.1, "0.00", "1.10"),
    (2.675, "0.00", "2.68"),
    (0.5, "#.##", ".5"),
    (0.15, "0%", "15%"),
    (-1234.5, '"$"#,##0.00', "-$1,234.50"),
    (-1234, "#,##0_);[Red](#,##0)", "(1,234)"),
    (9.5, "#,##0.00\\ [$€-407]", "9.50 €"),
    (12345, "0.00E+00", "1.23E+04"),
    (5551234567, "\\(000\\)\\ 000\\-0000", "(555) 123-4567"),
    (0.5, "# ?/?", "0.5"),
    (DAY.date(), "mm-dd-yy", "2024-03-09"),
    (DAY, "dd/mm/yyyy hh:mm", "09/03/2024 14:05"),
    (DAY, "[$-409]mmmm\\ d\\,\\ yyyy;@", "March 9, 2024"),
    (DAY.time(), "h:mm:ss AM/PM", "2:05:07 PM"),
    (datetime.timedelta(hours=26, minutes=3), "[h]:mm:ss", "26:03:00"),
]


def test_cells_are_read_as_the_sheet_shows_them(file):
    def set_formats(sheet):
        for cell, (_, number_format, _) in zip(sheet["A"][1:], SHOWN, strict=True):
            cell.number_format = number_format

    content = workbook(set_formats, A=[["text"], *([value] for value, _, _ in SHOWN)])
    assert read(file("a.xlsx", content)).texts == [text for _, _, text in SHOWN]


def test_a_merged_cell_belongs_to_each_of_its_rows(file):
    rows = [["system", *HEADER], ["Be brief", "a", "b"], [None, "c", "d"], [None, "e", "f"]]
    found = read(file("a.xlsx", workbook(lambda sheet: sheet.merge_cells("A2:A3"), A=rows)))
    assert [row["system"] for row in found.rows] == ["Be brief", "Be brief", ""]


def test_formulas(file):
    def answer(stored):
        return read(file("a.xlsx", workbook(replace=(b"<v />", stored), A=[HEADER, ["a", "=6*7"]]))).rows[0]

    assert answer(b"<v>42</v>") == {"prompt": "a", "completion": "42"}
    assert "row 2: the formula in B2 has no stored result" in answer(b"<v />")
    assert "no stored result" in answer(b"<v>0</v>")
    assert "B2 shows the error #N/A" in read(file("a.xlsx", workbook(A=[HEADER, ["a", "#N/A"]]))).rows[0]


def test_a_workbook_that_is_damaged_or_too_large(file, monkeypatch):
    assert "not a valid workbook" in refusal(file("a.xlsx", workbook(replace=(b"</sheetData>", b""), A=[HEADER])))
    monkeypatch.setattr(xlsx_rows, "MAX_WORKBOOK_BYTES", 1000)
    assert "save the sheet as CSV" in refusal(file("a.xlsx", workbook(A=[HEADER])))
