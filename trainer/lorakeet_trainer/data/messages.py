"""This module brings conversations, as the usual tools write them, into the form that chat templates take."""

from typing import Any

from lorakeet.base import Json
from lorakeet_trainer.data.content import MEDIA, Content, medium_of, read_content
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.flags import take_trained
from lorakeet_trainer.data.image_sources import Source, not_trainable, sources_in
from lorakeet_trainer.data.markers import PIECES, filled, outside_user_turn
from lorakeet_trainer.data.tools import link_calls, read_calls
from lorakeet_trainer.data.unused import Unused, has_value
from lorakeet_trainer.data.values import Keys, as_list, as_object, as_text, folded

MAX_TURNS = 2000  # Each turn after a tool result costs a rendering of all the turns before it.
_CALL_ROLES = ("function_call", "tool_call")
_SPEAKERS = ("user", "assistant")
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", *_CALL_ROLES),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
}
_ROLE_OF = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}
# Templates disagree on the name, so each gets all of them.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def role_of(turn: Any) -> str | None:
    """Returns the role of a turn, or None for anything that is not a turn."""
    return _ROLE_OF.get(folded(str(Keys(turn).take("role", "from")))) if isinstance(turn, dict) else None


def as_turns(value: Any) -> list[Json] | None:
    """Returns a value as a list of turns if it is one, be it as text in a cell, and otherwise None."""
    if isinstance(value, str) and value.lstrip(" \n[").startswith("{") and value.rstrip().endswith("]"):
        try:
            value = as_list(value, "")
        except BadRow:
            return None
    return value if isinstance(value, list) and value and all(map(role_of, value)) else None


def read_turns(value: Any, what: str, unused: Unused) -> list[Json]:
    """Returns each turn as a message in OpenAI's form. `what` names the column in errors."""
    turns = as_list(value, what)
    _check_length(turns, what)
    messages = []
    for number, turn in enumerate(turns, start=1):
        unused.repeats(turn, "a turn")
        if is_exchange(turn):
            unused.keys({key: item for key, item in turn.items() if key not in _SPEAKERS}, "a turn")
            messages += read_turns([{"role": role, "content": turn[role]} for role in _SPEAKERS], what, unused)
        else:
            messages += _plain_message(turn) or _messages(turn, f"turn {number} of {what}", unused)
    return messages


def is_exchange(turn: Any) -> bool:
    """Returns whether an item holds a question and its answer, as in the Cauldron and FineVision."""
    return isinstance(turn, dict) and "user" in turn and "assistant" in turn and not role_of(turn)


def _plain_message(turn: Any) -> list[Json]:
    """Returns the message of a turn that has only a role and a text, as most do, without looking for other keys."""
    if not isinstance(turn, dict) or len(turn) != 2:
        return []
    spelling, text = (turn["role"], turn.get("content")) if "role" in turn else (turn.get("from"), turn.get("value"))
    if isinstance(spelling, str) and isinstance(text, str) and spelling in _ROLE_OF and spelling not in _CALL_ROLES:
        return [{"role": _ROLE_OF[spelling], "content": text}]
    return []


def conversation_of(turns: list[Json]) -> list[Json]:
    """Returns the messages with each assistant's calls in one turn, and with ids that link calls and results."""
    _check_length(turns, "the conversation")
    messages: list[Json] = []
    for message in turns:
        if messages and _continues(messages[-1], message):
            earlier = messages.pop()
            reasoning = "\n\n".join(turn["reasoning"] for turn in (earlier, message) if "reasoning" in turn)
            message = earlier | {"tool_calls": earlier.get("tool_calls", []) + message["tool_calls"]}
            message |= dict.fromkeys(REASONING_KEYS if reasoning else (), reasoning)
        messages.append(message)
    link_calls(messages)
    return messages


def _check_length(turns: list[Any], what: str) -> None:
    if len(turns) > MAX_TURNS:
        raise BadRow(f"{what} has {len(turns)} turns, over the limit of {MAX_TURNS}; split the conversation")


def _continues(earlier: Json, message: Json) -> bool:
    """Returns whether a message holds only calls that belong to the answer before it.

    As two turns, they would teach the model to stop before it has made all of its calls.
    """
    if earlier["role"] != "assistant" or "tool_calls" not in message or message["content"].strip():
        return False
    if earlier.get("weight") != message.get("weight") and "tool_calls" in earlier:
        raise BadRow("two tool calls in a row are one turn, and only one of them is to be trained; flag both alike")
    return earlier.get("weight") == message.get("weight") and message.get("name") in (None, earlier.get("name"))


def _messages(value: Any, what: str, unused: Unused) -> list[Json]:
    """Returns the message of one turn. Tool results among its parts come first, as messages of their own."""
    turn = Keys(as_object(value, what))
    # LangChain writes the role as the turn's `type`, which in OpenAI's Responses is `message` beside a role.
    if turn.rest().get("type") == "message":
        turn.take("type")
    spelling = turn.take("role", "from")
    if not spelling and turn.rest().get("type") in ("system", "human", "ai", "tool"):
        spelling = turn.take("type")
    if not spelling:
        raise BadRow(f"{what} has no `role` or `from`; its keys are {', '.join(map(repr, turn.rest()))}")
    spelling = folded(as_text(spelling, f"the role of {what}"))
    if spelling not in _ROLE_OF:
        raise BadRow(f"{what} has the unknown role {spelling!r}; use system, user, assistant or tool")
    role = _ROLE_OF[spelling]
    images = _own_images(turn, role, what, unused)
    trained = take_trained(turn, role, what, unused)
    content = _content(turn, spelling, what, unused)
    if images:
        content.pieces = filled(content.pieces or [content.text], images, what)
    if content.results and not (content.text or content.has_images):
        unused.keys(turn.rest(), "a turn of tool results")
        return content.results
    message: Json = {"role": role, "content": content.text}
    if content.has_images:
        message[PIECES] = content.pieces
    message |= {key: value for key in ("name", "tool_call_id") if (value := turn.take(key.replace("_", "")))}
    if role == "assistant":
        if content.calls:
            message["tool_calls"] = content.calls
        stated = turn.take("reasoningcontent", "reasoning", "thinking")
        if stated is True:  # This says that there is reasoning, and is not the reasoning.
            unused.keys({"thinking": stated}, "an answer")
            stated = None
        if stated and content.reasoning not in ("", stated):
            unused.keys({"thinking": content.reasoning}, "a content part, beside the turn's own reasoning")
        if reasoning := stated or content.reasoning:
            message |= dict.fromkeys(REASONING_KEYS, as_text(reasoning, f"the reasoning of {what}"))
        if False in (trained, content.trained):
            message["weight"] = 0
    unused.keys(turn.rest(), "an answer" if role == "assistant" else f"a {role} turn")
    return [*content.results, message]


def _own_images(turn: Keys, role: str, what: str, unused: Unused) -> list[Source]:
    """Takes the images that a turn has beside its content, as Ollama writes them."""
    sources = []
    for name in turn.among(MEDIA):
        if has_value(value := turn.take(name) or None):
            if medium := medium_of(name):
                raise not_trainable(what, medium)
            if role != "user":
                raise outside_user_turn(what)
            sources += sources_in(value, f"{name!r} in {what}", unused)
    return sources


def _content(turn: Keys, spelling: str, what: str, unused: Unused) -> Content:
    """Takes a turn's content and its tool calls out of it."""
    given = turn.take("content", "value", "parts", "text", "refusal")
    if spelling in _CALL_ROLES:
        if not given:
            raise BadRow(f"the content of {what} has no value; put the call there, as JSON with `name` and `arguments`")
        return Content(calls=read_calls(given, what, unused))
    role = _ROLE_OF[spelling]
    calls = turn.take("toolcalls", "functioncall", "functioncalls") if role == "assistant" else None
    content = Content() if calls and given is None else read_content(given, role, what, unused)
    if calls:
        # LangChain keeps a call both as a part and under `tool_calls`.
        listed = read_calls(calls, what, unused)
        content.calls = [call for call in content.calls if call not in listed] + listed
    return content
