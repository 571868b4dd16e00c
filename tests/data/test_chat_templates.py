"""Masks under stock chat templates, against the twins in TRL's package that mark the assistant's spans."""

import re
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from lorakeet.data import Dataset, Tokenizer
from lorakeet_trainer.data.chat import FIXED_DATE
from lorakeet_trainer.data.encode import Encoder
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.shapes import RowReader
from lorakeet_trainer.data.vocabulary import Vocabulary
from tests.support.models import make_tokenizer
from tests.support.project import jsonl

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
# Each family's EOS token, and the other tokens that its generation config stops at.
FAMILIES = {
    "llama3": ["<|eot_id|>"],
    "llama3_1": ["<|eot_id|>", "<|eom_id|>"],
    "llama3_2": ["<|eot_id|>", "<|eom_id|>"],
    "qwen2_5": ["<|im_end|>"],
    "qwen3": ["<|im_end|>"],
    "qwen3_5_think": ["<|im_end|>"],
    "qwen3_coder": ["<|im_end|>"],
    "gemma": ["<eos>"],
    "gemma3": ["<eos>", "<end_of_turn>"],
    "mistral": ["</s>"],
    "mistral_v3": ["</s>"],
    "mistral_medium_3_5": ["</s>"],
    "phi3": ["<|endoftext|>"],
    "phi3_5": ["<|endoftext|>"],
    "phi4": ["<|im_end|>"],
    "deepseekv3": ["<｜end▁of▁sentence｜>"],
    "deepseek_r1_distill": ["<｜end▁of▁sentence｜>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "cohere2": ["<|END_OF_TURN_TOKEN|>"],
    "smollm2": ["<|im_end|>"],
}
TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Looks up the weather.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}},
    },
}


@pytest.fixture(autouse=True)
def serving_on_the_fixed_date(request, monkeypatch):
    if "todays_date" not in request.node.name:
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: FIXED_DATE))


def talk(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def tool_talk(arguments):
    call = {"id": "abc123456", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        {"role": "user", "content": "Is it raining?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "drizzle", "tool_call_id": "abc123456"},
        {"role": "assistant", "content": "A little."},
    ]


class Family:
    def __init__(self, name, stops=None):
        self.name = name
        stops = stops or FAMILIES[name]
        source = (TEMPLATES / f"{name}.jinja").read_text()
        tags = re.findall(r"<[|｜][^<>\s'\"]+[|｜]>|<\w+_of_turn>|</?think>|\[/?[A-Z_]{4,}\]", source)
        self.tokenizer = make_tokenizer(source, sorted({*tags, *stops}), eos=stops[0])
        self.notices = []
        vocabulary = Vocabulary(self.tokenizer, Tokenizer(), 9999, self.tokenizer.convert_tokens_to_ids(stops))
        self._dataset = Dataset(uri="rows.jsonl")
        self._encoder = Encoder(vocabulary, self._dataset, lambda reason, _: self.notices.append(reason))

    def encode(self, messages, tools=None):
        """Returns the text, and its runs of targets, both decoded from the tokens."""
        example = RowReader(self._dataset, None).read({"messages": messages, "tools": tools})
        draft = self._encoder.draft(example)
        tokens = self._encoder.tokens(draft, *self._encoder.tokenize([draft]))
        runs = [tokens.ids[slice(*run.span())] for run in re.finditer(b"\1+", tokens.mask)]
        return self.tokenizer.decode(tokens.ids), [self.tokenizer.decode(run) for run in runs]

    def served(self, messages, tools=None):
        return self.tokenizer.apply_chat_template(messages, tools, tokenize=False)

    def twin(self, messages, tools=None):
        source = (TEMPLATES / f"{self.name}_training.jinja").read_text()
        options = self.tokenizer.special_tokens_map
        (text,), (spans,) = render_jinja_template([messages], tools, None, source, True, **options)
        joined = []
        for start, end in spans:
            joined.append((joined.pop()[0] if joined and joined[-1][1] == start else start, end))
        return text, [text[start:end] for start, end in joined]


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


def test_reasoning_that_a_template_drops_is_reported():
    family = Family("deepseek_r1_distill")
    family.encode(talk("Hm?", "<think>\nwhy\n</think>\nBecause."))
    assert family.notices == ["ReasoningDropped"]


def test_parts_of_a_tool_call_turn_that_a_template_drops():
    messages = tool_talk({"city": "Paris"})
    messages[1]["content"] = "Let me look."
    (family := Family("llama3_1")).encode(messages, [TOOL])
    assert family.notices == ["TextDropped"]
    messages[1]["tool_calls"] *= 2
    with pytest.raises(BadRow, match="does not print every tool call"):
        Family("gptoss").encode(messages, [TOOL])


def test_a_template_whose_answers_end_with_the_next_turns_token():
    _, spans = Family("glm4moe", ["<|endoftext|>", "<|user|>", "<|observation|>"]).encode(talk("a", "One", "b", "Two"))
    assert [span.rpartition("\n")[2] for span in spans] == ["One<|user|>", "Two<|user|>"]


def test_no_stock_template_trains_a_prompt_or_misses_an_answer():
    names = [path.stem for path in TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training")]
    assert len(names) > 50
    for name in names:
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
