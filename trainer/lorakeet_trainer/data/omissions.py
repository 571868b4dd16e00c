"""This module warns of whatever a row holds that its chat template leaves out, or shows otherwise than in serving."""

import json
from collections.abc import Callable
from contextlib import suppress

from lorakeet.base import Json
from lorakeet_trainer.data.chat import ChatFormat, Turn
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.reasoning import SWITCHES

_OTHER_TEMPLATE = "set tokenizer.chatTemplate or chatTemplateFrom to a template that prints"


class Omissions:
    """This class checks the rows of one data set. It warns once of each kind, and then no longer looks for it."""

    def __init__(self, notify: Callable[[str, str], None]) -> None:
        self._notify = notify
        self._warned: set[str] = set()

    def _warn(self, reason: str, message: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            self._notify(reason, message)

    def unread(self, names: list[str], cause: str) -> None:
        """Warns of template arguments that have no effect."""
        if new := [name for name in dict.fromkeys(names) if f"argument {name}" not in self._warned]:
            self._warned.update(f"argument {name}" for name in new)
            fix = "correct or remove it in tokenizer.chatTemplateArgs or the rows' chat_template_kwargs"
            self._notify("TemplateArgsIgnored", f"{', '.join(map(repr, new))} has no effect, as {cause}; {fix}")

    def unwrapped(self, messages: list[Json]) -> None:
        """Checks a row that is joined without a chat template."""
        if messages[-1].get("reasoning"):
            message = "without a chat template the answers' reasoning is not trained; put it in the answer's text"
            self._warn("ReasoningDropped", message)

    def check(
        self, chat: ChatFormat, messages: list[Json], tools: list[Json] | None, text: str, trained: list[Turn]
    ) -> None:
        """Checks a rendered conversation, of which these turns are trained."""
        last = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
        for turn in trained:
            message = messages[turn.index]
            if "tool_calls" in message and not turn.has_text and chat.tags.split(message)[1]:
                fix = f"{_OTHER_TEMPLATE} it"
                self._warn(
                    "TextDropped", f"under this chat template, the text beside a tool call is not trained; {fix}"
                )
            if not chat.has_reasoning(message, text[turn.start : turn.end]):
                self._reasoning_dropped(chat, messages[: turn.index + 1], tools, turn.index == last)
            elif not turn.prompted and turn.index == last and "PromptDiffers" not in self._warned:
                self._prompt_differs(chat, messages[: last + 1], tools)
        if (answer := messages[last]).get("reasoning") and not answer["content"].strip() and "tool_calls" not in answer:
            self._warn("ReasoningDropped", "reasoning with no answer after it is not trained; give the turn a content")
        if tools and "ToolsDropped" not in self._warned and not chat.prints_tools(messages, tools):
            cause = "the chat template does not print tool definitions, so the model sees none"
            self._warn("ToolsDropped", f"{cause}; describe them in the system prompt, or {_OTHER_TEMPLATE} them")
        if "NamesDropped" not in self._warned and (roles := chat.unnamed_roles(messages, tools)):
            cause = f"the chat template does not print the `name` of {' and '.join(roles)} turns"
            self._warn("NamesDropped", f"{cause}; put it in the content, or {_OTHER_TEMPLATE} it")

    def _reasoning_dropped(self, chat: ChatFormat, messages: list[Json], tools: list[Json] | None, last: bool) -> None:
        """Says why the reasoning of the last of these messages is not trained."""
        reason = "ReasoningDropped" if last else "EarlierReasoningDropped"
        if reason in self._warned:
            return
        if _trains(chat, messages, tools):
            fix = "make a row that ends at each answer"
        elif switch := _switch(chat, lambda other: _trains(other, messages, tools)):
            fix = switch if last else f"make a row that ends at each answer, and {switch}"
        else:
            fix = f"put it in the answer's text, or {_OTHER_TEMPLATE} it"
        whose = "the answers' reasoning" if last else "the reasoning of earlier answers"
        self._warn(reason, f"the chat template leaves {whose} out, so it is not trained; to keep it, {fix}")

    def _prompt_differs(self, chat: ChatFormat, messages: list[Json], tools: list[Json] | None) -> None:
        tags = chat.tags
        fix = _switch(chat, lambda other: _trains(other, messages, tools) and _last(other, messages, tools).prompted)
        prompt = chat.prompt(messages[:-1], tools)
        if not fix and prompt.rstrip().endswith(tags.opening):
            empty = json.dumps(f"{tags.opening}\n\n{tags.closing}{tags.gap}")
            fix = f"give the answers reasoning, or start each with {empty}"
        cause = f"a server's prompt ends with {prompt[-40:]!r}, but the answers are trained after other text"
        self._warn("PromptDiffers", f"{cause}; {fix or 'set tokenizer.chatTemplate to one that prints both alike'}")


def _last(chat: ChatFormat, messages: list[Json], tools: list[Json] | None) -> Turn:
    return chat.render(messages, tools)[1][-1]


def _trains(chat: ChatFormat, messages: list[Json], tools: list[Json] | None) -> bool:
    """Returns whether the last message's reasoning, if it has any, is trained in this format."""
    with suppress(BadRow):
        text, turns = chat.render(messages, tools)
        return chat.has_reasoning(messages[-1], text[turns[-1].start : turns[-1].end])
    return False


def _switch(chat: ChatFormat, works: Callable[[ChatFormat], bool]) -> str | None:
    """Returns the advice to switch reasoning on or off, if it has been tried and works."""
    for name in SWITCHES:
        for value in (True, False):
            if (other := chat.with_args({name: value})) and works(other):
                where = "tokenizer.chatTemplateArgs or the rows' chat_template_kwargs"
                return f"set {{{name}: {json.dumps(value)}}} in {where}"
    return None
