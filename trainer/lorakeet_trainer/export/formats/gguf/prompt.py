"""This module settles the form of a run's prompts, as a template that llama.cpp renders as training did."""

from contextlib import suppress
from dataclasses import dataclass

from lorakeet.base import Json
from lorakeet.data import Dataset
from lorakeet_trainer.data.chat_template import Templates, apply_template, variables_read
from lorakeet_trainer.data.errors import BadRow

_SYSTEM_FIRST = r"{% if messages[0]['role'] == 'system' %}{{ messages[0]['content'] + '\n\n' }}{% endif %}"
_PLAIN = _SYSTEM_FIRST + "{{ messages[-1]['content'] }}"
_INSTRUCTION = _SYSTEM_FIRST + r"{{ '### Instruction:\n' + messages[-1]['content'] + '\n\n### Response:\n' }}"
_QUESTION = [{"role": "user", "content": "Why?"}]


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
        fixed: Json = {"bos_token": ""} | self.special_tokens
        for name in self.special_tokens.keys() & {"bos_token", "eos_token"}:
            del fixed[name]
        # llama-server always switches thinking on, and so would overrule the template's default.
        usual, on, off = (self.text(_QUESTION, **way) for way in ({}, *({"enable_thinking": v} for v in (True, False))))
        if on != usual == off:
            fixed["enable_thinking"] = False
        # Jinja removes the line break after each of these blocks.
        opening = f"{{{{ {lead!r} }}}}{{% if true %}}{{% endif %}}\n" if lead else ""
        return {
            name: "".join(
                f"{{% set {key} = {fixed[key]!r} %}}\n" for key in sorted(variables_read(text) & fixed.keys())
            )
            + opening
            + text
            for name, text in self.templates.items()
        }


def prompt_of(templates: Templates, special_tokens: dict[str, str], dataset: Dataset, row_kind: str | None) -> Prompt:
    """Returns the form of the first data set's prompts. Rows of text or tokens keep the model's template."""
    is_plain = row_kind == "plain" or (dataset.chat == "never" and row_kind != "conversation")
    if "default" in templates and not is_plain:
        return Prompt(templates, special_tokens, is_chat=True)
    return Prompt({"default": _INSTRUCTION if row_kind == "instruction" else _PLAIN}, special_tokens, is_chat=False)


def conversation(system: str | None, turns: list[str]) -> list[Json]:
    """Returns the messages in which the user and the assistant take these turns."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
    return [{"role": "system", "content": system}, *messages] if system else messages
