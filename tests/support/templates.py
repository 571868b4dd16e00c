"""The stock chat templates in TRL's package, each on a tiny tokenizer that knows its special tokens."""

import re
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from transformers.utils.chat_template_utils import render_jinja_template

from lorakeet.data import Dataset, Tokenizer
from lorakeet_trainer.data.chat_template import FIXED_DATE
from lorakeet_trainer.data.encode import Encoder
from lorakeet_trainer.data.shapes import RowReader
from lorakeet_trainer.data.vocabulary import Vocabulary
from tests.support.models import make_tokenizer

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
STOCK = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))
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
_GEMMA_4 = ["<eos>", "<turn|>", "<|tool_response>"]
_GLM = ["<|endoftext|>", "<|user|>", "<|observation|>"]
_BY_PREFIX = FAMILIES | {
    "gemma4": _GEMMA_4,
    "diffusion_gemma": _GEMMA_4,
    "glm": _GLM,
    "deepseek": FAMILIES["deepseekv3"],
}
TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Looks up the weather.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}},
    },
}


def _on_the_fixed_date():
    return patch("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: FIXED_DATE))


def source_of(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def stops_of(name):
    return _BY_PREFIX.get(max(filter(name.startswith, _BY_PREFIX), key=len, default=""), ["</s>"])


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
    def __init__(self, name, stops=None, **args):
        self.name = name
        stops = stops or stops_of(name)
        source = source_of(name)
        tags = re.findall(r"<[|｜][^<>\s'\"]+>|<\w+\|>|<\w+_of_turn>|</?think>|\[/?[A-Z_]{4,}\]", source)
        self.tokenizer = make_tokenizer(source, sorted({*tags, *stops}), eos=stops[0])
        changes = Tokenizer(chatTemplateArgs=args)
        self.vocabulary = Vocabulary(self.tokenizer, changes, 9999, self.tokenizer.convert_tokens_to_ids(stops))
        self.notices = {}

    def encode(self, messages, tools=None, **args):
        """Returns the text, and its runs of targets, both decoded from the tokens. `notices` are this row's."""
        self.notices = {}
        dataset = Dataset(uri="rows.jsonl")
        encoder = Encoder(self.vocabulary, dataset, self.notices.setdefault)
        row = {"messages": messages, "tools": tools} | ({"chat_template_kwargs": args} if args else {})
        draft = encoder.draft(RowReader(dataset, self.notices.setdefault).read(row))
        tokens = encoder.tokens(draft, *encoder.tokenize([draft]))
        runs = [tokens.ids[slice(*run.span())] for run in re.finditer(b"\1+", tokens.mask)]
        return self.tokenizer.decode(tokens.ids), [self.tokenizer.decode(run) for run in runs]

    def served(self, messages, tools=None, **options):
        with _on_the_fixed_date():
            return self.tokenizer.apply_chat_template(messages, tools, tokenize=False, **options)

    def twin(self, messages, tools=None, **args):
        """Returns the text and the targets by TRL's twin of the template, which marks the assistant's spans."""
        source = source_of(f"{self.name}_training")
        options = self.tokenizer.special_tokens_map | args
        with _on_the_fixed_date():
            (text,), (spans,) = render_jinja_template([messages], tools, None, source, True, **options)
        joined = []
        for start, end in spans:
            joined.append((joined.pop()[0] if joined and joined[-1][1] == start else start, end))
        return text, [text[start:end] for start, end in joined]
