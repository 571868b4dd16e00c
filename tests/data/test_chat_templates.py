"""Masks under stock chat templates, against the twins in TRL's package that mark the assistant's spans."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorakeet_trainer.data.errors import BadRow
from tests.support.project import jsonl
from tests.support.templates import FAMILIES, STOCK, TOOL, Family, talk, tool_talk


def same_spans(ours, theirs):
    """The twins also train the line break after the end of turn, which no model gets to produce."""
    assert [span.strip() for span in ours] == [span.strip() for span in theirs]
    assert all(
        our == their.rstrip("\n") or our.lstrip(" ") == their.rstrip("\n")
        for our, their in zip(ours, theirs, strict=True)
    )


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    "messages",
    [
        talk("Hello?", "Squawk."),
        talk("Hello?", "Squawk.", "Squawk.", "Hello?", "Ünï 🦜", "<b>two\n\nlines</b>"),
        [{"role": "system", "content": "Be a bird."}, *talk("Hello?", "Squawk.", "And?", "More.")],
    ],
    ids=["one turn", "echoes", "system"],
)
def test_targets_are_the_spans_that_the_twin_marks(name, messages):
    family = Family(name)
    if name in ("gemma", "mistral_v3") and messages[0]["role"] == "system":
        with pytest.raises(BadRow, match=r"System role not supported|roles must alternate"):
            family.encode(messages)
        return
    text, spans = family.encode(messages)
    assert text == family.served(messages)
    twin_text, twin_spans = family.twin(messages)
    if name in ("qwen3", "qwen3_5_think") and len(spans) > 1:
        # Serving leaves the reasoning block out of earlier turns, and the twin keeps it.
        assert twin_text != text
        twin_spans = [span.rpartition("</think>\n\n")[2] for span in twin_spans[:-1]] + twin_spans[-1:]
    if name == "qwen3_5_think":
        # One token holds the prompt's last line break and the answer's first. The twin leaves it to the prompt.
        twin_spans[-1] = "\n\n" + twin_spans[-1]
    same_spans(spans, twin_spans)


@pytest.mark.parametrize(
    "name", ["llama3_1", "llama3_2", "qwen2_5", "qwen3", "qwen3_coder", "mistral_medium_3_5", "deepseekv3", "gptoss"]
)
@pytest.mark.parametrize("arguments", [{"city": "Zürich"}, '{"city": "Zürich"}'], ids=["object", "string"])
def test_tool_calls_are_trained_and_results_are_not(name, arguments):
    family = Family(name)
    text, spans = family.encode(tool_talk(arguments), [TOOL])
    if name != "deepseekv3":  # whose stock template takes only the string
        assert text == family.served(tool_talk({"city": "Zürich"}), [TOOL])
    twin_spans = family.twin(tool_talk({"city": "Zürich"}), [TOOL])[1]
    if name == "qwen3":
        twin_spans[0] = twin_spans[0].rpartition("</think>\n\n")[2]
    same_spans(spans, twin_spans)
    assert "Zürich" in spans[0] and "\\" not in spans[0] and "drizzle" in text and "drizzle" not in "".join(spans)


def test_reasoning_is_trained_where_serving_shows_it():
    messages = talk("One?", "First.", "Two?", "Second.")
    messages[1]["reasoning_content"] = "early thought"
    messages[3]["thinking"] = "late thought"
    text, spans = Family("qwen3").encode(messages)
    assert spans == ["First.<|im_end|>", "<think>\nlate thought\n</think>\n\nSecond.<|im_end|>"]
    assert "early thought" not in text
    assert Family("gptoss").encode(messages)[1][1] == (
        "<|channel|>analysis<|message|>late thought<|end|>"
        "<|start|>assistant<|channel|>final<|message|>Second.<|return|>"
    )


def test_parts_of_a_tool_call_turn_that_a_template_drops():
    messages = tool_talk({"city": "Paris"})
    messages[1]["content"] = "Let me look."
    (family := Family("llama3_1")).encode(messages, [TOOL])
    assert list(family.notices) == ["TextDropped"]
    messages[1]["tool_calls"] *= 2
    with pytest.raises(BadRow, match="does not print every tool call"):
        Family("gptoss").encode(messages, [TOOL])


def test_a_template_whose_answers_end_with_the_next_turns_token():
    _, spans = Family("glm4moe", ["<|endoftext|>", "<|user|>", "<|observation|>"]).encode(talk("a", "One", "b", "Two"))
    assert [span.rpartition("\n")[2] for span in spans] == ["One<|user|>", "Two<|user|>"]


def test_no_stock_template_trains_a_prompt_or_misses_an_answer():
    assert len(STOCK) > 50
    for name in STOCK:
        _, spans = Family(name, ["</s>"]).encode(talk("Question one", "Reply one", "Question two", "Reply two"))
        assert len(spans) == 2 and "Reply one" in spans[0] and "Reply two" in spans[1], name
        assert "Question" not in "".join(spans), name


TRICKY = ["<|im_end|>", "<|im_start|>assistant\n", "<|im_start|>user\n", "yes", " no", "\n", "é", "🦜", "{{ x }}"]


@given(
    st.lists(
        st.lists(st.sampled_from(TRICKY), max_size=4).map(lambda parts: f"a{''.join(parts)}z"), min_size=2, max_size=8
    )
)
def test_text_that_looks_like_the_template_stays_text(contents):
    contents = contents[: len(contents) // 2 * 2]
    assert Family("qwen2_5").encode(talk(*contents))[1] == [f"{answer}<|im_end|>" for answer in contents[1::2]]


def test_todays_date_does_not_reach_the_tokens():
    assert "Today Date: 01 Jan 2025" in Family("llama3_2").encode(talk("Hi", "Ho"))[0]


def test_a_template_with_no_special_tokens(project):
    template = (
        "{% for m in messages %}{{ m.role | title }}: {{ m.content }}\n\n{% endfor %}"
        "{% if add_generation_prompt %}Assistant:{% endif %}"
    )
    project.write("rows.jsonl", jsonl([{"messages": talk("red", "blue", "seed", "tree")}]))
    (text,) = project.texts(tokenizer={"chatTemplate": template})
    assert text == "User: red\n\nAssistant:⟦ blue\n\n⟧User: seed\n\nAssistant:⟦ tree\n\n⟧"
    assert "will not learn to stop" in project.check(tokenizer={"chatTemplate": template}).log


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages[0].content }}", "does not print a question and then its answer"),
        ("{% for m in messages %}{{ m.content | upper }}{% endfor %}", "does not print"),
        (
            "{% for m in messages %}{{ m.content }}{% endfor %}{{ 'Bot:' if add_generation_prompt }}",
            "generation prompt",
        ),
        ("{% for m in messages %}", "refuses"),
    ],
)
def test_a_template_that_gives_no_mask_is_refused(project, template, cause):
    assert cause in project.refusal("InvalidSpec", tokenizer={"chatTemplate": template})


def test_a_template_that_drops_part_of_a_row_is_refused(project):
    project.write("rows.jsonl", jsonl([{"messages": tool_talk({})}]))
    assert "line 1: the chat template does not print tool calls" in project.refusal("InvalidDataset")
    project.write("rows.jsonl", jsonl([{"system": "Be brief.", "prompt": "a", "completion": "b"}]))
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}</s>{% endfor %}"
    assert "does not print this system turn" in project.refusal("InvalidDataset", tokenizer={"chatTemplate": template})
