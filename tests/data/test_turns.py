"""Conversations as other tools write them train what OpenAI's form of them does."""

import json

import pandas
import pytest

from tests.support.project import jsonl
from tests.support.turns import chat, messages, shown

# It prints all that a message can hold.
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}]{{ m.tool_call_id ~ ':' if m.tool_call_id }}"
    "{{ '(' ~ m.reasoning_content ~ ')' if m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.id }}={{ c.function | tojson }}{% endfor %}</s>{% endfor %}"
    "{{ '[assistant]' if add_generation_prompt }}"
)
ASK = {"role": "user", "content": "red"}
SCHEMA = {"type": "object"}
TIDE = {"name": "tide", "arguments": {"port": "Oban"}}
WIND = {"name": "wind", "arguments": {}}


def printed(project, row):
    return shown(project, row, tokenizer={"chatTemplate": TEMPLATE})


def refusal(project, *turns):
    project.write("rows.jsonl", jsonl([{"messages": [ASK, *turns]}]))
    return project.refusal("InvalidDataset", tokenizer={"chatTemplate": TEMPLATE})


@pytest.mark.parametrize(
    ("flag", "trained"),
    [
        *(({name: 0}, False) for name in ("weight", "loss_weight", "lossWeight", "loss_scale", "step_loss_mask")),
        *(({name: False}, False) for name in ("train", "training", "trainable", "loss", "label", "weight")),
        ({"weight": "0"}, False),
        ({"train": "False"}, False),
        ({"masked": True}, False),
        ({"train": True, "weight": 0.0}, False),
        ({"train_detail": [{"begin_offset": 0, "end_offset": 2, "train": False}]}, False),
        ({"content": [{"type": "text", "text": "bad", "train": False}]}, False),
        ({"masked": False, "train": True, "loss_weight": 1.0}, True),
        ({"weight": None}, True),
    ],
)
def test_a_flag_masks_its_answer(project, flag, trained):
    turns = [("user", "a"), ("assistant", "bad"), ("user", "b"), ("assistant", "good")]
    row = {"messages": messages(*turns)}
    row["messages"][1] |= flag
    expected = chat(*turns)
    assert shown(project, row) == (expected if trained else expected.replace("⟦bad<|im_end|>⟧", "bad<|im_end|>"))


def test_a_weight_that_cannot_be_kept_is_named(project):
    turns = [ASK | {"train": True}, {"role": "assistant", "content": "blue", "loss_weight": 0.5}]
    project.write("rows.jsonl", jsonl([{"messages": turns}]))
    log = project.check().log
    assert "'train' in a user turn" in log and "'loss_weight' in an answer, unless it is 0 or 1" in log


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ({"content": "a", "weight": -1}, "negative `weight`"),
        ({"content": "ab", "train_detail": [{"train": False}, {"train": True}]}, "only a part"),
        ({"content": [{"text": "a", "train": False}, {"text": "b"}]}, "only some of its parts"),
        ({"content": "a", "images": ["cat.png"]}, "only text"),
        ({"parts": [{"fileData": {"fileUri": "cat.png"}}]}, "only text"),
        ({"content": [{"image": {"format": "png"}}]}, "where an image belongs"),
        ({"content": [{"type": "text", "text": "a", "image": "cat.png"}]}, "only text"),
        ({"content": [{"document": {"name": "a"}}]}, "the keys 'document'"),
        ({"tool_calls": [{"name": "tide", "port": "Oban"}]}, "'port' and no `arguments`"),
        ({"content": [{"type": "tool_result", "content": "a"}]}, "tool result and the role assistant"),
        ({"role": "tool", "content": [{"type": "image_url", "image_url": {"url": "cat.png"}}]}, "only text"),
    ],
)
def test_a_turn_that_would_train_something_else_is_refused(project, answer, cause):
    assert cause in refusal(project, {"role": "assistant"} | answer)


BOTH_CALLS = f"call00001={json.dumps(TIDE)}call00002={json.dumps(WIND)}</s>⟧"


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        (messages(("tool_call", json.dumps(TIDE)), ("tool_call", json.dumps(WIND))), BOTH_CALLS),
        (messages(("function_call", TIDE), ("function_call", WIND), role="from", content="value"), BOTH_CALLS),
        ([{"role": "assistant", "function_call": call} for call in (TIDE, WIND)], BOTH_CALLS),
        (messages(("assistant", "So"), ("tool_call", TIDE), ("tool_call", WIND)), "So" + BOTH_CALLS),
        (messages(("assistant", [{"type": "tool_call", "value": json.dumps(c)} for c in (TIDE, WIND)])), BOTH_CALLS),
        ([{"role": "ai", "tool_calls": [{"name": "tide", "args": {"port": "Oban"}}, {"name": "wind"}]}], BOTH_CALLS),
        ([{"type": "ai", "content": "", "tool_calls": [TIDE, WIND | {"arguments": None, "status": "ok"}]}], BOTH_CALLS),
        ([{"role": "assistant", "toolCalls": [{"name": "tide", "input": '{"port": "Oban"}'}, WIND]}], BOTH_CALLS),
    ],
)
def test_calls_are_one_turn_with_their_arguments(project, turns, expected):
    assert printed(project, {"messages": [ASK, *turns]}) == f"[user]red</s>[assistant]⟦{expected}"


def test_calls_in_a_row_with_different_flags_are_refused(project):
    calls = messages(("tool_call", TIDE), ("tool_call", WIND))
    assert "flag both alike" in refusal(project, calls[0] | {"loss": False}, calls[1])


ANTHROPIC = {
    "system": [{"type": "text", "text": "loud", "cache_control": {"type": "ephemeral"}}],
    "tools": [{"name": "tide", "input_schema": SCHEMA}],
    "messages": messages(
        ("user", "red"),
        (
            "assistant",
            [
                {"type": "thinking", "thinking": "hm", "signature": "x"},
                {"type": "tool_use", "id": "call00001", "name": "tide", "input": {"port": "Oban"}},
            ],
        ),
        ("user", [{"type": "tool_result", "tool_use_id": "call00001", "content": '{"m": 3}', "is_error": False}]),
        ("assistant", [{"type": "text", "text": "blue"}]),
    ),
}
VERTEX = {
    "systemInstruction": {"role": "system", "parts": [{"text": "loud"}]},
    "tools": [{"functionDeclarations": [{"name": "tide", "parameters": SCHEMA}]}],
    "contents": messages(
        ("user", [{"text": "r"}, {"text": "ed"}]),
        ("model", [{"text": "hm", "thought": True}, {"functionCall": {"name": "tide", "args": {"port": "Oban"}}}]),
        ("user", [{"functionResponse": {"name": "tide", "response": {"m": 3}}}]),
        ("model", [{"text": "blue"}]),
        content="parts",
    ),
}
BEDROCK = {
    "schemaVersion": "bedrock-conversation-2024",
    "system": [{"text": "loud"}],
    "toolConfig": {"tools": [{"toolSpec": {"name": "tide", "inputSchema": {"json": SCHEMA}}}]},
    "messages": messages(
        ("user", [{"text": "red"}]),
        (
            "assistant",
            [
                {"reasoningContent": {"reasoningText": {"text": "hm"}}},
                {"toolUse": {"toolUseId": "call00001", "name": "tide", "input": {"port": "Oban"}}},
            ],
        ),
        ("user", [{"toolResult": {"toolUseId": "call00001", "content": [{"json": {"m": 3}}], "status": "success"}}]),
        ("assistant", [{"text": "blue"}]),
    ),
}
TYPE_AND_VALUE = {
    "tools": json.dumps([{"name": "tide", "parameters": SCHEMA}]),
    "messages": messages(
        ("system", [{"type": "text", "value": "loud"}]),
        ("user", [{"type": "text", "value": "red", "image": ""}]),
        ("assistant", [{"type": "reasoning", "value": "hm"}, {"type": "tool_call", "value": json.dumps(TIDE)}]),
        ("tool", [{"type": "text", "value": '{"m": 3}'}]),
        ("assistant", [{"type": "text", "value": "blue"}]),
    ),
}


@pytest.mark.parametrize(
    "row", [ANTHROPIC, VERTEX, BEDROCK, TYPE_AND_VALUE], ids=["anthropic", "vertex", "bedrock", "value"]
)
def test_other_services_rows(project, row):
    tools = json.dumps([{"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}])
    assert printed(project, row) == (
        f"{tools}[system]loud</s>[user]red</s>[assistant]⟦(hm)call00001={json.dumps(TIDE)}</s>⟧"
        '[tool]call00001:{"m": 3}</s>[assistant]⟦blue</s>⟧'
    )
    log = project.check(tokenizer={"chatTemplate": TEMPLATE}).log
    assert "have no effect" not in log and "trained on, and not" not in log


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ({"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}, {"text": "a"}]}, "(hm)a"),
        ({"content": [{"type": "thinking", "text": "hm"}, {"type": "text", "text": "a"}]}, "(hm)a"),
        ({"content": "a", "thinking": True}, "a"),
        ({"content": None, "refusal": "No."}, "No."),
    ],
)
def test_reasoning_and_refusals(project, answer, expected):
    row = {"messages": [ASK, {"role": "assistant"} | answer]}
    assert printed(project, row) == f"[user]red</s>[assistant]⟦{expected}</s>⟧"


def test_a_tools_own_list_stays_json(project):
    found = [{"type": "image", "source": "web", "url": "cat.png"}, {"text": "a cat"}]
    row = {"messages": [ASK, *messages(("tool_call", WIND), ("tool", found), ("assistant", "blue"))]}
    assert f"[tool]call00001:{json.dumps(found)}</s>" in printed(project, row)


@pytest.mark.parametrize("spell", [json.dumps, lambda turns: turns], ids=["json", "as pandas writes lists"])
@pytest.mark.parametrize("split", [True, False], ids=["prompt and completion", "messages"])
def test_turns_in_a_table_cell(project, spell, split):
    turns = messages(("user", "it's red"), ("assistant", "blue"))
    row = {"prompt": spell(turns[:1]), "completion": spell(turns[1:])} if split else {"messages": spell(turns)}
    pandas.DataFrame([row]).to_csv(project.folder / "rows.csv")
    assert project.texts(data={"uri": "rows.csv"}) == [chat(("user", "it's red"), ("assistant", "blue"))]


def test_json_that_is_the_task_itself_stays_text(project):
    talk = json.dumps(messages(("user", "a"), ("assistant", "b")))
    for prompt, completion in (("write one", talk), (talk, "fine")):
        assert shown(project, {"prompt": prompt, "completion": completion}) == chat(
            ("user", prompt), ("assistant", completion)
        )
        assert "looks like a list of turns, and is trained as text" in project.check().log
    asked = json.dumps([ASK])
    row = {"prompt": asked, "completion": "blue"}
    assert shown(project, row) == chat(("user", "red"), ("assistant", "blue"))
    assert "to train it as text, use a `template`" in project.check().log
    template = {"prompt": "{{ prompt }}", "completion": "{{ completion }}"}
    assert shown(project, row, template=template) == chat(("user", asked), ("assistant", "blue"))


@pytest.mark.parametrize("item", [{"from": "Oban", "to": "Mull", "value": 3}, {"role": "user", "name": "Ann"}])
def test_json_that_only_shares_a_key_with_turns_stays_text(project, item):
    text = json.dumps([item])
    assert shown(project, {"prompt": text, "completion": text}) == chat(("user", text), ("assistant", text))


def test_turns_that_numpy_printed_are_refused(project):
    row = {"prompt": "[{'role': 'system', 'content': 'a'}\n {'role': 'user', 'content': 'b'}]"}
    project.write("rows.jsonl", jsonl([row | {"completion": "[{'role': 'assistant', 'content': 'c'}]"}]))
    assert "write them as JSON" in project.refusal("InvalidDataset")
