"""This module settles the form of a run's prompts, as a template that llama.cpp renders as training did."""

import re
from contextlib import suppress
from dataclasses import dataclass

from jinja2 import Environment

from lorakeet.base import Json
from lorakeet.data import Dataset
from lorakeet_trainer.data.chat_template import FIXED_DATE, Templates, apply_template, variables_read
from lorakeet_trainer.data.errors import BadRow

_SYSTEM_FIRST = r"{% if messages[0]['role'] == 'system' %}{{ messages[0]['content'] + '\n\n' }}{% endif %}"
_PLAIN = _SYSTEM_FIRST + "{{ messages[-1]['content'] }}"
_INSTRUCTION = _SYSTEM_FIRST + r"{{ '### Instruction:\n' + messages[-1]['content'] + '\n\n### Response:\n' }}"
_QUESTION = [{"role": "user", "content": "Why?"}]
_ESCAPES = str.maketrans({"\\": r"\\", "'": r"\'", "\n": r"\n", "\r": r"\r", "\t": r"\t"})
_ODD = re.compile(r"""\\[^nrt'"\\]""")
_NOW = re.compile(r"\bstrftime_now\(\s*('[^'\\]*'|\"[^\"\\]*\")\s*\)")


@dataclass(frozen=True)
class Prompt:
    templates: Templates
    special_tokens: dict[str, str]
    is_chat: bool
    """The model's chat template is used. Otherwise the template asks the last message alone, as plain rows did."""

    def text(self, messages: list[Json], **arguments: bool) -> str | None:
        """Returns the text from which the model answers, or None if the template refuses these messages."""
        variables = {"messages": messages, "tools": None, "add_generation_prompt": True}
        with suppress(BadRow):
            return apply_template(self.templates["default"], self.special_tokens | variables | arguments)
        return None

    def for_llama_cpp(self, lead: str) -> Templates:
        """Returns the templates, printing `lead` first, with those variables fixed that llama.cpp gives otherwise."""
        # Unless they are unset again, the server's own values overrule the defaults that training took.
        values = dict.fromkeys(("date_string", "datetime", "bos_token"), "left_undefined")
        if self.text(_QUESTION) != self.text(_QUESTION, enable_thinking=True):
            values["enable_thinking"] = "left_undefined"
        values |= {name: repr(token) for name, token in self.special_tokens.items()}
        for name in self.special_tokens.keys() & {"bos_token", "eos_token"}:  # The server reads these from the file.
            del values[name]

        def amended(source: str) -> str:
            blocks = [f"{{% set {name} = {values[name]} %}}" for name in sorted(variables_read(source) & values.keys())]
            blocks += [f"{{% if true %}}{{{{ {lead!r} }}}}{{% endif %}}"] if lead else []
            return _respelt("\n".join([*blocks, source]))  # Jinja removes the line break after a block.

        return {name: amended(source) for name, source in self.templates.items()}


def _respelt(source: str) -> str:
    """Returns a template that has the date of training, and none of the escapes at which llama.cpp refuses to start."""
    tokens = Environment().lex(source)
    # The others keep their spelling, since llama.cpp recognizes some templates by their text.
    changes = {text: _literal(_value_of(text)) for _, kind, text in tokens if kind == "string" and _ODD.search(text)}
    for old, new in changes.items():
        source = source.replace(old, new)
    return _NOW.sub(lambda call: _literal(FIXED_DATE.strftime(_value_of(call[1]))), source)


def _value_of(literal: str) -> str:
    return str(Environment().compile_expression(literal)())


def _literal(text: str) -> str:
    return f"'{text.translate(_ESCAPES)}'"


def prompt_of(templates: Templates, special_tokens: dict[str, str], dataset: Dataset, row_kind: str | None) -> Prompt:
    """Returns the form of the first data set's prompts. Rows of tokens or unmarked text keep the model's template."""
    marker = dataset.response_marker if row_kind == "text" else None
    is_plain = row_kind == "plain" or (dataset.chat == "never" and row_kind != "conversation")
    if "default" in templates and not is_plain:
        chat = Prompt(templates, special_tokens, is_chat=True)
        # A marker that the template prints itself shows that the rows were written with that template.
        if not marker or marker.strip() in (chat.text(_QUESTION) or ""):
            return chat
    source = _INSTRUCTION if row_kind == "instruction" else _PLAIN
    if marker:  # A space at its end belongs to the answer's first token.
        source += f"{{{{ {marker.rstrip(' ')!r} }}}}"
    return Prompt({"default": source}, special_tokens, is_chat=False)


def conversation(system: str | None, turns: list[str]) -> list[Json]:
    """Returns the messages in which the user and the assistant take these turns."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
    return [{"role": "system", "content": system}, *messages] if system else messages
