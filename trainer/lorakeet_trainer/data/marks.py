"""This module puts marks in messages, and finds where a chat template has printed them."""

import re

from lorakeet.base import Json
from lorakeet_trainer.data.images import IMAGE
from lorakeet_trainer.data.reasoning import without_reasoning

_MARK = re.compile(r"Qx7(\d+)([abc])Qx7")
_PIECE = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\w+|.", re.DOTALL)

# It gives a position in the text for a message's index and an edge: "a" is the content's start, "b" is its end, and
# "c" is the end of the text beside a tool call, which a template may leave out.
Marks = dict[tuple[int, str], int]


def mark(index: int, edge: str) -> str:
    return f"Qx7{index}{edge}Qx7"


def with_marks(index: int, message: Json) -> Json:
    """Returns the message with marks at the edges of its content."""
    content = message["content"] or ""
    calls = "tool_calls" in message
    said = without_reasoning(content) if calls else content
    if message["role"] in ("system", "assistant") and not said.strip():
        return message  # Templates test whether these are empty, and a mark would change the answer.
    # The marks go inside the white space, which templates may trim, and in the text between a turn's images.
    text = content.replace(IMAGE, " ") if message["role"] == "user" else content
    if text != content and not text.strip():
        return message
    start = len(text) - len(text.lstrip())
    end = len(text.rstrip())
    if message["role"] != "assistant":
        end = max(start, end)
        inner = f"{mark(index, 'a')}{content[start:end]}{mark(index, 'b')}"
        return message | {"content": f"{content[:start]}{inner}{content[end:]}"}
    # An answer is marked only at its end, because templates look for reasoning at its start.
    return message | {"content": f"{content[:end]}{mark(index, 'c' if calls else 'b')}{content[end:]}"}


def without_marks(text: str) -> tuple[str, Marks]:
    """Returns the text without its marks, and where they stood."""
    parts = _MARK.split(text)
    marks = {}
    position = 0
    for at in range(1, len(parts), 3):
        position += len(parts[at - 1])
        marks[int(parts[at]), parts[at + 1]] = position
    return "".join(parts[::3]), marks


def agreement(expected: str, text: str, at: int) -> int:
    """Returns how much of `expected` stands in the text at that position, in whole tags and words."""
    if text.startswith(expected, at):
        return len(expected)
    return next(
        piece.start() for piece in _PIECE.finditer(expected) if not text.startswith(piece[0], at + piece.start())
    )
