"""The ways in which rows give their images, and where in the text each one goes."""

import json

import datasets
import pandas
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from lorakeet.data import Dataset
from lorakeet.output import Output
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.images import IMAGE, Image
from lorakeet_trainer.data.markers import with_images
from lorakeet_trainer.data.proposal import propose_reading
from lorakeet_trainer.data.shapes import RowReader
from lorakeet_trainer.data.typed_row import read_typed_row
from tests.support.pictures import asking, data_url, encoded, parse, png, shown, with_pictures
from tests.support.turns import messages, suggested

PAIR = {"prompt": "q", "completion": "a"}
SLOT = {"type": "image"}
Q = {"type": "text", "text": "q"}
BLIND = "this llama model sees no images"
GRPO = {"grpo": {"rewards": [{"name": "right", "type": "exactMatch"}]}}


def talk(content, answer="a", **columns):
    return {"messages": messages(("user", content), ("assistant", answer))} | columns


@pytest.fixture
def read(tmp_path):
    return lambda *rows, **settings: parse(with_pictures(tmp_path, rows), **settings)


def test_the_values_of_a_column(read, tmp_path):
    wrapped = "\n".join([encoded(1)[:76], encoded(1)[76:]])
    values = ["1.png", ["1.png"], '["1.png"]', "['1.png', None]", {"path": "1.png", "bytes": None}, [{"url": "1.png"}]]
    values += [str(tmp_path / "1.png"), f"file://{tmp_path}/1.png", data_url(1), encoded(1), [wrapped]]
    result = read(*asking(*values, None, "", [], "[]", [None]))
    assert result.shown == ["[1]q|a"] * len(values) + ["q|a"] * 5 and not result.warnings
    assert encoded(1)[:30] not in json.dumps(result.columns) and result.columns[0]["image"] == "1.png"
    assert read(*(PAIR | {name: "2.png"} for name in ("Images", "IMG", "image_path"))).shown == ["[2]q|a"] * 3


@pytest.mark.parametrize(
    "part",
    [
        *(SLOT | {key: "1.png"} for key in ("image", "url", "path")),
        SLOT | {"base64": encoded(1), "text": None},
        {"image": "1.png"},
        {"type": "image_url", "image_url": data_url(1)},
        {"type": "image_url", "image_url": {"url": data_url(1), "detail": "auto"}},
        {"type": "input_image", "image_url": data_url(1), "detail": "auto"},
        SLOT | {"source": {"type": "base64", "media_type": "image/png", "data": encoded(1)}},
        {"inlineData": {"mimeType": "image/png", "data": encoded(1)}},
        {"fileData": {"mimeType": "image/png", "fileUri": "1.png"}},
        {"image": {"format": "png", "source": {"bytes": encoded(1)}}},
    ],
    ids=lambda part: "-".join(part),
)
def test_typed_parts(read, part):
    row = talk([Q, part, Q])
    result = read(row, {"messages": json.dumps(row["messages"])})
    assert result.shown == ["q[1]q|a"] * 2 and not result.warnings
    assert result.rows[0].messages[0].keys() == {"role", "content"}
    assert encoded(1)[:30] not in json.dumps(result.columns)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (talk("<image>\nq", image="1.png"), "[1]q|a"),
        (talk("q\r\n<image>", image="1.png"), "q[1]|a"),
        (talk("<image>\n<image>\n\nq", images=["1.png", "2.png"]), "[1][2]\nq|a"),
        (talk([SLOT | {"index": 1}, Q, SLOT | {"index": 0}], images=["1.png", "2.png"]), "[2]q[1]|a"),
        (talk([SLOT | {"path": "3.png"}, SLOT, Q], images=["1.png"]), "[3][1]q|a"),
        (talk([SLOT | {"path": "3.png"}, Q], images=["3.png"]), "[3]q|a"),
        (talk(f"q{IMAGE}", f"{IMAGE}a", image="1.png", system=f"s{IMAGE}"), "s|[1]q|a"),
        ({"messages": [{"role": "user", "content": "q", "images": [encoded(2)]}]}, "[2]q"),
        (PAIR | {"history": [["h", "i"]], "images": ["2.png", "1.png"]}, "[2][1]h|i|q|a"),
        ({"instruction": "q", "input": "<image>", "output": "a", "image": "1.png"}, "q\n[1]|a"),
    ],
)
def test_where_images_go(read, row, expected):
    assert read(row).shown == [expected]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (talk("<image><image>", image="1.png"), "2 places for an image (<image> markers or image parts) and 1 image;"),
        (talk([SLOT], images=["1.png", "2.png"]), "1 place for an image (<image> markers or image parts) and 2 images"),
        (talk([SLOT, Q]), "and 0 images"),
        (talk([SLOT | {"path": "3.png"}], image="1.png"), "1 image in its turns, and 1 that differ"),
        (talk("q", "<image>", image="1.png"), "belong in user turns"),
        (talk("q", [SLOT], image="1.png"), "belong in user turns"),
        (talk("q", system=[SLOT], image="1.png"), "belong in user turns"),
        (talk([{"type": "tool_result", "content": [SLOT | {"path": "1.png"}]}]), "belong in user turns"),
        (talk([{"type": "input_image", "file_id": "file-1"}]), "uploaded elsewhere"),
        (talk("q", image="data:image/png;base64,#"), "not valid base64"),
        (talk("q", images=[[0, 255]]), "a list where an image belongs"),
        (talk("q", images=["1.png"] * 257), "over the limit of 256"),
        ({"input_ids": [1, 2], "image": "1.png"}, "is token ids"),
        (talk("q", image="1.png", audios=["a.wav"]), "is audio"),
        (talk("q", image="a.mp4"), "has video"),
        (talk([{"type": "input_audio", "input_audio": {"data": "AA"}}]), "has audio"),
        (talk([{"type": "video"}]), "has video"),
        (talk([{"inlineData": {"mimeType": "audio/wav", "data": "AAAA"}}]), "has audio"),
    ],
)
def test_a_row_whose_images_do_not_fit_is_bad(read, row, cause):
    (error,) = read(row).rows
    assert isinstance(error, BadRow) and cause in str(error)


WORDS = st.text("ab <>" + IMAGE, min_size=1).filter(lambda text: text.strip(IMAGE))


@given(st.lists(st.lists(WORDS | st.none(), min_size=1), min_size=1, max_size=3), st.data())
def test_markers_and_parts_give_the_same_row(turns, data):
    """None stands for an image."""
    count = sum(turn.count(None) for turn in turns)
    names = [f"{number}.png" for number in range(count)]
    turns = [*turns, [None]]
    names.append("last.png")

    def marker(_):
        return data.draw(st.sampled_from(["<image>", "<image>\n", "\n<image>"]))

    def row(contents, images=names):
        exchanges = [turn for content in contents for turn in talk(content)["messages"]]
        return RowReader(Dataset(uri="rows"), print).read({"messages": exchanges, "images": images})

    marked = ["".join(piece or marker(piece) for piece in turn) for turn in turns]
    typed = [[{"type": "text", "text": piece} if piece else SLOT for piece in turn] for turn in turns]
    expected = ["".join(piece.replace(IMAGE, "") if piece else IMAGE for piece in turn) for turn in turns]
    assert row(marked) == row(typed)
    assert [turn["content"] for turn in row(marked).messages[::2]] == expected
    assert [source.location for source in row(typed).sources] == names
    with pytest.raises(BadRow, match=f"{count + 1} place.* {count + 2} images"):
        row(marked, [*names, "more.png"])


@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_pairs_share_their_images(read, method):
    trl = {"prompt": messages(("user", [SLOT, Q]))} | {
        side: messages(("assistant", [{"type": "text", "text": text}]))
        for side, text in (("chosen", "a"), ("rejected", "b"))
    }
    factory = {"conversations": [{"from": "human", "value": "<image>q"}]} | {
        side: {"from": "gpt", "value": text} for side, text in (("chosen", "a"), ("rejected", "b"))
    }
    whole = {"chosen": talk([SLOT, Q])["messages"], "rejected": talk([SLOT, Q], "b")["messages"]}
    rows = [
        row | {"images": ["1.png"]} for row in (trl, factory, whole, {"prompt": "q", "chosen": "a", "rejected": "b"})
    ]
    for parsed in read(*rows, method={method: {}}).rows:
        assert (shown(parsed), shown(parsed.rejected)) == ("[1]q|a", "[1]q|b")
        assert parsed.images is parsed.rejected.images


def test_verdicts_and_prompts(read):
    (judged,) = read(talk("<image>q", images=["1.png"], kto_tag=False), method={"kto": {}}).rows
    assert (shown(judged), judged.desirable) == ("[1]q|a", False)
    rows = [
        {"problem": "q<image>", "images": [data_url(2)]},
        {"prompt": messages(("user", [SLOT, Q])), "image": "1.png"},
    ]
    result = read(*rows, method=GRPO)
    assert result.shown == ["q[2]|x", "[1]q|x"] and result.columns[0] == {"problem": "q<image>", "images": [None]}


@pytest.mark.parametrize("form", ["parquet", "save_to_disk", "csv", "xlsx"])
def test_tables(tmp_path, form):
    with_pictures(tmp_path, []).unlink()
    table = {"prompt": ["q"] * 2, "completion": ["a"] * 2}
    if form in ("csv", "xlsx"):
        frame = pandas.DataFrame(table | {"images": [json.dumps(["1.png", data_url(2)]), ""]})
        (frame.to_csv if form == "csv" else frame.to_excel)(tmp_path / f"rows.{form}", index=False)
    else:
        stored = [[{"bytes": png(1), "path": "gone.png"}, {"bytes": png(2), "path": None}], []]
        rows = datasets.Dataset.from_dict(table | {"images": stored})
        rows = rows.cast_column("images", datasets.List(datasets.Image()))
        rows.to_parquet(tmp_path / "rows.parquet") if form == "parquet" else rows.save_to_disk(tmp_path)
    result = parse(tmp_path)
    assert result.shown == ["[1][2]q|a", "q|a"] and not result.warnings and len(json.dumps(result.columns)) < 200


def test_what_was_no_image_stays_none(read):
    result = read(*asking("a red bird", "nginx:1.27", 7))
    assert result.shown == ["q|a"] * 3 and "columns.images" not in result.warnings["ColumnIgnored"]
    assert read({"prompt": "q", "image": "1.png"}, columns={"completion": "image"}).shown == ["q|1.png"]
    assert read({"prompt": f"q{IMAGE}", "completion": "a"}).rows[0].messages[0]["content"] == f"q{IMAGE}"


def test_a_template_or_plain_text_has_images_only_where_they_are_named(read):
    row = {"text": "a", "image": "1.png"}
    template = {"prompt": "{{ text }}?", "completion": "{{ text }}"}
    for fields in ({}, {"template": template}):
        result = read(row, **fields)
        assert not result.rows[0].images and "`columns.images`" in result.warnings["ColumnIgnored"]
        assert "`columns.images`" not in read(row, blindness=BLIND, **fields).warnings["ColumnIgnored"]
    named = {"columns": {"images": "image"}}
    assert "needs a prompt and an answer" in read(row, **named).shown[0]
    result = read(row, {"text": "b"}, template=template | {"prompt": "Say"}, **named)
    assert result.shown == ["[1]Say|a", "Say|b"] and not result.warnings


def test_a_suggested_template_keeps_the_images(read):
    row = PAIR | {"context": "c", "image": "1.png"}
    assert read(row, **suggested(read(row).warnings["ColumnIgnored"])).shown == ["[1]q\n\nc|a"]


def test_a_marker_without_an_image_depends_on_the_other_rows(read):
    stray, whole = talk("<image>q"), talk("<image>q", image="1.png")
    alone = read(stray, stray)
    assert alone.shown == ["<image>q|a"] * 2 and "2, first" in alone.warnings["ImageMarkerAsText"]
    assert not read(stray, blindness=BLIND).warnings
    assert "and 0 images" in read(whole, stray).shown[1]
    before = read(stray, whole)
    assert "and 0 images" in before.shown[1] and before.places[1].endswith("line 1")
    skipping = read(stray, whole, onInvalid="skip")
    assert skipping.shown == ["<image>q|a", "[1]q|a"] and "line 1; they came" in skipping.warnings["ImageMarkerAsText"]


def test_a_model_that_does_not_see_refuses_before_a_file_is_opened(read):
    errors = read(*asking("missing.png"), talk([SLOT | {"path": "missing.png"}]), blindness=BLIND).shown
    assert all(BLIND in error and "choose a model that sees" in error for error in errors)


def test_typed_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(with_pictures(tmp_path, []).parent)

    def typed(row, *widths, has_method=False, **fields):
        images = [Image.of(png(width)) for width in widths]
        return shown(read_typed_row(Dataset(uri="--row", **fields), row, print, has_method, images))

    longer = {"messages": messages(("user", "h"), ("assistant", "i"), ("user", "q"))}
    assert typed(longer, 7, 8) == typed(longer, 7, 8, has_method=True) == "h|i|[7][8]q|x"
    assert typed(longer | {"image": "1.png"}, 7) == "[1]h|i|[7]q|x"
    assert typed({"prompt": "q<image>"}, 7) == typed(talk([Q, SLOT | {"url": data_url(7)}])) == "q[7]|x"
    fields = {"template": {"prompt": "Say", "completion": "{{ a }}"}, "columns": {"images": "file"}}
    assert (typed({"file": "2.png"}, **fields), typed({}, 7, **fields)) == ("[2]Say|x", "[7]Say|x")
    with pytest.raises(BadRow, match=r"'9\.png': there is no such"):
        typed({"prompt": "q", "image": "9.png"})
    assert (with_images("q", 2), with_images("q\n<image>", 1)) == (f"{IMAGE * 2}q", f"q{IMAGE}")
    assert with_images("<image>", 0) == "<image>"
    with pytest.raises(BadRow, match=r"1 place .* 2 images"):
        with_images("<image>", 2)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (talk("<image>q", images=["1.png"]), "[1]q|a"),
        (talk("<image>q", photo="1.png"), "[1]q|a"),
        ({"image": data_url(1), "Frage": "q", "Antwort": "a"}, "[1]q|a"),
        ({"image": "1.png", "question": "q", "context": "c", "answer": "a"}, "[1]q\n\nc|a"),
        ({"file_name": "1.png", "text": "a"}, "[1]Describe the image.|a"),
        ({"image": "1.png", "caption": "a"}, "[1]Describe the image.|a"),
        ({"images": ["1.png"], "question": "q", "chosen": "a", "rejected": "b"}, "[1]q|a"),
    ],
)
def test_what_init_proposes_reads_the_images(tmp_path, row, expected):
    file = with_pictures(tmp_path, [row])
    method, reading = propose_reading(Dataset(uri=str(file)), Output(uri="s3://elsewhere/out"), lambda: True)
    result = parse(file, method=method, **reading)
    assert result.shown == [expected] and not result.warnings


def test_once_a_column_has_given_an_image_each_of_its_values_is_one(read, tmp_path):
    (tmp_path / "plain").write_bytes(png(2))
    result = read(*asking("#N/A", "1.png", "plain", "1.png ?"), onInvalid="skip")
    assert result.shown[:3] == ["q|a", "[1]q|a", "[2]q|a"] and "no such image file" in str(result.rows[3])
    assert "before the first image" in str(result.warnings)


def test_a_marker_in_an_answer_is_a_word_where_the_images_have_their_places(read):
    assert read(talk("<image>q", "an <image> tag", image="1.png")).shown == ["[1]q|an <image> tag"]


def test_pairs_of_a_question_and_its_answer(read):
    row = {"images": ["1.png"], "texts": [{"user": "q", "assistant": "a"}, {"user": "r", "assistant": "b"}]}
    assert "columns: {messages: texts}" in str(read(row).rows[0])
    assert read(row, columns={"messages": "texts"}).shown == ["[1]q|a|r|b"]


@pytest.mark.parametrize(("images", "text"), [("file_name", "caption"), ("image", "label")])
def test_the_advice_for_images_with_one_text_works(read, images, text):
    row = {images: "1.png", text: "a"}
    fields = yaml.safe_load(f"{{{str(read(row).rows[0]).partition('add to the data set: ')[2]}}}")
    assert read(row, **fields).shown == ["[1]Describe the image.|a"]


def test_init_finds_stored_images_that_have_no_path(tmp_path):
    rows = [{"photo": {"bytes": png(1), "path": None}, "question": "q", "answer": "a"}]
    pandas.DataFrame(rows).to_parquet(file := tmp_path / "rows.parquet")
    _, reading = propose_reading(Dataset(uri=str(file)), Output(uri=str(tmp_path / "out")), lambda: True)
    assert reading["columns"] == {"prompt": "question", "completion": "answer", "images": "photo"}
