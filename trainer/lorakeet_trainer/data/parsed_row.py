"""The one form that every row takes before it is tokenized."""

from dataclasses import dataclass, field
from typing import Literal

from lorakeet.base import Json


class BadRow(Exception):
    """One row cannot be used; `onInvalid: skip` passes over it. Whoever catches this adds the file and line."""


class BadFile(Exception):
    """The rest of a file cannot be trusted, so skipping is no remedy."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


@dataclass(slots=True)
class Example:
    # A pair is a prompt and a completion, which are usable without a chat template. An instruction is a pair that
    # then gets Alpaca's headings.
    kind: Literal["conversation", "pair", "instruction", "text", "tokens"]
    messages: list[Json] = field(default_factory=list)
    tools: list[Json] | None = None
    text: str = ""
    ids: list[int] = field(default_factory=list)
    trained: list[bool] | None = None
