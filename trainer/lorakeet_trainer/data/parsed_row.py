"""This module defines the one form that every row takes before it is tokenized."""

from dataclasses import dataclass, field
from typing import Literal

from lorakeet.base import Json
from lorakeet_trainer.data.image_sources import Source
from lorakeet_trainer.data.images import Image

STAND_IN = "x"  # An encoder finds the prompt by where the answer starts, so there must be one.


@dataclass(slots=True)
class ParsedRow:
    """A parsed row holds messages, a text or token ids, whatever its file's format and its columns' names were."""

    # A pair is a prompt and a completion, which are usable without a chat template. An instruction is a pair that
    # then gets Alpaca's headings.
    kind: Literal["conversation", "pair", "instruction", "text", "tokens"]
    messages: list[Json] = field(default_factory=list)
    tools: list[Json] | None = None
    template_args: Json = field(default_factory=dict)  # The row's `chat_template_kwargs`.
    images: list[Image] = field(default_factory=list)  # There is one for each `IMAGE` in the messages, in order.
    text: str = ""
    ids: list[int] = field(default_factory=list)
    trained: list[bool] | None = None
    starts: list[int] = field(default_factory=list)  # In packed ids, a new sequence starts at each of these.
    is_plain: bool = False  # The prompt and the answer were one text, so no chat template is applied.
    rejected: "ParsedRow | None" = None  # In a pair of answers, this has the worse one.
    desirable: bool | None = None  # For KTO, this says whether the answer is good.
    unanswered: bool = False  # The row is only a prompt, and its last answer is a stand-in.
    sources: list[Source] = field(default_factory=list)  # These stand for `images` until those are loaded.
