"""This module brings OpenAI and ShareGPT conversations into the form that chat templates take."""

import json
from typing import Any

from lorakeet.base import Json
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.values import as_list, as_object, as_text, folded, parse_json

MAX_TURNS = 2000  # Each turn after a tool result costs a rendering of all the turns before it.
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call", "tool_call"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
}
_ROLE_OF = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}
# Templates disagree on the name, so each gets all of them.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def read_messages(value: Any, what: str) -> list[Json]:
    """Returns a conversation's messages in OpenAI's form. `what` names the column in errors."""
    turns = as_list(value, what)
    if len(turns) > MAX_TURNS:
        raise BadRow(f"{what} has {len(turns)} turns, over the limit of {MAX_TURNS}; split the conversation")
    messages = [_message(turn, f"turn {number} of {what}") for number, turn in enumerate(turns, start=1)]
    _link_calls(messages)
    return messages


def _message(turn: Any, what: str) -> Json:
    turn = {folded(key): value for key, value in as_object(turn, what).items() if value is not None}
    if not (spelling := turn.get("role", turn.get("from"))):
        raise BadRow(f"{what} has no `role` or `from`; its keys are {', '.join(map(repr, turn))}")
    spelling = folded(as_text(spelling, f"the role of {what}"))
    if spelling not in _ROLE_OF:
        raise BadRow(f"{what} has the unknown role {spelling!r}; use system, user, assistant or tool")
    role = _ROLE_OF[spelling]
    content = turn.get("content", turn.get("value"))
    calls = turn.get("tool_calls") or turn.get("function_call")
    if spelling in ("function_call", "tool_call"):
        calls = content
        content = None
    message: Json = {"role": role, "content": "" if calls and content is None else _content(content, role, what)}
    message |= {key: turn[key] for key in ("name", "tool_call_id") if turn.get(key)}
    if role != "assistant":
        return message
    if calls:
        calls = _parsed(calls, f"the tool call of {what}")
        message["tool_calls"] = [_call(call, what) for call in (calls if isinstance(calls, list) else [calls])]
    if reasoning := next((turn[key] for key in REASONING_KEYS if turn.get(key)), None) or _thinking(content):
        message |= dict.fromkeys(REASONING_KEYS, as_text(reasoning, f"the reasoning of {what}"))
    if turn.get("weight") == 0:
        message["weight"] = 0
    return message


def _content(content: Any, role: str, what: str) -> str:
    typed = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if role == "tool" and isinstance(content, dict | list) and not (typed and content and "text" in content[0]):
        return json.dumps(content, ensure_ascii=False, default=str)
    if not typed:
        return as_text(content, f"the content of {what}")
    parts = [part for part in content if part["type"] != "thinking"]
    for part in parts:
        if part["type"] not in ("text", "input_text", "output_text"):
            raise BadRow(f"{what} has content of type {part['type']!r}; only text can be trained on")
    return "".join(as_text(part.get("text"), f"a text part of {what}") for part in parts)


def _thinking(content: Any) -> str:
    parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    return "".join(str(part.get("thinking", "")) for part in parts if part.get("type") == "thinking")


def _parsed(value: Any, what: str) -> Any:
    try:
        return parse_json(value) if isinstance(value, str) else value
    except BadRow as error:
        raise BadRow(f"{what} is {error}") from None


def _function(value: Any, what: str) -> tuple[Json, Json]:
    """Returns a tool or call, and its function. They are the same object where OpenAI's wrapper is left out."""
    outer = as_object(value, what)
    function = as_object(outer.get("function") or outer, what)
    if not function.get("name") or not isinstance(function["name"], str):
        raise BadRow(f"{what} has no function name")
    return outer, function


def _call(value: Any, what: str) -> Json:
    call, function = _function(value, f"a tool call in {what}")
    given = function.get("arguments") or function.get("parameters") or {}
    arguments = as_object(given, f"the `arguments` value in {what}")
    return {"id": call.get("id"), "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _link_calls(messages: list[Json]) -> None:
    """Gives each tool call an id, and each result the id of its call.

    ShareGPT has no ids, and some templates need them. Mistral's takes nine letters and digits.
    """
    waiting: list[Json] = []
    count = 0
    for message in messages:
        if "tool_calls" in message:
            waiting = list(message["tool_calls"])
            for call in waiting:
                count += 1
                call["id"] = call["id"] or f"call{count:05}"
        elif message["role"] == "tool" and waiting:
            call = next((call for call in waiting if call["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message.setdefault("tool_call_id", call["id"])


def read_tools(value: Any, what: str) -> list[Json] | None:
    """Returns tool definitions in OpenAI's form, or None if there are none."""
    tools = [_function(tool, f"a tool in {what}") for tool in as_list(value, what)] if value else []
    return [{"type": "function", "function": function} for _, function in tools] or None
