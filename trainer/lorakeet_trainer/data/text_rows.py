"""This module turns the fields of a conversation, a pair, an instruction or a text into a ParsedRow."""

import re
from contextlib import suppress
from typing import Any, Literal

from lorakeet.base import Json
from lorakeet_trainer.data.content import read_content
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.messages import as_turns, conversation_of, read_turns, role_of
from lorakeet_trainer.data.parsed_row import ParsedRow
from lorakeet_trainer.data.tools import read_tools
from lorakeet_trainer.data.unused import Unused, has_value
from lorakeet_trainer.data.values import Keys, as_list, as_object, as_text

# A turn says who speaks and what is said. A `role` or a `from` alone is common in JSON that is the task itself.
_LIKE_TURNS = re.compile(
    r"""(?=\s*\[\s*\{.*\}\s*\]\s*\Z)"""
    r"""(?=.*['"](role['"]\s*:|from['"]\s*:\s*['"](system|human|user|gpt|assistant|function_call)['"]))"""
    r"""(?=.*['"](content|value|parts|text|tool_calls|function_call)['"]\s*:)""",
    re.DOTALL,
)


class Fields:
    """This holds a row's values by field, and remembers which were asked for.

    With `literal`, a text is never taken for a list of turns.
    """

    def __init__(self, values: Json, columns: dict[str, str], unused: Unused, literal: bool = False) -> None:
        self._values = values
        self._columns = columns
        self.unused = unused
        self.literal = literal
        self.used: dict[str, str] = {}  # It has the column of each field that was asked for.

    def take(self, field: str) -> Any:
        """Returns a field's value, or None where the row has none."""
        if field in self._columns:
            self.used[field] = self._columns[field]
        return self._values.get(field)

    def text(self, field: str) -> str:
        """Returns a field as text, which is empty where the row has none."""
        value = self.take(field)
        return "" if value is None else as_text(value, self.name(field))

    def name(self, field: str) -> str:
        """Returns the field's column, for a message."""
        return repr(self._columns[field])


def read_text_row(shape: str, fields: Fields) -> ParsedRow:
    """Parses a row of any shape but token ids."""
    if shape == "text":
        if not fields.literal and as_turns(fields.text("text")):
            fields.unused.doubt(f"{fields.name('text')} is trained as JSON; name it in `columns.messages` for turns")
        return ParsedRow("text", text=fields.text("text"))
    if shape == "conversation":
        parsed = ParsedRow("conversation", read_turns(fields.take("messages"), fields.name("messages"), fields.unused))
    elif shape == "instruction":
        prompt = "\n\n".join(part for part in (fields.text("instruction"), fields.text("input")) if part.strip())
        parsed = _with_history("instruction", _exchange(prompt, fields.text("output")), _history(fields))
    elif turns := _split_conversation(fields):
        parsed = ParsedRow("conversation", turns)
    else:
        exchange = _exchange(fields.text("prompt"), fields.text("completion"))
        parsed = _with_history("pair", exchange, _history_if_any(fields))
    parsed.messages = conversation_of(parsed.messages)
    _add_system(parsed.messages, fields)
    if has_value(tools := fields.take("tools") or None):
        parsed.tools = read_tools(tools, fields.name("tools"), fields.unused)
    if has_value(arguments := fields.take("chat_template_kwargs")):
        parsed.template_args = as_object(arguments, fields.name("chat_template_kwargs"))
    return parsed


def _exchange(prompt: str, answer: str) -> list[Json]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def _with_history(kind: Literal["pair", "instruction"], exchange: list[Json], history: list[Json]) -> ParsedRow:
    return ParsedRow("conversation" if history else kind, history + exchange)


def _history(fields: Fields, numbers: bool = True) -> list[Json]:
    """Returns the earlier turns, which come as messages or as pairs. With `numbers`, a prompt may be a number."""
    if not has_value(value := fields.take("history") or None):
        return []
    if turns := as_turns(value):
        return read_turns(turns, "'history'", fields.unused)
    messages = []
    for pair in as_list(value, "'history'"):
        if not isinstance(pair, list) or len(pair) != 2 or not (numbers or isinstance(pair[0], str)):
            raise BadRow("'history' must be a list of [prompt, answer] pairs")
        messages += _exchange(as_text(pair[0], "a prompt in 'history'"), as_text(pair[1], "an answer in 'history'"))
    return messages


def _history_if_any(fields: Fields) -> list[Json]:
    """Returns a pair's earlier turns. Here a column named `history` may also be something else, and is then unused."""
    with suppress(BadRow):
        return _history(fields, numbers=False)
    del fields.used["history"]
    return []


def _add_system(messages: list[Json], fields: Fields) -> None:
    """Puts the row's system prompt first, unless the conversation has its own."""
    value = fields.take("system")
    if isinstance(value, dict) and "parts" in value:  # Vertex writes it as a turn, whose role means nothing.
        turn = Keys(value)
        turn.take("role")
        value = turn.take("parts")
        fields.unused.keys(turn.rest(), "a system turn")
    system = "" if value is None else read_content(value, "system", fields.name("system"), fields.unused).text
    if not system.strip():
        return
    if not messages or messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    elif messages[0]["content"].strip() != system.strip():
        del fields.used["system"]


def _split_conversation(fields: Fields) -> list[Json]:
    """Joins a prompt and a completion that hold turns, or returns nothing for two texts.

    Answers inside the prompt are not trained.
    """
    prompt, completion = _halves(fields)
    if not isinstance(prompt, list) and not isinstance(completion, list):
        return []
    halves = []
    for field, role, value in (("prompt", "user", prompt), ("completion", "assistant", completion)):
        turns = value if isinstance(value, list) else [{"role": role, "content": value}]
        if not all(isinstance(turn, dict) for turn in turns):
            as_text(turns, fields.name(field))
        halves.append(read_turns(turns, fields.name(field), fields.unused))
    asked, answered = halves
    # In preference data, the chosen answer is often the whole conversation, so it repeats the prompt.
    if asked and all(turn in answered for turn in asked) and answered[0]["role"] in ("system", "user"):
        end = answered.index(asked[-1], len(asked) - 1 if asked[-1] in answered[len(asked) - 1 :] else 0) + 1
        asked, answered = answered[:end], answered[end:]
    earlier = [] if isinstance(prompt, list) else _history_if_any(fields)
    return earlier + [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in asked] + answered


def _halves(fields: Fields) -> tuple[Any, Any]:
    """Returns the prompt and the completion, each as a list where it holds turns, be it as text in a cell."""
    prompt = fields.take("prompt")
    completion = fields.take("completion")
    completion = [completion] if role_of(completion) else completion
    cells = [value for value in (prompt, completion) if isinstance(value, str) and _LIKE_TURNS.match(value)]
    if fields.literal or not cells:
        return prompt, completion
    asked = as_turns(prompt)
    answered = as_turns(completion)
    both = f"{fields.name('prompt')} and {fields.name('completion')}"
    if asked and answered:
        return asked, answered
    if len(cells) == 2:
        raise BadRow(
            f"{both} look like lists of turns, and cannot be read as such; write them as JSON, with known roles, "
            "or use a `template` to train them as text"
        )
    # With turns on one side only, the task could also be to judge a conversation, or to write one.
    if asked and role_of(asked[-1]) != "assistant":
        prompt = asked
    elif answered and role_of(answered[0]) == "assistant":
        completion = answered
    else:
        fields.unused.doubt(f"one of {both} looks like a list of turns, and is trained as text; for turns, use both")
        return prompt, completion
    fields.unused.doubt(f"the JSON text in one of {both} is read as turns; to train it as text, use a `template`")
    return prompt, completion
