"""What the check makes of rows with images: their tokens, their stored files and the run's id."""

import json
import random
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorakeet_trainer.data.expansion import head_with_images
from lorakeet_trainer.data.images import IMAGE, Image
from lorakeet_trainer.data.sequence import Placed, as_prompt
from tests.support.image_rows import (
    Row,
    image_rows,
    labelled,
    processor_of,
    reference_loss,
    said,
    vision_model,
    write_rows,
)
from tests.support.models import CHATML, load_plain
from tests.support.project import jsonl
from tests.support.vision_models import picture

JOINING = CHATML.replace("m.content", "'' + m.content")
TWO_TURNS = image_rows([(1, 1)])


def test_preview_shows_where_images_lie(project):
    base = vision_model(project, "qwen3_vl")
    write_rows(project, TWO_TURNS)
    (example,) = project.examples(base=base)
    pad = processor_of(base).image_token_id
    inside = [at for image in example["images"] for at in range(image["start"], image["end"])]
    assert inside == [at for at, token in enumerate(example["input_ids"]) if token == pad]
    assert [(image["width"], image["height"]) for image in example["images"]] == [(64, 48), (30, 90)]
    (text,) = project.texts(base=base)
    count = example["images"][0]["end"] - example["images"][0]["start"]
    assert f"<|vision_start|><image: 64×48 pixels, {count} tokens><|vision_end|>" in text
    assert "image_pad" not in text and text.count("⟦") == 2


@pytest.mark.parametrize("name", ["gemma3", "idefics3", "llava", "mistral3"])
def test_turns_of_images_alone_and_images_amid_text(project, name):
    image, text = {"type": "image"}, lambda words: {"type": "text", "text": words}
    contents = [[image], [image, image], [text("red"), image, text("or blue")]]
    messages = [turn for parts in contents for turn in ({"role": "user", "content": parts}, said("assistant", "yes"))]
    write_rows(project, [row := Row(messages, list(map(picture, range(4))))])
    (example,) = project.examples(base=(base := vision_model(project, name)))
    expected = labelled(base, row)
    assert (example["input_ids"], example["labels"]) == (
        expected["input_ids"][0].tolist(),
        expected["labels"][0].tolist(),
    )


def test_an_images_tokens_are_no_targets_when_all_others_are(project):
    base = vision_model(project, "mistral3")
    write_rows(project, TWO_TURNS)
    (example,) = project.examples(base=base, data={"trainOn": "all"})
    tokens = processor_of(base).tokenizer.convert_ids_to_tokens(example["input_ids"])
    untrained = [token for token, label in zip(tokens[1:], example["labels"][1:], strict=True) if label < 0]
    assert untrained == [token for token in tokens if token.startswith("[IMG")] and "[IMG_BREAK]" in untrained


@pytest.mark.parametrize("action", ["auto", "split"])
def test_a_row_is_never_cut_inside_an_image(project, action):
    base = vision_model(project, "gemma3")
    write_rows(project, TWO_TURNS)
    (whole,) = project.examples(base=base)
    first, second = whole["images"]
    (cut,) = project.examples(base=base, data={"onTooLong": action}, training={"maxLength": second["end"] - 1})
    assert cut["input_ids"] == whole["input_ids"][: second["start"]] and cut["images"] == [first]
    message = project.refusal("InvalidDataset", base=base, training={"maxLength": first["end"] - 1})
    assert "line 1" in message and "images.maxPixels" in message


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 5)), max_size=4), st.integers(0, 40))
def test_the_head_of_a_sequence_is_the_longest_that_has_only_whole_images(gaps, most):
    owners, images = [], []
    for number, (gap, length) in enumerate(gaps):
        owners += [None] * gap + [number] * length
        images.append(Placed(Image(b"", str(number), (1, 1)), len(owners) - length, len(owners)))
    head = as_prompt([0] * len(owners), images).head(most)
    whole = [end for end in range(min(most, len(owners)) + 1) if not set(owners[:end]) & set(owners[end:]) - {None}]
    assert len(head) == max(whole)
    assert [int(one.image.digest) for one in head.images] == sorted(set(owners[: len(head)]) - {None})


@given(st.text(f"ab {IMAGE}", max_size=12), st.integers(0, 12))
def test_a_shortened_prompt_keeps_its_images_in_their_places(text, most):
    kept = head_with_images(text, lambda words: words[:most])
    assert kept.replace(IMAGE, "") == text.replace(IMAGE, "")[:most] and kept.count(IMAGE) == text.count(IMAGE)
    assert all(map(str.startswith, text.split(IMAGE), kept.split(IMAGE)))


def test_max_prompt_length_counts_words_alone(project):
    write_rows(project, [Row([said("user", "red green blue bird", 1, True), said("assistant", "no")], [picture(0)])])
    (text,) = project.texts(base=vision_model(project, "qwen3_vl"), data={"maxPromptLength": 2})
    assert "user\nred green<|vision_start|><image: 64×48" in text


def test_a_pair_without_a_chat_template_has_the_processors_tokens(project):
    base = vision_model(project, "llava")
    picture(0).save(project.write("a.png", b""))
    project.write("rows.jsonl", jsonl([{"prompt": "red <image> bird", "completion": " yes", "image": "a.png"}]))
    (example,) = project.examples(base=base, data={"chat": "never"})
    expected = processor_of(base)(text="red <image> bird yes", images=[picture(0)])["input_ids"][0]
    assert example["input_ids"] == [*expected, processor_of(base).tokenizer.eos_token_id]


def test_max_pixels_lowers_the_tokens_even_where_the_processor_enlarges(project):
    write_rows(project, [Row(TWO_TURNS[0].messages[:2], [picture(0, (100, 100))])])
    for name in ("qwen3_vl", "idefics3"):
        base = vision_model(project, name)
        (whole,), (capped,) = (project.examples(base=base, data=d) for d in ({}, {"images": {"maxPixels": 1024}}))
        assert (capped["images"][0]["width"], capped["images"][0]["height"]) == (32, 32)
        assert len(capped["input_ids"]) < len(whole["input_ids"])


def test_each_image_is_stored_once(project):
    write_rows(project, image_rows())
    spec = {"base": vision_model(project, "llava"), "training": {"maxSteps": 2}}
    paused = project.run(code=75, pauseAtStep=1, **spec)
    tokens = project.folder / "out" / paused.status["runId"] / "tokens"
    files = [path.read_bytes() for path in (project.folder / "pictures").iterdir()]
    assert (len(files), paused.status["data"]["images"]) == (7, 6)
    pack = (tokens / "images.bin").read_bytes()
    assert len(pack) == sum(map(len, set(files))) and all(content in pack for content in files)
    assert json.loads((tokens / "plan.json").read_text())["formatVersion"] == 2


def test_the_run_id_follows_the_images_content_and_not_their_names(project):
    base = shutil.copytree(vision_model(project, "llava"), project.folder / "base")

    def run_id(**data):
        return project.check(base=base, data=data).status["runId"]

    write_rows(project, TWO_TURNS)
    first = run_id()
    assert run_id(uri=write_rows(project, TWO_TURNS, "renamed").name) == first
    assert run_id(images={"maxPixels": 10**6}) == first != run_id(images={"maxPixels": 1024})
    picture(9).save(project.folder / "pictures/rows-0-0.png")
    assert (second := run_id()) != first
    settings = json.loads((base / "preprocessor_config.json").read_text())
    (base / "preprocessor_config.json").write_text(json.dumps(settings | {"image_mean": [0, 0, 0]}))
    assert run_id() != second


def test_a_text_run_needs_no_processor_and_takes_no_tower(project):
    base = shutil.copytree(vision_model(project, "gemma3"), project.folder / "base")
    lora = {"targetPattern": ".*q_proj"}
    before = project.check(base=base, lora=lora, training={"maxSteps": 1}).status
    (base / "processor_config.json").unlink()
    ran = project.run(base=base, lora=lora, training={"maxSteps": 1})
    assert ran.status["runId"] == before["runId"] and not any("vision" in name for name in ran.weights)
    assert "matches no layer" in project.refusal("InvalidSpec", base=base, lora={"targetModules": ["fc1"]})
    write_rows(project, TWO_TURNS)
    assert "processor.save_pretrained" in project.refusal("ModelNotFound", base=base)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("images", [0, 1])
def test_the_models_own_image_token_in_a_text_is_refused_beside_images(project, order, images):
    stray = Row([said("user", "a <|image_pad|>", images), said("assistant", "no")], [picture(0)] * images)
    write_rows(project, [stray, *TWO_TURNS][::order])
    message = project.refusal("InvalidDataset", base=vision_model(project, "qwen3_vl"))
    assert f"line {1 if order == 1 else 2}" in message and "<|image_pad|>" in message


@pytest.mark.parametrize(
    ("name", "spec", "reason", "words"),
    [
        ("mllama", {}, "InvalidSpec", "cross-attention"),
        ("qwen3_vl", {"tokenizer": {"chatTemplate": CHATML}}, "InvalidDataset", "chat template prints"),
        ("qwen3_vl", {"tokenizer": {"chatTemplate": JOINING}}, "InvalidSpec", "tokenizer.chatTemplateFrom"),
        ("gemma3", {"output": {"gguf": {}}}, "InvalidSpec", "no vision tower"),
        (None, {}, "InvalidDataset", "this llama model sees no images"),
    ],
)
def test_what_cannot_take_images_is_refused(project, name, spec, reason, words):
    write_rows(project, TWO_TURNS)
    assert words in project.refusal(reason, base=name and vision_model(project, name), **spec)


def test_rows_that_differ_only_in_their_images_are_no_leak(project):
    rows = [Row(TWO_TURNS[0].messages[:2], [picture(seed)]) for seed in random.Random(0).sample(range(99), 3)]
    write_rows(project, rows[:2])
    spec = {"base": vision_model(project, "llava"), "evaluation": {"datasets": [{"uri": "held.jsonl"}]}}
    for held, leaks in ((rows[2:], False), (rows[1:], True)):
        write_rows(project, held, "held")
        assert ("also in the training data" in project.check(scoring={"maxNewTokens": 9}, **spec).log) == leaks


def test_rows_of_text_before_the_first_image_get_the_template_that_ships(project):
    base = shutil.copytree(vision_model(project, "qwen2_5_vl"), project.folder / "base")
    settings = json.loads((base / "tokenizer_config.json").read_text())
    settings["chat_template"] = "loud small seed " + settings["chat_template"]
    (base / "tokenizer_config.json").write_text(json.dumps(settings))
    write_rows(project, rows := image_rows([(0,), (0,), (1,), (0,)]))
    ran = project.run(base=base, training={"maxSteps": 1})
    expected = [labelled(ran.adapter, row) for row in rows]
    assert ran.status["data"]["tokens"] == sum(one["input_ids"].numel() for one in expected)
    assert ran.series("loss") == pytest.approx([reference_loss(load_plain(base), expected).item()], rel=1e-5)
    shown = project.cli("preview", project.folder / "job.yaml", "-n", 4)
    assert shown.out.count("--- example") == 4 and "processor's chat template" in shown.log


def test_a_processor_that_does_not_suit_its_model_is_named(project):
    base = shutil.copytree(vision_model(project, "llava"), project.folder / "base")
    write_rows(project, TWO_TURNS)
    settings = json.loads((file := base / "processor_config.json").read_text())
    file.write_text(json.dumps(settings | {"num_additional_image_tokens": 0}))
    assert "its vision tower gives it" in project.run(code=2, base=base).ready["message"]
    file.unlink()
    assert "processor_config.json" in project.refusal("ModelNotFound", base=base)


def test_adapters_in_the_tower_need_images_to_train_on(project):
    write_rows(project, TWO_TURNS, "held")
    spec = {"lora": {"targetModules": ["vision_tower"]}, "evaluation": {"datasets": [{"uri": "held.jsonl"}]}}
    assert "no training row has an image" in project.refusal("InvalidSpec", base=vision_model(project, "llava"), **spec)
