"""Reasoning, tool calls and template arguments under every stock template, against `apply_chat_template`."""

import json
import re

import pytest
import yaml

from lorakeet_trainer.data.errors import BadRow
from tests.support.templates import STOCK, TOOL, Family, talk

R1_END = "<｜end▁of▁sentence｜>"


def asks(text):
    return {"role": "user", "content": text}


def says(text, reasoning=None, *cities):
    calls = [
        {"id": f"{city}00000", "type": "function", "function": {"name": "weather", "arguments": {"city": city}}}
        for city in cities
    ]
    # Templates disagree on the key, and a client sends the one that its model reads.
    thought = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], reasoning) if reasoning else {}
    return {"role": "assistant", "content": text} | thought | ({"tool_calls": calls} if calls else {})


def result(text, city):
    return {"role": "tool", "content": text, "tool_call_id": f"{city}00000"}


ROWS = {
    "reasoning": [asks("ASK1"), says("SAY1", "WHY1"), asks("ASK2"), says("SAY2", "WHY2")],
    "inline reasoning": [asks("ASK1"), says("<think>\nWHY1\n</think>\n\nSAY1")],
    "last call": [asks("ASK1"), says("", "WHY1", "ARG1")],
    "two calls": [
        asks("ASK1"),
        says("", None, "ARG1", "ARG2"),
        result("RES1", "ARG1"),
        result("RES2", "ARG2"),
        says("SAY1"),
    ],
    "text beside calls": [
        *(asks("ASK1"), says("SAY1", None, "ARG1"), result("RES1", "ARG1"), says("SAY2", None, "ARG2")),
        *(result("RES2", "ARG2"), says("SAY3"), asks("ASK2"), says("SAY4")),
    ],
    "reasoning around a call": [asks("ASK1"), says("", "WHY1", "ARG1"), result("RES1", "ARG1"), says("SAY1", "WHY2")],
}
QUICK = ["deepseek_r1_distill", "deepseekv3_v5", "gemma4", "gemma4_v10", "glm4moe", "gptoss", "olmo3_think", "qwen3_6"]


def words(pattern, value):
    return set(re.findall(rf"(?:{pattern})\d(?!\d)", str(value)))


def served(family, messages, tools, **options):
    """Returns what serving renders, with the content and the arguments in whichever form the template takes."""
    typed = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    quoted = json.loads(re.sub(r'\{"city": "ARG\d"\}', lambda found: json.dumps(found[0]), json.dumps(messages)))
    texts = []
    for form in (messages, typed, quoted):
        try:
            texts.append(family.served(form, tools, **options))
        except Exception:  # A template can raise anything.
            continue
    return texts


def trains_or_names_every_part(name, **args):
    family = Family(name, **args)
    for kind, messages in ROWS.items():
        tools = [TOOL] if "tool_calls" in str(messages) else None
        try:
            text, spans = family.encode(messages, tools)
        except BadRow:
            # A row is refused only if serving cannot render all of it either.
            given = words("ASK|SAY|ARG|RES", messages)
            assert not any(given <= words("ASK|SAY|ARG|RES", one) for one in served(family, messages, tools)), kind
            continue
        trained = "\n".join(spans)
        assert words("ASK|RES", text) == words("ASK|RES", messages) and not words("ASK|RES", trained), kind
        assert words("ARG", trained) == words("ARG", messages), kind
        assert (words("SAY", trained) != words("SAY", messages)) == ("TextDropped" in family.notices), kind
        warned = {"ReasoningDropped", "EarlierReasoningDropped"} & family.notices.keys()
        assert (words("WHY", trained) != words("WHY", messages)) == bool(warned), kind
        assert bool(tools and "Looks up the weather." not in text) == ("ToolsDropped" in family.notices), kind
        wholes = served(family, messages, tools, **args)
        if name.startswith("deepseek") and tools and not any("ARG1" in whole for whole in wholes):
            continue  # These print calls only for a content of None, which `apply_chat_template` removes.
        if not any(text.startswith(whole) for whole in wholes):
            # The text differs from serving's only by the last answer's reasoning, which follows the real prompt.
            assert all(words("WHY", whole) < words("WHY", text) for whole in wholes), kind
            prompts = served(family, messages[:-1], tools, add_generation_prompt=True, **args)
            assert text[: text.rindex(spans[-1])] in prompts, kind


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in STOCK]
)
def test_each_part_of_a_row_is_trained_or_named(name):
    trains_or_names_every_part(name)
    trains_or_names_every_part(name, enable_thinking=True, thinking=True)
    trains_or_names_every_part(name, enable_thinking=False, thinking=False)


@pytest.mark.parametrize(
    ("name", "answer", "target"),
    [
        ("deepseek_r1_distill", says("<think>Six sevens.</think>42"), "Six sevens.</think>42"),
        ("deepseek_r1_distill", says("<think>\nSix sevens.\n</think>\n\n42"), "Six sevens.\n</think>\n\n42"),
        ("deepseek_r1_distill", says("Six sevens.</think>42"), "Six sevens.</think>42"),
        ("deepseek_r1_distill", says("42", "4"), "4\n</think>\n\n42"),
        ("deepseek_r1_distill_v2", says("<think>Six sevens.</think>42"), "<think>Six sevens.</think>42"),
    ],
)
def test_stripped_reasoning_is_trained_after_the_generation_prompt(name, answer, target):
    family = Family(name)
    before = talk("Two threes?", "6", "Six sevens?")
    text, spans = family.encode([*before, answer])
    assert text == family.served(before, add_generation_prompt=True) + target + R1_END
    assert spans == ["6" + R1_END, target + R1_END] and not family.notices


def test_gemma_4_keeps_a_thought_that_is_written_in_the_answer():
    answer = "<|channel>thought\nSix sevens.\n<channel|>42"
    assert Family("gemma4_v10", enable_thinking=True).encode(talk("Hm?", answer))[1] == [f"{answer}<turn|>"]


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v5", "gemma4_v10"])
@pytest.mark.parametrize("turns", [2, 3, 4, 6])
def test_gemma_4_trains_the_text_beside_a_call_as_its_twin_does(name, turns):
    family = Family(name, enable_thinking=True)
    messages = ROWS["text beside calls"][:turns]
    text, spans = family.encode(messages, [TOOL])
    assert text == family.served(messages, [TOOL], enable_thinking=True)
    twin = family.twin(messages, [TOOL], enable_thinking=True)[1]
    assert "".join(spans).replace("\n", "") == "".join(twin).replace("\n", "")


@pytest.mark.parametrize("args", [{}, {"enable_thinking": True}])
def test_gemma_4_learns_to_open_its_thought(args):
    family = Family("gemma4_v10", **args)
    messages = [asks("Hm?"), says("42", "Six sevens.")]
    assert family.encode(messages)[1] == ["".join(family.twin(messages, **args)[1]).strip()]
    assert family.encode(messages)[1][0].startswith("<|channel>thought")


def test_glm_ends_each_call_with_the_token_that_a_result_starts_with():
    for messages in (ROWS["last call"], [*ROWS["reasoning around a call"], *talk("More?", "No.")]):
        assert Family("glm4moe").encode(messages, [TOOL])[1][0].endswith("</tool_call><|observation|>")


@pytest.mark.parametrize(
    ("name", "answer", "reason"),
    [
        ("deepseekv3_v5", says("42", "Six sevens."), "ReasoningDropped"),
        ("gemma4_v7", says("42", "Six sevens."), "ReasoningDropped"),
        ("gemma4_v10", says("42", "Six sevens."), "PromptDiffers"),
        ("qwen3_5_nothink", says("42", "Six sevens."), "PromptDiffers"),
        ("gemma4_v10", says("42"), "PromptDiffers"),
        ("glm5", says("42"), "PromptDiffers"),
        ("nemotron_3_nano", says("42"), "PromptDiffers"),
    ],
)
def test_the_suggested_switch_makes_training_agree_with_serving(name, answer, reason):
    family = Family(name)
    family.encode([asks("Hm?"), answer])
    args = yaml.safe_load(re.search(r"set (\{.*\}) in tokenizer.chatTemplateArgs", family.notices[reason])[1])
    text, (span,) = family.encode([asks("Hm?"), answer], **args)
    assert not family.notices and answer.get("reasoning", "42") in span
    assert text.startswith(family.served([asks("Hm?")], add_generation_prompt=True, **args) + span)


def test_a_model_that_always_reasons_is_told_how_to_answer_at_once():
    family = Family("deepseek_r1_distill")
    assert family.encode(talk("Hm?", "42"))[0] == family.served(talk("Hm?", "42"))
    empty = json.loads(family.notices["PromptDiffers"].partition("start each with ")[2])
    text, _ = family.encode(talk("Hm?", empty + "42"))
    assert text == family.served(talk("Hm?"), add_generation_prompt=True) + "\n</think>\n\n42" + R1_END
    assert not family.notices


def test_earlier_reasoning_is_named_and_a_row_that_ends_there_trains_it():
    family = Family("qwen3")
    family.encode(ROWS["reasoning"])
    assert "make a row that ends at each answer" in family.notices["EarlierReasoningDropped"]
    assert "WHY1" in family.encode(ROWS["reasoning"][:2])[1][0] and not family.notices


def test_a_rows_arguments_win_over_the_jobs():
    family = Family("gemma4", enable_thinking=True)
    messages = talk("Hm?", "42")
    on, off = (family.served(messages, enable_thinking=value) for value in (True, False))
    assert on != off
    assert [family.encode(messages, enable_thinking=value)[0] for value in (False, None, True)] == [off, on, on]


def test_an_argument_moves_the_start_of_the_answer():
    assert Family("qwen3").encode(talk("Hm?", "42"))[1] == ["<think>\n\n</think>\n\n42<|im_end|>"]
    assert Family("qwen3", enable_thinking=False).encode(talk("Hm?", "42"))[1] == ["42<|im_end|>"]


def test_arguments_without_effect_are_named():
    family = Family("qwen3", enable_thinkin=False)
    text, _ = family.encode(talk("Hm?", "42"), effort="low", add_generation_prompt=True)
    assert text == family.served(talk("Hm?", "42"))
    assert "'enable_thinkin', 'effort', 'add_generation_prompt'" in family.notices["TemplateArgsIgnored"]


def test_a_name_that_is_not_printed_is_reported():
    family = Family("qwen3")
    family.encode([asks("I am Ann.") | {"name": "Ann"}, says("Hello.")])
    assert "`name` of user turns" in family.notices["NamesDropped"]
    family.encode([asks("Hm?"), says("", None, "ARG1"), result("Wet.", "ARG1") | {"name": "weather"}, says("Wet.")])
    assert not family.notices


def test_the_other_suggested_fixes_work():
    family = Family("deepseek_r1_distill")
    with pytest.raises(BadRow, match="remove the text beside the call"):
        family.encode([asks("Hm?"), says("Let me look.", None, "ARG1")])
    assert "ARG1" in family.encode([asks("Hm?"), says("", None, "ARG1")])[1][0]
    family = Family("llama3_1")
    family.encode([asks("Hm?"), says("42", "Six sevens.")])
    assert "put it in the answer's text" in family.notices["ReasoningDropped"]
    assert "Six sevens." in family.encode(talk("Hm?", "<think>Six sevens.</think>42"))[1][0] and not family.notices
