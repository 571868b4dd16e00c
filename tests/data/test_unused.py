"""Every column, key and part is used, or named in a warning, or refused. Each fix that a message suggests works."""

import copy
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lorakeet.data import Dataset
from lorakeet.operating import Output
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.proposal import propose_reading
from lorakeet_trainer.data.shapes import RowReader
from tests.data.test_turns import ANTHROPIC, BEDROCK, TYPE_AND_VALUE, VERTEX
from tests.support.project import jsonl
from tests.support.turns import chat, messages, suggested

TALK = messages(("user", "red"), ("assistant", "blue"))
BAD_TALK = messages(("user", "red"), ("assistant", "no"))
PAIR = {"prompt": "red", "completion": "blue"}
ONE_TURN = chat(("user", "red"), ("assistant", "blue"))
TWO_TURNS = chat(("user", "yes"), ("assistant", "no"), ("user", "red"), ("assistant", "blue"))


def warnings(project, **spec):
    return [line.partition("warning: ")[2] for line in project.check(**spec).log.splitlines() if "warning: " in line]


def test_every_unused_column_of_every_data_set_is_named(project):
    metadata = {"id": 1, "Source": "web", "ticket_id": 7, "empty": "", "none": None, "images": []}
    project.write("rows.jsonl", jsonl([PAIR | metadata | {"topic": "a"}, PAIR | {"stars": 0, "text": "b"}]))
    project.write("more.jsonl", jsonl([{"messages": [TALK[0] | {"mood": "calm"}, TALK[1]], "history": [["a", "b"]]}]))
    spec = {"datasets": [{"uri": "rows.jsonl"}, {"uri": "more.jsonl"}]}
    first, second, third = warnings(project, **spec)
    assert "rows.jsonl: only 'prompt', 'completion' are trained on, and not 'topic', 'stars', 'text';" in first
    assert "more.jsonl: only 'messages' is trained on, and not 'history';" in second
    assert "'mood' in a user turn" in third
    assert "taken for metadata, and not trained on: 'id', 'Source', 'ticket_id'\n" in project.check(**spec).log
    assert "and not 'topic'" in project.cli("preview", project.manifest(), "-n", 1).log


def test_a_key_that_is_given_twice_is_named(project):
    turns = '[{"role": "user", "content": "a", "content": "red"}, {"role": "assistant", "content": "blue"}]'
    config = '"toolConfig": {"functionCallingConfig": {"mode": "NONE"}}'
    project.write("rows.jsonl", f'{{"messages": {json.dumps(BAD_TALK)}, "messages": {turns}, {config}}}\n')
    assert project.texts() == [ONE_TURN]
    (said,) = warnings(project)
    assert "'messages' in a row that has it twice" in said and "'content' in a turn that has it twice" in said
    assert "'functionCallingConfig' in 'toolConfig'" in said


def test_many_unused_columns_are_all_named(project):
    names = [f"a rather long name, number {number}" for number in range(30)]
    project.write("rows.jsonl", jsonl([PAIR | dict.fromkeys(names, 1)]))
    said = warnings(project)
    assert all(repr(name) in "".join(said) for name in names) and max(map(len, said)) < 1000


@pytest.mark.parametrize(
    ("row", "data", "named"),
    [
        (PAIR | {"history": "Smoker since 1990."}, {}, "'history'"),
        (PAIR | {"history": [[2019, 3], [2020, 4]]}, {}, "'history'"),
        (PAIR | {"image": "nginx:1.27"}, {}, "'image'"),
        ({"prompt": "red", "messages": TALK, "chat_template_kwargs": "null"}, {}, None),
        ({"messages": messages(("system", "a")) + TALK, "system": "b"}, {}, "'system'"),
        ({"messages": messages(("system", "a")) + TALK, "system": "a"}, {}, None),
        ({"instruction": "a", "input": "b", "context": "c", "output": "d"}, {}, "'context'"),
        (PAIR | {"Prompt": "other"}, {}, "'Prompt'"),
        ({"text": "a", "system": "b", "image": "cat.png"}, {}, "'system', 'image'"),
        ({"q": "a", "a": "b", "c": "d"}, {"template": {"text": "{{ Q }}{{ row['a'] }}"}}, "'c'"),
        ({"q": "a", "a": "b"}, {"template": {"text": "{{ row | tojson }}"}}, None),
        (PAIR | {"stars": 5}, {"where": "stars > 3"}, None),
    ],
)
def test_which_columns_count_as_used(project, row, data, named):
    project.write("rows.jsonl", jsonl([row]))
    said = warnings(project, data=data)
    assert f"and not {named};" in said[0] if named else not said


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"messages": BAD_TALK, "label": False}, "marks this answer as bad"),
        ({"instruction": "red", "output": "no", "Label": "FALSE"}, "marks this answer as bad"),
        ({"conversations": BAD_TALK, "kto_tag": 0}, "marks this answer as bad"),
        ({"prompt": "red", "completion": "no", "label": False}, "marks this answer as bad"),
        ({"messages": BAD_TALK, "images": ["cat.png"]}, "only text can be trained on"),
        ({"prompt": "red", "completion": "no", "Audio Path": "a.wav"}, "which is audio"),
        ({"prompt": "<image>red", "completion": "no", "image": "COCO_0001"}, "only text can be trained on"),
        ({"conversations": BAD_TALK, "video": {"path": "a.mp4"}}, "which is video"),
    ],
)
def test_a_row_that_would_teach_the_wrong_thing_is_refused_with_a_filter(project, bad, cause):
    project.write("rows.jsonl", jsonl([{"messages": TALK}, bad]))
    message = project.refusal("InvalidDataset")
    assert cause in message
    assert project.texts(data=suggested(message)) == [ONE_TURN]


def test_named_columns_do_not_hide_a_picture_or_a_bad_answer(project):
    project.write("rows.jsonl", jsonl([{"q": "a", "a": "b", "image": "cat.png"}]))
    assert "only text" in project.refusal("InvalidDataset", data={"columns": {"prompt": "q", "completion": "a"}})
    project.write("rows.jsonl", jsonl([{"dialog": BAD_TALK, "label": False}]))
    assert "as bad" in project.refusal("InvalidDataset", data={"columns": {"messages": "dialog"}})
    project.write("rows.jsonl", jsonl([PAIR | {"label": False}]))
    template = {"prompt": "Say {{ prompt }}", "completion": "{{ completion }}"}
    assert "as bad" in project.refusal("InvalidDataset", data={"template": template})


def test_a_label_that_may_be_a_class_is_only_warned_of(project):
    project.write("rows.jsonl", jsonl([PAIR | {"label": 1}, PAIR | {"completion": "no", "label": 0}]))
    assert project.texts(data=suggested(warnings(project)[-1])) == [ONE_TURN]
    project.write("rows.jsonl", jsonl([{"claim": "red", "why": "blue", "label": False}]))
    assert "marks bad answers" in warnings(project, data={"columns": {"prompt": "claim", "completion": "why"}})[-1]


def turn(role, text):
    return {"from": role, "value": text}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"query": "red", "response": "blue", "history": [["yes", "no"]]}, TWO_TURNS),
        ({"query": "red", "response": "blue", "history": messages(("user", "yes"), ("assistant", "no"))}, TWO_TURNS),
        ({"ticket_id": "a long identifier", "no": "red", "We: said #1": "blue"}, ONE_TURN),
        ({"source": "red", "target": "blue"}, ONE_TURN),
        ({"dialog": json.dumps(TALK)}, ONE_TURN),
        ({"problem": TALK[:1], "answer": "blue"}, ONE_TURN),
        ({"messages": TALK[:1], "response": "blue"}, ONE_TURN),
        ({"asked": TALK[:1], "said": TALK[1:]}, ONE_TURN),
        ({"id": 1, "contents": "red blue"}, "<s>⟦red blue</s>⟧"),
        ({"rows": [PAIR]}, ONE_TURN),
        ({"id": 1, "lines": {"en": ["red blue"]}, "source": "web"}, "<s>⟦red blue</s>⟧"),
        (
            {"title": "a", "context": "seed", "question": "red", "answers": {"text": ["blue"], "start": [0]}},
            chat(("user", "red\n\nseed"), ("assistant", "blue")),
        ),
        ({"question": "red", "answer": {"a": 1}}, chat(("user", "red"), ("assistant", '{"a": 1}'))),
        # These are preference data.
        ({"instruction": "red", "chosen_response": "blue", "rejected_response": "a longer answer"}, ONE_TURN),
        ({"prompt": "red", "chosen": "blue", "rejected": "no"}, ONE_TURN),
        ({"Question": "red", "system": "", "Chosen": "blue", "Rejected": "no"}, ONE_TURN),
        ({"chosen": TALK, "rejected": BAD_TALK}, ONE_TURN),
        ({"prompt": "red", "chosen": TALK, "rejected": BAD_TALK, "messages": TALK}, ONE_TURN),
        ({"prompt": TALK[:1], "chosen": TALK[1:], "rejected": BAD_TALK[1:]}, ONE_TURN),
        (
            {"conversations": [turn("human", "red")], "chosen": turn("gpt", "blue"), "rejected": turn("gpt", "a")},
            ONE_TURN,
        ),
        (
            {"chosen": "\n\nHuman: red\n\nAssistant: blue", "rejected": "\n\nHuman: red\n\nAssistant: no"},
            "<s>\n\nHuman: red\n\nAssistant:⟦ blue</s>⟧",
        ),
    ],
)
def test_the_fix_in_an_error_works(project, row, expected):
    project.write("rows.jsonl", jsonl([row]))
    assert project.texts(data=suggested(project.refusal("InvalidDataset"))) == [expected]


def test_a_row_without_its_answer_gets_no_other_column_for_it(project):
    project.write("rows.jsonl", jsonl([{"question": "red", "answer": None, "topic": "colours"}]))
    assert suggested(project.refusal("InvalidDataset")) == {"columns": {"prompt": "question", "completion": "answer"}}
    project.write("rows.jsonl", jsonl([{"prompt": TALK[:1]}]))
    assert project.refusal("InvalidDataset").endswith("add the answers to it")


def test_preference_data_that_no_setting_can_read_gets_no_such_advice(project):
    project.write(
        "rows.jsonl",
        jsonl([{"input": {"messages": TALK[:1]}, "preferred_output": TALK[1:], "non_preferred_output": []}]),
    )
    assert project.refusal("InvalidDataset").endswith("save them as `messages`")


def test_a_completion_that_repeats_its_prompt_trains_it_once(project):
    whole = messages(("system", "loud")) + TALK
    project.write("rows.jsonl", jsonl([{"prompt": "red", "chosen": talk, "rejected": []} for talk in (TALK, whole)]))
    texts = project.texts(data={"columns": {"completion": "chosen"}})
    assert texts == [ONE_TURN, chat(("system", "loud"), ("user", "red"), ("assistant", "blue"))]


def answered(prompt, *before):
    return chat(*before, ("user", prompt), ("assistant", "blue"))


WARNED = [
    ([{"text": "red", "label": "blue"}], [ONE_TURN]),
    ([{"label": 3, "id": "a long identifier", "text": "red", "label_text": "blue"}], [ONE_TURN]),
    ([{"text": "passage", "question": "red", "answer": "blue"}], [ONE_TURN]),
    ([PAIR | {"input": ""}, PAIR | {"input": "seed"}, PAIR], [ONE_TURN, answered("red\n\nseed"), ONE_TURN]),
    (
        [PAIR | {"Instruction": "say", "context": 0, "system": "loud"}, PAIR | {"context": None}],
        [answered("say\n\nred\n\n0", ("system", "loud")), ONE_TURN],
    ),
    ([PAIR | {"input": "a"}, PAIR | {"system": "loud"}], [answered("red\n\na"), answered("red", ("system", "loud"))]),
    ([{"instruction": "red", "input": "a", "context": "b", "output": "blue"}], [answered("red\n\na\n\nb")]),
    (
        [{"messages": messages(("user", "a"), ("assistant", "b"), ("user", "red")), "completion": "blue"}],
        [answered("red", ("user", "a"), ("assistant", "b")).replace("⟦b<|im_end|>⟧", "b<|im_end|>")],
    ),
]


@pytest.mark.parametrize(("rows", "expected"), WARNED)
def test_the_fix_in_a_warning_works_and_init_makes_it(project, monkeypatch, rows, expected):
    project.write("rows.jsonl", jsonl(rows))
    assert project.texts(data=suggested(warnings(project)[0])) == expected
    by_hand = project.cli("preview", project.folder / "job.yaml").out
    monkeypatch.chdir(project.folder)
    assert project.cli("init", project.models(), "rows.jsonl", "-f", "made.yaml").code == 0
    assert project.cli("preview", "made.yaml").out == by_hand


def test_init_adds_the_context_to_columns_that_it_guessed(project, monkeypatch):
    project.write("faq.csv", "The Question,context,answer\nred,seed,blue\n")
    monkeypatch.chdir(project.folder)
    assert (
        project.cli("init", project.models(), "faq.csv", "--prompt", "The Question", "--completion", "answer").code == 0
    )
    assert answered("red\n\nseed") in project.cli("preview", "job.yaml").out


@pytest.mark.parametrize(
    "rows",
    [
        [{"messages": TALK + TALK[:1], "category": "colours"}],
        [{"messages": talk, "answer": "4"} for talk in (TALK, TALK + TALK[:1])],
        [PAIR | {"input": "a"}, PAIR | {"history": [["yes", "no"]]}],
        [PAIR | {"input": "a"}, PAIR | {"images": ["cat.png"]}],
    ],
)
def test_init_proposes_nothing_that_would_lose_a_part_of_some_rows(project, rows):
    dataset = Dataset(uri=str(project.write("rows.jsonl", jsonl(rows))))
    assert propose_reading(dataset, Output(uri=str(project.folder / "out"))) == (None, {})


OPENAI = {
    "tools": [{"type": "function", "function": {"name": "tide"}}],
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "red"}]},
        {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "tide", "arguments": "{}"}}]},
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "blue", "reasoning_content": "hm"},
    ],
}
VALID = [
    *(OPENAI, ANTHROPIC, VERTEX, BEDROCK, TYPE_AND_VALUE, PAIR),
    {"conversations": [turn("system", "loud"), turn("human", "red"), turn("gpt", "blue")]},
    {"prompt": TALK[:1], "completion": TALK[1:]},
    {"instruction": "red", "input": "a", "output": "blue", "history": [["yes", "no"]]},
    {"text": "red"},
    {"input_ids": [1, 2], "labels": [-100, 2]},
]
# These names mean something in one place, and so could be dropped by mistake in another.
KNOWN = (
    "system tools history input context text output prompt messages contents label images weight content value parts "
    "name reasoning thinking tool_calls refusal args arguments response thought train json function from"
)
MARK = "UNIQUE"


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if key != "cache_control":  # It is metadata, with all that it holds.
                yield from containers(child)


def names_in(warning):
    return "".join(re.findall(r"(?:and not|have no effect:) ([^;]*);", warning))


@settings(max_examples=600, derandomize=True, deadline=None)
@given(st.data())
def test_an_addition_is_used_or_named_or_refused(data):
    row = copy.deepcopy(data.draw(st.sampled_from(VALID)))
    place = data.draw(st.sampled_from(list(containers(row))))
    name = data.draw(st.sampled_from(KNOWN.split()) | st.from_regex(r"x[a-z]{1,5}", fullmatch=True))
    value = data.draw(st.sampled_from([MARK, [MARK], {"text": MARK}, [{"text": MARK}], [["a", MARK]]]))
    if isinstance(place, list):
        part = data.draw(st.sampled_from([{name: value}, {"type": name, "text": MARK}, {"type": "text", name: value}]))
        place.insert(data.draw(st.integers(0, len(place))), part)
    else:
        place[name] = value
    said = []
    reader = RowReader(Dataset(uri="rows.jsonl"), lambda _, message: said.append(message))
    try:
        parsed = reader.read(row)
    except BadRow:
        return
    reader.report()
    holders = {key for box in containers(row) if isinstance(box, dict) for key in box if MARK in repr(box[key])}
    named = any(repr(key) in names_in(message) for key in {name, *holders} for message in said)
    assert MARK in repr(parsed) or named, (row, said)
