"""Rows of each shape, shown as `lorakeet preview` shows them: targets in ⟦brackets⟧."""

import pytest

from tests.support.project import jsonl
from tests.support.turns import chat, messages, shown

ONE_TURN = chat(("user", "red"), ("assistant", "blue"))


@pytest.mark.parametrize(
    ("row", "data"),
    [
        ({"prompt": "red", "completion": "blue", "id": 7}, {}),
        ({"Prompt": "red", " COMPLETION ": "blue"}, {}),
        ({"prompt": "red", "completion": "blue", "text": "other", "messages": None}, {}),
        ({"messages": messages(("user", "red"), ("assistant", "blue")), "prompt": "x", "completion": "y"}, {}),
        ({"conversations": messages(("human", "red"), ("GPT", "blue"), role="from", content="value")}, {}),
        ({"messages": messages(("user", [{"type": "text", "text": "red"}]), ("assistant", "blue"))}, {}),
        ({"messages": '[{"role": "user", "content": "red"}, {"role": "assistant", "content": "blue"}]'}, {}),
        ({"prompt": messages(("user", "red")), "completion": messages(("assistant", "blue"))}, {}),
        ({"instruction": "red", "input": "", "output": "blue", "text": "other"}, {}),
        ({"instruction": "red", "context": "", "response": "blue<|im_end|>"}, {}),
        ({"prompt": "<s>red", "completion": "<s>blue</s>"}, {}),
        ({"q": "red", "a": "blue", "messages": []}, {"columns": {"prompt": "Q", "completion": "a"}}),
        ({"prompt": "red", "chosen": "blue", "rejected": "no"}, {"columns": {"completion": "chosen"}}),
        (
            {"Q": "r", "in": [{"a": "blue"}]},
            {"template": {"prompt": "{{ q }}ed", "completion": "{{ row['in'][0].a }}"}},
        ),
    ],
)
def test_shapes_of_one_exchange(project, row, data):
    assert shown(project, row, **data) == ONE_TURN


def test_alpaca_with_input_system_and_history(project):
    row = {"instruction": "red", "input": "seed", "output": "blue", "system": "loud", "history": [["yes", "no"]]}
    turns = ("system", "loud"), ("user", "yes"), ("assistant", "no"), ("user", "red\n\nseed"), ("assistant", "blue")
    assert shown(project, row) == chat(*turns)
    del row["history"]
    assert shown(project, row, plain=True) == "<s>loud\n\n### Instruction:\nred\n\nseed\n\n### Response:\n⟦blue</s>⟧"


def test_sharegpt_tool_roles_are_mapped(project):
    template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}</s>{% endfor %}"
        "{{ '[assistant]' if add_generation_prompt }}"
    )
    turns = [
        ("human", "hi"),
        ("function_call", '{"name": "f", "arguments": {"x": 1}}'),
        ("observation", "2"),
        ("gpt", "two"),
    ]
    row = {"conversations": messages(*turns, role="from", content="value"), "tools": '[{"name": "f"}]'}
    assert shown(project, row, tokenizer={"chatTemplate": template}) == (
        '[user]hi</s>[assistant]⟦{"name": "f", "arguments": {"x": 1}}</s>⟧[tool]2</s>[assistant]⟦two</s>⟧'
    )


@pytest.mark.parametrize(
    ("row", "data", "expected"),
    [
        ({"prompt": "red", "completion": " blue"}, {}, "<s>red⟦ blue</s>⟧"),
        ({"prompt": "Answer: ", "completion": "yes"}, {}, "<s>Answer:⟦ yes</s>⟧"),
        ({"text": "red blue"}, {}, "<s>⟦red blue</s>⟧"),
        ({"text": "<s><s>red blue</s>\n"}, {}, "<s>⟦red blue</s>⟧"),
        ({"a": "red"}, {"template": {"text": "<s>[INST] {{ a }} [/INST]</s>"}}, "<s>⟦[INST] red [/INST]</s>⟧"),
        (
            {"text": "a\n\nAnswer: b\n\nAnswer: yes"},
            {"responseMarker": "\nAnswer:"},
            "<s>a\n\nAnswer: b\n\nAnswer:⟦ yes</s>⟧",
        ),
        ({"prompt": "red", "completion": " blue"}, {"trainOn": "all"}, "<s>⟦red blue</s>⟧"),
        ({"prompt": "red red red", "completion": " blue"}, {"maxPromptLength": 2}, "<s>red red⟦ blue</s>⟧"),
        ({"prompt": "red", "completion": " blue seed tree"}, {"maxCompletionLength": 2}, "<s>red⟦ blue seed⟧"),
        ({"prompt": "red🦜", "completion": " blue"}, {"maxPromptLength": 3}, "<s>red⟦ blue</s>⟧"),
        ('{"prompt": 4, "completion": 1.10}', {}, "<s>4⟦1.10</s>⟧"),
        ('{"x": 2e3, "y": true}', {"template": {"prompt": "{{ x }}", "completion": "{{ y }}"}}, "<s>2e3⟦true</s>⟧"),
    ],
)
def test_without_a_chat_template(project, row, data, expected):
    assert shown(project, row, plain=True, **data) == expected


def test_chat_never_and_always(project):
    assert shown(project, {"prompt": "red", "completion": " blue"}, chat="never") == "<s>red⟦ blue</s>⟧"
    assert "no chat template" in project.refusal(
        "InvalidDataset", base=project.models(chat=False), data={"chat": "always"}
    )


def test_which_answers_are_trained(project):
    row = {"messages": messages(("user", "a"), ("assistant", "red"), ("user", "b"), ("assistant", "blue seed"))}
    only_last = chat(("user", "a"), ("assistant", "red"), ("user", "b"), ("assistant", "blue seed"))
    only_last = only_last.replace("⟦red<|im_end|>⟧", "red<|im_end|>")
    assert shown(project, row, trainOn="lastResponse") == only_last
    assert shown(project, {"prompt": row["messages"][:3], "completion": row["messages"][3:]}) == only_last
    assert shown(project, row, maxCompletionLength=1).endswith(
        "⟦red<|im_end|>⟧\n<|im_start|>user\nb<|im_end|>\n<|im_start|>assistant\n⟦blue⟧"
    )
    row["messages"][1]["weight"] = 0
    assert shown(project, row) == only_last


def test_token_rows_keep_their_labels_and_lose_their_padding(project):
    padded = {"input_ids": [0, 7, 8, 1, 1], "labels": [-100, -100, 8, 1, 1], "attention_mask": [1, 1, 1, 1, 0]}
    project.write("rows.jsonl", jsonl([padded | {"text": "other"}, {"input_ids": [0, 7, 8]}]))
    assert project.examples() == [
        {"input_ids": [0, 7, 8, 1], "labels": [-100, -100, 8, 1]},
        {"input_ids": [0, 7, 8], "labels": [-100, 7, 8]},
    ]


def test_a_pad_token_that_is_eos_leaves_eos_trained(project):
    row = {"prompt": "red", "completion": " blue"}
    assert shown(project, row, plain=True, tokenizer={"padToken": "</s>"}) == "<s>red⟦ blue</s>⟧"


def test_rows_over_the_length(project):
    spec = {"base": project.models(chat=False), "training": {"maxLength": 4}}
    project.write("rows.jsonl", jsonl([{"text": "red blue seed tree bird"}]))
    assert project.texts(**spec) == ["<s>⟦red blue seed⟧", "<s>⟦ tree bird</s>⟧"]
    assert project.texts(**spec, data={"onTooLong": "truncate"}) == ["<s>⟦red blue seed⟧"]
    pairs = [("red", " blue"), ("red", " blue seed tree"), ("red red red red", " blue"), ("red", " ")]
    project.write("rows.jsonl", jsonl({"prompt": a, "completion": b} for a, b in pairs))
    assert project.texts(**spec) == ["<s>red⟦ blue</s>⟧", "<s>red⟦ blue seed⟧"]
    ran = project.check(**spec)
    assert ran.status["data"] == {"examples": 2, "tokens": 8, "targetTokens": 4, "truncated": 1, "skipped": 2}
    assert "whose prompt fills all 4 tokens" in ran.log and "rows truncated: 1" in ran.log
    assert project.check(**spec, data={"onTooLong": "skip"}).status["data"]["skipped"] == 3
    assert "line 2: 6 tokens, over the limit of 4" in project.refusal(
        "InvalidDataset", **spec, data={"onTooLong": "fail"}
    )


def test_the_models_own_length_limit_applies(project):
    project.write("rows.jsonl", jsonl([{"text": "red " * 600}]))
    assert max(len(example["labels"]) for example in project.examples()) == 512


def test_it_fails_when_no_row_has_a_target(project):
    message = project.refusal("InvalidDataset", training={"maxLength": 4})
    assert "no usable row: 24 whose prompt fills" in message


GOOD = {"prompt": "red", "completion": "blue"}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"prompt": "a", "completion": "b"', "not valid JSON"),
        ('"text"', "not an object"),
        ({"question": "a", "id": 1, "answer": "b"}, "columns: {prompt: question, completion: answer}"),
        (
            {"Customer said": "aaaa", "n": 1, "We said": "bbb"},
            'columns: {prompt: "Customer said", completion: "We said"}',
        ),
        ({"dialog": messages(("user", "a"))}, "'dialog' has no assistant turn"),
        ({"rows": [GOOD]}, "jsonKey: rows"),
        ({"prompt": "a", "completion": None}, "'completion' has no value"),
        ({"prompt": "a", "completion": None, "text": "c"}, "'completion' has no value"),
        ('{"prompt": "a", "completion": NaN}', "'completion' has no value"),
        ({"prompt": "a", "completon": "b", "text": "c"}, "the rows before have answers"),
        ({"prompt": "a", "completion": {"x": 1}}, "is an object, not text"),
        ({"messages": messages(("user", "a"), ("assistant", "b")), "chosen": "c", "rejected": "d"}, "preference data"),
        ({"messages": messages(("narrator", "a"))}, "unknown role 'narrator'"),
        ({"messages": messages(("user", "a"))}, "no assistant turn"),
        ({"messages": messages(("user", [{"type": "image"}]))}, "sees no images"),
        ({"messages": messages(("user", "a")) * 2001}, "over the limit of 2000"),
        ({"input_ids": [1, 999]}, "token id 999 is outside"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "do not shift"),
        ({"input_ids": [1, 2], "labels": [1]}, "differ in length"),
        ('{"prompt": "\\ud83d", "completion": "b"}', "half of a character"),
        pytest.param('{"a":' * 65 + "1" + "}" * 65, "nested more than 64", id="deep"),
        pytest.param("[" * 200_000, "nested more than 64", id="deeper than Python"),
        pytest.param('{"text": "' + "a" * (9 << 20) + '"}', "over the limit of 8 Mi", id="large"),
    ],
)
def test_a_bad_row_is_named_or_skipped(project, row, cause):
    project.write(
        "rows.jsonl", jsonl([GOOD]) + "\n" + (row + "\n" if isinstance(row, str) else jsonl([row])) + jsonl([GOOD])
    )
    message = project.refusal("InvalidDataset")
    assert "rows.jsonl, line 3: " in message and cause in message
    data = project.check(data={"onInvalid": "skip"}).status["data"]
    assert (data["examples"], data["skipped"]) == (2, 1)


@pytest.mark.parametrize(
    ("data", "reason", "cause"),
    [
        (
            {"template": {"text": "{{ promt }}"}},
            "InvalidDataset",
            "'promt' is undefined; the row has 'prompt', 'completion'",
        ),
        ({"template": {"text": "{prompt}"}}, "InvalidSpec", "uses no column"),
        ({"template": {"text": "{{ prompt "}}, "InvalidSpec", "template.text, line 1"),
        ({"template": {"text": "{{ prompt.__class__ }}"}}, "InvalidDataset", "unsafe"),
        ({"template": {"text": "{{ row.items }}"}}, "InvalidDataset", "prints a method"),
        (
            {"columns": {"prompt": "question"}},
            "InvalidDataset",
            "names 'question', and the row has the columns 'prompt'",
        ),
        ({"columns": {"system": "sys"}}, "InvalidDataset", "no row has the column 'sys'"),
        ({"responseMarker": "###"}, "InvalidDataset", "is for text rows"),
        (
            {"responseMarker": "###", "columns": {"text": "prompt"}},
            "InvalidDataset",
            "does not hold the responseMarker",
        ),
        ({"trainOn": "responses", "columns": {"text": "prompt"}}, "InvalidDataset", "have no response"),
    ],
)
def test_settings_that_do_not_fit_the_rows(project, data, reason, cause):
    assert cause in project.refusal(reason, data=data)


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"question": "q", "answer": "a", "text": "passage"}, "only 'text' is trained on, and not 'answer'"),
        ({"text": "about", "data": [GOOD]}, "and not 'data'"),
        (
            {"messages": messages(("user", "a"), ("assistant", "b"), ("user", "c")), "completion": "d"},
            "and not 'completion'",
        ),
        ({"prompt": "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n", "completion": "a"}, "set `chat: never`"),
        ({"prompt": "", "completion": "a"}, "empty prompt"),
        (GOOD, None),
    ],
)
def test_rows_that_are_usable_but_probably_not_as_meant(project, row, warning):
    project.write("rows.jsonl", jsonl([row]))
    log = project.check().log
    assert warning in log if warning else "warning" not in log


def test_an_empty_last_answer_is_not_replaced_by_an_earlier_one(project):
    project.write(
        "rows.jsonl",
        jsonl([GOOD, {"messages": messages(("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", ""))}]),
    )
    assert project.check(data={"trainOn": "lastResponse"}).status["data"]["skipped"] == 1


def test_a_null_never_becomes_the_word_none(project):
    row = {"a": "red", "b": None, "c": {"d": None}}
    assert (
        shown(project, row, template={"text": "{{ a }}{{ b or '' }}{{ b if b is not none else '' }}"}) == "<s>⟦red</s>⟧"
    )
    for text in ("{{ b }}", "{{ b | trim }}", "{{ a ~ b }}", "{{ c.d }}"):
        assert "prints a null" in project.refusal("InvalidDataset", data={"template": {"text": text}})


def test_limit_counts_rows_before_validation(project):
    project.write("rows.jsonl", jsonl([GOOD, {}, GOOD, GOOD]) + "broken")
    assert project.check(data={"limit": 3, "onInvalid": "skip"}).status["data"]["examples"] == 2


def test_preview_shows_control_characters_instead_of_sending_them(project):
    assert shown(project, {"text": "a\x1b[2Jb"}, plain=True) == "<s>⟦a\\x1b[2Jb</s>⟧"
