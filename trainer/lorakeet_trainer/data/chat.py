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
from functools import cached_property
from typing import Self

from lorakeet.base import Json
from lorakeet.errors import Failure, Reason
from lorakeet_trainer.data.chat_template import apply_template, variables_read
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.images import IMAGE
from lorakeet_trainer.data.marks import Marks, agreement, mark, with_marks, without_marks
from lorakeet_trainer.data.reasoning import SWITCHES, THINK, tags_in

_FIX = "set tokenizer.chatTemplate to one that does"


@dataclass(frozen=True, slots=True)
class Turn:
    """A turn says where the assistant's message with this index stands in the rendered text."""

    index: int
    start: int
    content_end: int
    end: int
    has_text: bool = True  # The template prints the message's content.
    late: tuple[int, int] | None = None  # Gemma 4 prints the text beside a call here, after the call's results.
    prompted: bool = True  # The whole generation prompt stands before the answer.


class ChatFormat:
    """A chat format knows how one template, with one set of arguments, opens and closes an answer."""

    def __init__(
        self,
        source: str,
        variables: Json,
        special: re.Pattern[str],
        stops: list[str],
        tools: list[Json] | None,
        has_images: bool,
    ) -> None:
        """`special` matches the special tokens. `tools` are for trying out a template that cannot do without any.

        With `has_images`, the template gets each `IMAGE` in a message as a part of its own.
        """
        self._has_images = has_images
        self._source = source
        self._variables = variables
        self._special = special
        self._stops = stops
        self._tools = tools
        self.reasoning_tags = tags_in(source)
        self.tags = self.reasoning_tags or THINK
        self._typed_content = False
        self._named: dict[str, bool] = {}  # It says for each role met so far whether its name is printed.
        try:
            self._learn()
        except BadRow as error:
            raise Failure(Reason.INVALID_SPEC, f"cannot tell the assistant's tokens from the rest: {error}") from None
        if has_images:
            self._try_image()

    def _try_image(self) -> None:
        try:
            self._apply([{"role": "user", "content": f"{IMAGE}Go."}], self._tools)
        except BadRow as error:
            fix = "set tokenizer.chatTemplateFrom to a vision-language model of this family"
            raise Failure(Reason.INVALID_SPEC, f"for a turn with an image, {error}; {fix}") from None

    def with_args(self, args: Json) -> Self | None:
        """Returns the format under other arguments, or None if the template reads none of them or refuses them."""
        if not variables_read(self._source).isdisjoint(args):
            with suppress(Failure):
                others = self._special, self._stops, self._tools, self._has_images
                return type(self)(self._source, self._variables | args, *others)
        return None

    @cached_property
    def _thinking(self) -> Self:
        """Returns the format with reasoning switched on."""
        return self.with_args(dict.fromkeys(SWITCHES, True)) or self

    def _learn(self) -> None:
        """Finds what opens and closes an answer, from a small conversation."""
        talk = [{"role": role, "content": f"Turn {n}."} for n, role in enumerate(["user", "assistant"] * 2)]
        marked = [with_marks(index, message) for index, message in enumerate(talk)]
        try:
            self._typed_content = "Turn 0." not in self._apply(talk, self._tools)
        except BadRow:
            self._typed_content = True
        text, marks = without_marks(self._apply(marked[:2], self._tools))
        if not {(0, "b"), (1, "b")} <= marks.keys() or marks[0, "b"] > marks[1, "b"]:
            raise BadRow(f"the chat template does not print a question and then its answer; {_FIX}")
        last = self._ending = text[marks[1, "b"] :]
        self._lead = self._after(marked[:1], self._tools, generation=True)
        closed = agreement(self._lead, self._after(marked[:1], self._tools, generation=False), 0)
        self._header = self._lead[closed : agreement(self._lead, text, marks[0, "b"])]
        if self._lead[closed:].strip() and not self._header.strip():
            raise BadRow(f"the chat template does not open an answer with its own generation prompt; {_FIX}")
        text, marks = without_marks(self._apply(marked, self._tools))
        between = text[marks[1, "b"] : marks[2, "a"]] if {(1, "b"), (2, "a")} <= marks.keys() else last
        shared = between[: agreement(between, last, 0)]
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

    def _apply(self, messages: list[Json], tools: list[Json] | None, generation: bool = False) -> str:
        if self._typed_content or self._has_images:
            messages = [message | {"content": self._content(message["content"])} for message in messages]
        given = {"messages": messages, "tools": tools, "add_generation_prompt": generation}
        return apply_template(self._source, self._variables | given)

    def _content(self, text: str | None) -> str | list[Json] | None:
        """Returns a message's content in the form that the template takes."""
        if not (self._has_images and text and IMAGE in text):
            return [{"type": "text", "text": text or ""}] if self._typed_content else text
        pieces = filter(None, re.split(f"({IMAGE})", text))
        return [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]

    def _after(self, marked: list[Json], tools: list[Json] | None, generation: bool) -> str:
        """Returns what the template prints after the last message's content."""
        text, marks = without_marks(self._apply(marked, tools, generation))
        key = (len(marked) - 1, "b")
        return text[marks[key] :] if key in marks else ""

    @cached_property
    def _call_style(self) -> tuple[bool, bool]:
        """Returns whether the template takes a call's arguments as JSON text, and whether None for empty content."""
        call = {"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": {"key": "va lue"}}}
        question = {"role": "user", "content": "Go."}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        for style in ((False, False), (False, True), (True, False), (True, True)):
            with suppress(BadRow):
                text = self._apply([question, _styled(answer, *style)], self._tools)
                if "va lue" in text and "{'key'" not in text and '\\"key' not in text:
                    return style
        raise BadRow(f"the chat template does not print tool calls; {_FIX}")

    def _in_style(self, messages: list[Json]) -> list[Json]:
        return [_styled(message, *self._call_style) if "tool_calls" in message else message for message in messages]

    def prompt(self, messages: list[Json], tools: list[Json] | None = None) -> str:
        """Returns the text from which a server has the model answer these messages."""
        return self._apply(self._in_style(messages), tools, generation=True)

    def prints_tools(self, messages: list[Json], tools: list[Json]) -> bool:
        """Returns whether the tools' definitions are in this conversation's text."""
        marked = [tool | {"function": tool["function"] | {"name": mark(0, "a")}} for tool in tools]
        with suppress(BadRow):
            return mark(0, "a") in self._apply(self._in_style(messages), marked)
        return True  # A template that checks the names has read them.

    def unnamed_roles(self, messages: list[Json], tools: list[Json] | None) -> list[str]:
        """Returns the roles whose `name` is left out. A result's name only repeats that of its call."""
        if not any("name" in message for message in messages):
            return []
        called = {call["function"]["name"] for message in messages for call in message.get("tool_calls", ())}
        roles = {m["role"] for m in messages if "name" in m and not (m["role"] == "tool" and m["name"] in called)}
        for role in roles - self._named.keys():
            marked = [m | {"name": mark(0, "a")} if m["role"] == role else m for m in self._in_style(messages)]
            self._named[role] = True
            with suppress(BadRow):
                self._named[role] = mark(0, "a") in self._apply(marked, tools)
        return sorted(role for role in roles if not self._named[role])

    def has_reasoning(self, message: Json, printed: str) -> bool:
        """Returns whether what is printed of an answer holds its reasoning, or it has none."""
        reasoning, said = self.tags.split(message)
        # A short reasoning may be a part of the answer too, which must not be taken for it.
        return not reasoning or printed.count(reasoning) > (said.count(reasoning) if said in printed else 0)

    def render(self, messages: list[Json], tools: list[Json] | None) -> tuple[str, list[Turn]]:
        """Returns the conversation's text, and each assistant turn that says something."""
        styled = self._in_style(messages)
        marked = [with_marks(index, message) for index, message in enumerate(styled)]
        text = self._apply(styled, tools)
        clean, marks = without_marks(self._apply(marked, tools))
        if clean != text:
            raise BadRow(
                "the chat template rewrites this conversation, so the assistant's tokens cannot be found in it"
            )
        turns: list[Turn] = []
        for index, message in enumerate(messages):
            calls = "tool_calls" in message
            if not calls and marked[index] is not message and (index, "b") not in marks:
                raise BadRow(f"the chat template does not print this {message['role']} turn (turn {index + 1}); {_FIX}")
            if message["role"] == "assistant" and (calls or (index, "b") in marks):
                reasons = bool(self.tags.split(message)[0])
                start, prompted = self._start(text, marks, marked[:index], tools, turns[-1] if turns else None, reasons)
                if calls:
                    turn = self._calls(text, marks, marked, tools, index, start, self.tags.split(message)[1])
                else:
                    turn = self._answer(text, marks, marked, index, start)
                turns.append(turn if prompted else replace(turn, prompted=False))
        if not turns:
            return text, turns
        if self.reasoning_tags and turns[-1].index == len(messages) - 1 > 0 and messages[-1].get("weight") != 0:
            text, turns[-1] = self._with_reasoning(text, turns, messages[-1], marked[:-1], tools)
        if turns[-1].end == len(text) and not self._closings[True] and self._closings[False] in self._stops:
            # GLM ends an answer with the next turn's first token, which a last answer must learn too.
            text += self._stop_after_calls(marked, tools) if "tool_calls" in messages[-1] else self._closings[False]
            if not text.endswith(tuple(self._stops), 0, turns[-1].end):
                turns[-1] = replace(turns[-1], end=len(text))
        return text, turns

    def _with_reasoning(
        self, text: str, turns: list[Turn], message: Json, before: list[Json], tools: list[Json] | None
    ) -> tuple[str, Turn]:
        """Returns the text and its last turn, with the reasoning put back if the template has stripped it.

        Such templates are written for the history. The model itself reasons, right after the generation prompt.
        """
        turn = turns[-1]
        printed = text[turn.start : turn.content_end]
        closing = self.tags.closing
        if self.has_reasoning(message, printed) and (closing in printed or closing not in message["content"]):
            return text, turn
        prompt, marks = without_marks(self._apply(before, tools, generation=True))
        prompt_end = prompt[max(marks.values(), default=0) :]
        earlier = max((max(other.late or (other.end,)) for other in turns[:-1]), default=0)
        if closing in prompt_end + self._lead or not prompt.startswith(text[:earlier]):
            return text, turn  # Reasoning is switched off, or the earlier turns would move.
        head = prompt + self.tags.generated(message, prompt_end, printed)
        moved = Turn(turn.index, len(prompt), len(head), len(head) + turn.end - turn.content_end, turn.has_text)
        return head + text[turn.content_end :], moved

    def _stop_after_calls(self, marked: list[Json], tools: list[Json] | None) -> str:
        """Returns the stop token with which the result of the last message's call would begin."""
        result = {"role": "tool", "content": mark(0, "c"), "tool_call_id": marked[-1]["tool_calls"][0]["id"]}
        text = self._apply([*marked, result], tools).rpartition(mark(0, "c"))[0]
        return max(self._stops, key=text.rfind)

    def _start(
        self, text: str, marks: Marks, before: list[Json], tools: list[Json] | None, last: Turn | None, reasons: bool
    ) -> tuple[int, bool]:
        """Returns where the answer to the messages in `before` starts, and whether all of its prompt stands there."""
        anchor = marks.get((len(before) - 1, "b"))
        if last and last.late and last.late[0] >= (anchor or 0):
            at = marks[last.index, "c"]
            at += agreement(self._ending, text, at)
            return at + (len(self._header) if text.startswith(self._header, at) else 0), True
        if anchor is None and before and before[-1]["role"] == "user":
            # A turn that has only images has no text to mark.
            prompt, _ = without_marks(self._apply(before, tools, generation=True))
            if text.startswith(prompt):
                return len(prompt), True
        if anchor is None or before[-1]["role"] == "assistant":
            at = text.find(self._header, last.end if last else 0) if self._header.strip() else -1
            if at < 0:
                raise BadRow(f"cannot tell where turn {len(before) + 1} starts; put a user turn before it")
            return at + len(self._header), True
        if before[-1]["role"] == "user" and text.startswith(self._lead, anchor):
            return anchor + len(self._lead), True
        lead = self._after(before, tools, generation=True)
        agreed = agreement(lead, text, anchor)
        prompted = not lead[agreed:].strip() and (reasons or agreed == len(lead))
        if reasons and not prompted:
            # This prompt closes the reasoning at once. Where reasoning is on, the model may have to open it itself.
            agreed = min(agreed, agreement(self._thinking._after(before, tools, generation=True), text, anchor))
        return anchor + agreed, prompted

    def _answer(self, text: str, marks: Marks, marked: list[Json], index: int, start: int) -> Turn:
        """Returns a turn without tool calls."""
        content = marked[index]["content"]
        last = index == len(marked) - 1
        content_end = marks[index, "b"]
        spaces = len(content) - len(content.rstrip())
        for closing in (self._closings[last], self._closings[not last]):
            for at in (content_end + spaces, content_end):
                if start <= content_end and text.startswith(closing, at) and not text[content_end:at].strip():
                    return Turn(index, start, content_end, at + len(closing))
        raise BadRow(f"cannot tell where turn {index + 1} ends under this chat template")

    def _calls(
        self, text: str, marks: Marks, marked: list[Json], tools: list[Json] | None, index: int, start: int, said: str
    ) -> Turn:
        """Returns a turn with tool calls, which has `said` beside them."""
        end = self._end_of_calls(text, marks, marked, tools, index, start)
        names = Counter(call["function"]["name"] for call in marked[index]["tool_calls"])
        if any(text.count(name, start, end) < count for name, count in names.items()):
            fix = f"remove the text beside the call, or {_FIX}" if said and names.total() == 1 else _FIX
            raise BadRow(f"the chat template does not print every tool call of turn {index + 1}; {fix}")
        said_end = marks.get((index, "c"), -1)
        if said_end > end and text.endswith(said, 0, said_end):
            closing = self._closings[False] if text.startswith(self._closings[False], said_end) else ""
            return Turn(index, start, end, end, late=(said_end - len(said), said_end + len(closing)))
        return Turn(index, start, end, end, has_text=start < said_end <= end)

    def _end_of_calls(
        self, text: str, marks: Marks, marked: list[Json], tools: list[Json] | None, index: int, start: int
    ) -> int:
        """Returns where a turn with tool calls ends, which no mark can show."""
        own, own_marks = without_marks(self._apply(marked[: index + 1], tools))
        own = own.rstrip()
        before = (index - 1, "b")
        if before in own_marks and text.startswith(tail := own[own_marks[before] :], marks[before]):
            return self._with_stop(text, marks[before] + len(tail))
        # The turn renders differently now that others follow, but its last call or its last token is the same.
        limit = marks.get((index + 1, "a"))
        last_call = own[own.rfind(marked[index]["tool_calls"][-1]["function"]["name"]) :]
        for closing in (last_call, *self._special.findall(own)[-1:], self._closings[False]):
            at = text.find(closing, start) if limit is None else text.rfind(closing, start, limit)
            if closing and at >= 0:
                return self._with_stop(text, at + len(closing))
        raise BadRow(f"cannot tell where turn {index + 1} ends under this chat template")

    def _with_stop(self, text: str, end: int) -> int:
        """Returns a turn's end. GLM's turns have no end token, so the next turn's first token is what stops it."""
        ended = text.endswith(tuple(self._stops), 0, end)
        return end + next((len(stop) for stop in self._stops if not ended and text.startswith(stop, end)), 0)


def _styled(message: Json, text_arguments: bool, null_content: bool) -> Json:
    """Returns the message with its tool calls in the form that a template takes."""
    calls = message["tool_calls"]
    if text_arguments:
        functions = [
            f | {"arguments": json.dumps(f["arguments"], ensure_ascii=False)} for f in (c["function"] for c in calls)
        ]
        calls = [call | {"function": function} for call, function in zip(calls, functions, strict=True)]
    return message | {"tool_calls": calls, "content": message["content"] or (None if null_content else "")}
