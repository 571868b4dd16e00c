"""This module defines the one form that every row takes before it is tokenized."""

from dataclasses import dataclass, field
from typing import Literal

from lorakeet.base import Json


@dataclass(slots=True)
class ParsedRow:
    """A parsed row holds messages, a text or token ids, whatever its file's format and its columns' names were."""

    # A pair is a prompt and a completion, which are usable without a chat template. An instruction is a pair that
    # then gets Alpaca's headings.
    kind: Literal["conversation", "pair", "instruction", "text", "tokens"]
    messages: list[Json] = field(default_factory=list)
    tools: list[Json] | None = None
    template_args: Json = field(default_factory=dict)  # The row's `chat_template_kwargs`.
    text: str = ""
    ids: list[int] = field(default_factory=list)
    trained: list[bool] | None = None
    starts: list[int] = field(default_factory=list)  # In packed ids, a new sequence starts at each of these.
