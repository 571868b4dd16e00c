"""This module finds the reasoning in an answer, and writes it as a model generates it."""

import re
from dataclasses import dataclass

from lorakeet.base import Json

# These are the arguments by which templates switch reasoning on and off.
SWITCHES = ("enable_thinking", "thinking")


@dataclass(frozen=True, slots=True)
class Tags:
    """A family of models puts these around its reasoning, and `gap` before the answer."""

    opening: str
    closing: str
    gap: str

    def split(self, message: Json) -> tuple[str, str]:
        """Returns a message's reasoning, from its own key or else from its content, and the rest of the content."""
        inline, _, said = message["content"].rpartition(self.closing)
        return (message.get("reasoning") or inline.lstrip().removeprefix(self.opening)).strip(), said.strip()

    def generated(self, message: Json, prompt_end: str, printed: str) -> str:
        """Returns the answer with its reasoning, from what the template printed of it and how the prompt ends."""
        content = message["content"]
        said = re.sub(rf"\A\s*({re.escape(self.opening)})?\s*{re.escape(self.closing)}", "", printed).lstrip()
        if self.closing not in content:
            whole = f"{self.opening}\n{message['reasoning'].strip()}\n{self.closing}{self.gap}{said}"
        elif "tool_calls" in message:
            whole = content.removesuffix(content.rpartition(self.closing)[2].lstrip()).lstrip() + said
        else:
            whole = content.strip()
        if opened := re.search(rf"{re.escape(self.opening)}(\s*)\Z", prompt_end):
            return whole.removeprefix(self.opening).removeprefix(opened[1])
        return whole


THINK = Tags("<think>", "</think>", "\n\n")
_CHANNEL = Tags("<|channel>thought", "<channel|>", "")


def without_reasoning(content: str) -> str:
    return content.rpartition(THINK.closing)[2].rpartition(_CHANNEL.closing)[2]


def tags_in(source: str) -> Tags | None:
    """Returns the tags that a template knows, or None if it is not one for a reasoning model."""
    return next((tags for tags in (_CHANNEL, THINK) if tags.opening in source or tags.closing in source), None)
