"""This module brings tool definitions and tool calls into OpenAI's form, which chat templates take."""

from typing import Any

from lorakeet.base import Json
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.unused import Unused, has_value, is_metadata
from lorakeet_trainer.data.values import Keys, as_list, as_object, parse_cell

_ARGUMENTS = ("arguments", "parameters", "args", "input")
_IDS = ("id", "callid", "tooluseid")


def _function(value: Any, what: str, *wrappers: str) -> tuple[Json, Keys]:
    """Returns the function of a tool or a call, and the other keys of its wrapper, which may be left out."""
    whole = as_object(value, what)
    outer = Keys(whole)
    inner = outer.take("function", *wrappers)
    function = as_object(inner, what) if inner else whole
    if not function.get("name") or not isinstance(function["name"], str):
        raise BadRow(f"{what} has no function name")
    return function, outer if inner else Keys({})


def read_calls(value: Any, what: str, unused: Unused) -> list[Json]:
    """Returns the calls in a value, which holds one or a list of them. `what` names the turn in errors."""
    try:
        calls = parse_cell(value) if isinstance(value, str) else value
    except BadRow as error:
        raise BadRow(f"the tool call of {what} is {error}") from None
    return [_call(call, what, unused) for call in (calls if isinstance(calls, list) else [calls])]


def _call(value: Any, what: str, unused: Unused) -> Json:
    function, outer = _function(value, f"a tool call in {what}")
    inner = Keys(function)
    name = inner.take("name")
    stated = "arguments" in function or any(key in keys for keys in (inner, outer) for key in _ARGUMENTS)
    given = inner.take(*_ARGUMENTS) or outer.take(*_ARGUMENTS) or {}
    call_id = outer.take(*_IDS) or inner.take(*_IDS)
    for keys in (inner, outer):
        keys.take("type")
    rest = outer.rest() | inner.rest()
    strays = [key for key, value in rest.items() if has_value(value) and not is_metadata(key)]
    if strays and not stated:
        raise BadRow(f"a tool call in {what} has {strays[0]!r} and no `arguments`; put its arguments under that key")
    unused.keys(rest, "a tool call")
    arguments = as_object(given, f"the `arguments` value in {what}")
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def link_calls(messages: list[Json]) -> None:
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
            by_id = [call for call in waiting if call["id"] == message.get("tool_call_id")]
            by_name = [call for call in waiting if call["function"]["name"] == message.get("name")]
            call = (by_id or by_name or waiting)[0]
            waiting.remove(call)
            message.setdefault("tool_call_id", call["id"])


def read_tools(value: Any, what: str, unused: Unused) -> list[Json] | None:
    """Returns tool definitions in OpenAI's form, or None if there are none."""
    # Bedrock's toolConfig holds the tools, and Vertex's only says when to call them.
    if isinstance(value, dict) and value.keys() & {"tools", "functionCallingConfig"}:
        unused.keys({key: item for key, item in value.items() if key != "tools"}, what)
        value = value.get("tools", [])
    tools = []
    for tool in as_list(value, what):
        group = Keys(as_object(tool, f"a tool in {what}"))
        if declared := group.take("functiondeclarations"):  # Vertex lists several functions in one tool.
            unused.keys(group.rest(), "a tool")
        for one in as_list(declared, f"a tool in {what}") if declared else [tool]:
            function, outer = _function(one, f"a tool in {what}", "toolspec")
            outer.take("type")
            unused.keys(outer.rest(), "a tool")
            tools.append({"type": "function", "function": _with_parameters(function)})
    return tools or None


def _with_parameters(function: Json) -> Json:
    """Renames Anthropic's and Bedrock's schema to `parameters`, which is the key that templates read."""
    schema = function.get("input_schema") or function.get("inputSchema")
    if "parameters" in function or not isinstance(schema, dict):
        return function
    others = {key: value for key, value in function.items() if key not in ("input_schema", "inputSchema")}
    return others | {"parameters": schema["json"] if schema.keys() == {"json"} else schema}
