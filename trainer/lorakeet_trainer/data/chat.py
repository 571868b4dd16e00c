"""This module renders a conversation as serving does, and finds the assistant's turns under any chat template.

The conversation is rendered twice: as it is, and with a mark at the edges of each message's content. Taking the marks
out must give the first text again, which proves that their positions hold for it. A turn starts where the generation
prompt ends, and ends with the template's end-of-turn token. Nothing is searched for in what people wrote, and earlier
turns need not render the same once later ones follow.
"""

import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, cached_property
from typing import Any

from lorakeet.base import Json
from lorakeet.errors import Failure, Reason
from lorakeet_trainer.compat import compile_chat_template
from lorakeet_trainer.data.errors import BadRow

# Some templates print today's date. The tokens, and so the run id, must not change at midnight.
FIXED_DATE = datetime(2025, 1, 1)
_MARK = re.compile(r"Qx7(\d+)([ab])Qx7")
_PIECE = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\w+|.", re.DOTALL)
_FIX = "set tokenizer.chatTemplate to one that does"

# It gives a position in the text for a message's index and an edge: "a" is the content's start, and "b" its end.
Marks = dict[tuple[int, str], int]


@dataclass(frozen=True, slots=True)
class Turn:
    """A turn says where the assistant's message with this index stands in the rendered text."""

    index: int
    start: int
    content_end: int
    end: int


def _marked(index: int, message: Json) -> Json:
    """Returns the message with marks at the edges of its content."""
    content = message["content"]
    if "tool_calls" in message or (message["role"] in ("system", "assistant") and not content.strip()):
        return message  # Templates test whether these are empty, and a mark would change the answer.
    # The marks go inside the white space, which templates may trim.
    start = len(content) - len(content.lstrip())
    end = len(content.rstrip())
    if message["role"] != "assistant":
        end = max(start, end)
        return message | {
            "content": f"{content[:start]}Qx7{index}aQx7{content[start:end]}Qx7{index}bQx7{content[end:]}"
        }
    # An answer is marked only at its end, because templates look for reasoning at its start.
    return message | {"content": f"{content[:end]}Qx7{index}bQx7{content[end:]}"}


def _unmarked(text: str) -> tuple[str, Marks]:
    """Returns the text without its marks, and where they stood."""
    parts = _MARK.split(text)
    marks = {}
    position = 0
    for at in range(1, len(parts), 3):
        position += len(parts[at - 1])
        marks[int(parts[at]), parts[at + 1]] = position
    return "".join(parts[::3]), marks


def _agreement(expected: str, text: str, at: int) -> int:
    """Returns how much of `expected` stands in the text at that position, in whole tags and words."""
    if text.startswith(expected, at):
        return len(expected)
    return next(
        piece.start() for piece in _PIECE.finditer(expected) if not text.startswith(piece[0], at + piece.start())
    )


@cache
def _compiled(source: str) -> Any:
    """Compiles a template as `apply_chat_template` does. That function itself cannot be given another clock."""
    template = compile_chat_template(source)
    template.globals = dict(template.globals)  # Copying a ChainMap takes longer than rendering a short row.
    return template


class ChatFormat:
    """A chat format knows how a tokenizer's template opens and closes an answer."""

    def __init__(self, tokenizer: Any, stops: list[str]) -> None:
        self._tokenizer = tokenizer
        self._stops = stops
        specials = sorted({*tokenizer.get_added_vocab(), *stops}, key=len, reverse=True)
        self._special = re.compile("|".join(re.escape(token) for token in specials if token.strip()) or "$^")
        self._variables = tokenizer.special_tokens_map | {"documents": None, "strftime_now": FIXED_DATE.strftime}
        self._typed_content = False
        try:
            self._learn()
        except BadRow as error:
            raise Failure(Reason.INVALID_SPEC, f"cannot tell the assistant's tokens from the rest: {error}") from None

    def _learn(self) -> None:
        """Finds what opens and closes an answer, from a small conversation."""
        talk = [{"role": role, "content": f"Turn {n}."} for n, role in enumerate(["user", "assistant"] * 2)]
        marked = [_marked(index, message) for index, message in enumerate(talk)]
        try:
            self._typed_content = "Turn 0." not in self._apply(talk)
        except BadRow:
            self._typed_content = True
        text, marks = _unmarked(self._apply(marked[:2]))
        if not {(0, "b"), (1, "b")} <= marks.keys() or marks[0, "b"] > marks[1, "b"]:
            raise BadRow(f"the chat template does not print a question and then its answer; {_FIX}")
        last = text[marks[1, "b"] :]
        self._lead = self._after(marked[:1], None, generation=True)
        closed = _agreement(self._lead, self._after(marked[:1], None, generation=False), 0)
        self._header = self._lead[closed : _agreement(self._lead, text, marks[0, "b"])]
        if self._lead[closed:].strip() and not self._header.strip():
            raise BadRow(f"the chat template does not open an answer with its own generation prompt; {_FIX}")
        text, marks = _unmarked(self._apply(marked))
        between = text[marks[1, "b"] : marks[2, "a"]] if {(1, "b"), (2, "a")} <= marks.keys() else last
        shared = between[: _agreement(between, last, 0)]
        self._closings = {False: self._closing(between, shared), True: self._closing(last, shared)}

    def _closing(self, after: str, shared: str) -> str:
        """Returns the part of what follows an answer that the model must itself produce."""
        if stops := [after.index(stop) + len(stop) for stop in self._stops if stop in after]:
            return after[: min(stops)]
        if ends := [match.end() for match in self._special.finditer(shared)]:
            return shared[: ends[-1]]
        first = self._special.match(after)
        return first[0] if first else shared

    def opens_answer(self, text: str) -> bool:
        """Returns whether the text already holds this template's own opening of an answer."""
        return bool(self._special.search(self._header)) and self._header.strip() in text

    @cached_property
    def end_tokens(self) -> list[str]:
        """Returns the tokens that end an answer."""
        closings = [self._special.findall(closing) for closing in self._closings.values()]
        # gpt-oss closes earlier answers with a token that does not end a reply, so the last answer decides.
        return (closings[1] or closings[0])[-1:]

    def _apply(self, messages: list[Json], tools: list[Json] | None = None, generation: bool = False) -> str:
        if self._typed_content:
            messages = [m | {"content": [{"type": "text", "text": m["content"] or ""}]} for m in messages]
        try:
            template = _compiled(self._tokenizer.get_chat_template(tools=tools))
            text: str = template.render(
                self._variables, messages=messages, tools=tools, add_generation_prompt=generation
            )
        except Exception as error:  # A template can raise anything.
            raise BadRow(f"the chat template refuses the conversation: {error}") from None
        return text

    def _after(self, marked: list[Json], tools: list[Json] | None, generation: bool) -> str:
        """Returns what the template prints after the last message's content."""
        text, marks = _unmarked(self._apply(marked, tools, generation))
        key = (len(marked) - 1, "b")
        return text[marks[key] :] if key in marks else ""

    @cached_property
    def _call_style(self) -> tuple[bool, bool]:
        """Returns whether the template takes a call's arguments as JSON text, and whether None for empty content."""
        call = {"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": {"key": "va lue"}}}
        talk: list[Json] = [
            {"role": "user", "content": "Go."},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        for style in ((False, False), (False, True), (True, False), (True, True)):
            with suppress(BadRow):
                text = self._apply([_styled(message, *style) for message in talk])
                if "va lue" in text and "{'key'" not in text and '\\"key' not in text:
                    return style
        raise BadRow(f"the chat template does not print tool calls; {_FIX}")

    def render(self, messages: list[Json], tools: list[Json] | None) -> tuple[str, list[Turn]]:
        """Returns the conversation's text, and each assistant turn that says something."""
        if any("tool_calls" in message for message in messages):
            messages = [_styled(message, *self._call_style) for message in messages]
        marked = [_marked(index, message) for index, message in enumerate(messages)]
        text = self._apply(messages, tools)
        clean, marks = _unmarked(self._apply(marked, tools))
        if clean != text:
            raise BadRow(
                "the chat template rewrites this conversation, so the assistant's tokens cannot be found in it"
            )
        turns: list[Turn] = []
        for index, message in enumerate(messages):
            if marked[index] is not message and (index, "b") not in marks:
                raise BadRow(f"the chat template does not print this {message['role']} turn (turn {index + 1}); {_FIX}")
            if message["role"] == "assistant" and ((index, "b") in marks or "tool_calls" in message):
                start = self._start(text, marks, marked[:index], tools, turns[-1].end if turns else 0)
                turns.append(self._turn(text, marks, marked, tools, index, start))
        if turns and turns[-1].end == len(text) and not self._closings[True] and self._closings[False] in self._stops:
            # GLM ends an answer with the next turn's first token, which a last answer must learn too.
            text += self._closings[False]
            if not text.endswith(tuple(self._stops), 0, turns[-1].end):
                turns[-1] = replace(turns[-1], end=len(text))
        return text, turns

    def _start(self, text: str, marks: Marks, before: list[Json], tools: list[Json] | None, done: int) -> int:
        """Returns where the answer to the messages in `before` starts. Earlier turns end at `done`."""
        anchor = marks.get((len(before) - 1, "b"))
        if anchor is None or before[-1]["role"] == "assistant":
            at = text.find(self._header, done) if self._header.strip() else -1
            if at < 0:
                raise BadRow(f"cannot tell where turn {len(before) + 1} starts; put a user turn before it")
            return at + len(self._header)
        if before[-1]["role"] == "user" and text.startswith(self._lead, anchor):
            return anchor + len(self._lead)
        return anchor + _agreement(self._after(before, tools, generation=True), text, anchor)

    def _turn(
        self, text: str, marks: Marks, marked: list[Json], tools: list[Json] | None, index: int, start: int
    ) -> Turn:
        message = marked[index]
        last = index == len(marked) - 1
        if "tool_calls" in message:
            end = self._end_of_calls(text, marks, marked, tools, index, start)
            names = Counter(call["function"]["name"] for call in message["tool_calls"])
            if any(text.count(name, start, end) < count for name, count in names.items()):
                raise BadRow(f"the chat template does not print every tool call of turn {index + 1}; {_FIX}")
            return Turn(index, start, end, end)
        content_end = marks[index, "b"]
        spaces = len(message["content"]) - len(message["content"].rstrip())
        for closing in (self._closings[last], self._closings[not last]):
            for at in (content_end + spaces, content_end):
                if start <= content_end and text.startswith(closing, at) and not text[content_end:at].strip():
                    return Turn(index, start, content_end, at + len(closing))
        raise BadRow(f"cannot tell where turn {index + 1} ends under this chat template")

    def _end_of_calls(
        self, text: str, marks: Marks, marked: list[Json], tools: list[Json] | None, index: int, start: int
    ) -> int:
        """Returns where a turn with tool calls ends. Such a turn has no mark of its own."""
        own, own_marks = _unmarked(self._apply(marked[: index + 1], tools))
        own = own.rstrip()
        before = (index - 1, "b")
        if before in own_marks and text.startswith(tail := own[own_marks[before] :], marks[before]):
            end = marks[before] + len(tail)
            # GLM's turns have no end token. The next turn's first token is what stops the model.
            ended = text.endswith(tuple(self._stops), 0, end)
            return end + next((len(stop) for stop in self._stops if not ended and text.startswith(stop, end)), 0)
        # The turn renders differently now that others follow, but it still ends with the same token.
        limit = marks.get((index + 1, "a"))
        for closing in (*self._special.findall(own)[-1:], self._closings[False]):
            at = text.find(closing, start) if limit is None else text.rfind(closing, start, limit)
            if closing and at >= 0:
                return at + len(closing)
        raise BadRow(f"cannot tell where turn {index + 1} ends under this chat template")


def _styled(message: Json, text_arguments: bool, null_content: bool) -> Json:
    """Returns the message with its tool calls in the form that a template takes."""
    if "tool_calls" not in message:
        return message
    calls = message["tool_calls"]
    if text_arguments:
        functions = [
            f | {"arguments": json.dumps(f["arguments"], ensure_ascii=False)} for f in (c["function"] for c in calls)
        ]
        calls = [call | {"function": function} for call, function in zip(calls, functions, strict=True)]
    return message | {"tool_calls": calls, "content": message["content"] or (None if null_content else "")}
