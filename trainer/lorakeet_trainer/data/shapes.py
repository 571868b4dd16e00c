"""This module recognises the shape of a row, and turns it into a ParsedRow."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from lorakeet.base import Json
from lorakeet.data import Dataset
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.messages import read_messages, read_tools
from lorakeet_trainer.data.parsed_row import ParsedRow
from lorakeet_trainer.data.row_template import RowTemplate
from lorakeet_trainer.data.values import as_list, as_object, as_text, folded

IGNORED = -100
# The shapes are tried in this order, and each needs these fields.
_SHAPES = {
    "tokens": ("input_ids",),
    "conversation": ("messages",),
    "pair": ("prompt", "completion"),
    "instruction": ("instruction", "output"),
    "text": ("text",),
}
_OTHER_NAMES = {
    "messages": ("conversations", "conversation"),
    "system": ("system_prompt",),
    "tools": ("functions",),
    "output": ("response",),
    "input": ("context",),
    "completion_mask": ("assistant_masks",),
    "input_ids": ("inputids",),
}
_FIELDS = (
    *(field for fields in _SHAPES.values() for field in fields),
    *("system", "tools", "labels", "attention_mask", "completion_mask", "input", "history"),
    "chat_template_kwargs",
)
_OPTIONAL = ("system", "tools")
_LIKELY_PROMPTS = ("prompt", "question", "instruction", "query", "problem", "input", "user", "source")
_LIKELY_COMPLETIONS = ("completion", "answer", "response", "output", "solution", "reply", "assistant", "target")


class RowReader:
    """A reader parses the rows of one data set, by its `columns`, its `template` or the usual column names."""

    def __init__(self, dataset: Dataset, notify: Callable[[str, str], None]) -> None:
        self._notify = notify
        self._template = RowTemplate(dataset.template) if dataset.template else None
        self._named: dict[str, str] = dataset.columns.model_dump(exclude_none=True)
        self._named_shape = next((shape for shape, fields in _SHAPES.items() if self._named.keys() & fields), None)
        self.unseen = set(self._named)  # No row so far has had the columns that are named for these fields.
        self._recognise = lru_cache(maxsize=64)(self._recognise_afresh)

    def shape_of(self, names: list[str]) -> str | None:
        """Returns the shape of a row with these columns, or None if it has no known one."""
        return self._recognise(tuple(names))[0]

    def is_header(self, names: list[str]) -> bool:
        """Returns whether a table with these column names would be usable."""
        if not self._template:
            return self.shape_of(names) is not None
        return bool(self._template.columns & set(map(folded, names)))

    def _recognise_afresh(self, names: tuple[str, ...]) -> tuple[str | None, dict[str, str]]:
        """Returns the shape, and for each field its column."""
        present = {folded(name): name for name in names} | {name: name for name in names}
        taken = {folded(name) for name in self._named.values()}
        columns = {}
        for field in _FIELDS:
            if field in self._named:
                spellings = [self._named[field], folded(self._named[field])]
            else:
                spellings = [name for name in (field, *_OTHER_NAMES.get(field, ())) if name not in taken]
            if found := next((present[spelling] for spelling in spellings if spelling in present), None):
                columns[field] = found
        shapes = [self._named_shape] if self._named_shape else list(_SHAPES)
        return next((shape for shape in shapes if all(field in columns for field in _SHAPES[shape])), None), columns

    def read(self, row: Any) -> ParsedRow:
        """Parses one row, or raises BadRow with what to change."""
        if not isinstance(row, dict):
            raise BadRow('the row is not an object; write rows such as {"prompt": "...", "completion": "..."}')
        if self._template:
            values: Json = self._template.render(row)
            return _parsed_row("text" if "text" in values else "pair", values, {field: field for field in values})
        # A table that mixes shapes has nulls in the other shapes' columns.
        shape, columns = self._recognise(tuple(name for name, value in row.items() if value is not None))
        declared_shape, declared = self._recognise(tuple(row))
        self.unseen -= declared.keys()
        if absent := [name for field, name in self._named.items() if field not in declared and field not in _OPTIONAL]:
            raise BadRow(f"`columns` names {absent[0]!r}, and the row has {_listed(row)}")
        if not self._named_shape:
            _refuse_preferences(row)
        # A `text` beside a null answer is a broken pair, and not a text row.
        if shape is None or (shape == "text" and declared_shape != "text" and columns.keys() & _SHAPES["pair"]):
            if declared_shape:
                empty = next(declared[field] for field in _SHAPES[declared_shape] if field not in columns)
                raise BadRow(f"{empty!r} has no value")
            raise BadRow(_unrecognised(row))
        parsed = _parsed_row(shape, {field: row[column] for field, column in columns.items()}, columns)
        unanswered = shape == "conversation" and parsed.messages and parsed.messages[-1]["role"] == "user"
        if not self._named_shape and (shape == "text" or unanswered):
            self._notice_unused(row, columns[_SHAPES[shape][0]])
        return parsed

    def _notice_unused(self, row: Json, used: str) -> None:
        for name, value in row.items():
            rows = isinstance(value, list) and value and isinstance(value[0], dict)
            if name != used and value and (rows or is_likely_answer(name)):
                fix = "set `columns`, `template` or `jsonKey` to say what to train on"
                self._notify("ColumnIgnored", f"only {used!r} is trained on, and not {name[:60]!r}; {fix}")


def _parsed_row(shape: str, values: Json, columns: dict[str, str]) -> ParsedRow:
    def text(field: str) -> str:
        return as_text(values.get(field, ""), repr(columns.get(field)))

    if shape == "tokens":
        return _tokens(values, columns)
    if shape == "text":
        return ParsedRow("text", text=text("text"))
    if shape == "conversation":
        parsed = ParsedRow("conversation", read_messages(values["messages"], repr(columns["messages"])))
    elif shape == "instruction":
        prompt = "\n\n".join(part for part in (text("instruction"), text("input")) if part.strip())
        earlier = _history(values.get("history") or [])
        parsed = ParsedRow("conversation" if earlier else "instruction", earlier + _exchange(prompt, text("output")))
    elif isinstance(values["prompt"], list) or isinstance(values["completion"], list):
        parsed = ParsedRow("conversation", _split_conversation(values, columns))
    else:
        parsed = ParsedRow("pair", _exchange(text("prompt"), text("completion")))
    if text("system").strip() and not any(message["role"] == "system" for message in parsed.messages[:1]):
        parsed.messages.insert(0, {"role": "system", "content": text("system")})
    if values.get("tools"):
        parsed.tools = read_tools(values["tools"], repr(columns["tools"]))
    if values.get("chat_template_kwargs"):
        parsed.template_args = as_object(values["chat_template_kwargs"], repr(columns["chat_template_kwargs"]))
    return parsed


def _exchange(prompt: str, answer: str) -> list[Json]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def _history(value: Any) -> list[Json]:
    messages = []
    for pair in as_list(value, "'history'"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRow("'history' must be a list of [prompt, answer] pairs")
        messages += _exchange(as_text(pair[0], "a prompt in 'history'"), as_text(pair[1], "an answer in 'history'"))
    return messages


def _split_conversation(values: Json, columns: dict[str, str]) -> list[Json]:
    """Joins a prompt and a completion that are lists of messages. Answers inside the prompt are not trained."""
    halves = []
    for field, role in (("prompt", "user"), ("completion", "assistant")):
        turns = values[field] if isinstance(values[field], list) else [{"role": role, "content": values[field]}]
        if not all(isinstance(turn, dict) for turn in turns):
            as_text(turns, repr(columns[field]))
        halves.append(turns)
    turns = [turn | {"weight": 0} for turn in halves[0]] + halves[1]
    return read_messages(turns, f"{columns['prompt']!r} and {columns['completion']!r}")


def _tokens(values: Json, columns: dict[str, str]) -> ParsedRow:
    lists = {}
    for field in ("input_ids", "labels", "attention_mask", "completion_mask"):
        if field in values:
            lists[field] = as_list(values[field], repr(columns[field]))
            if not set(map(type, lists[field])) <= {int, bool}:
                raise BadRow(f"{columns[field]!r} must be a flat list of whole numbers")
            if len(lists[field]) != len(lists["input_ids"]):
                raise BadRow(f"{columns[field]!r} and {columns['input_ids']!r} differ in length")
    ids = lists["input_ids"]
    trained = None
    if "labels" in lists:
        if any(label not in (IGNORED, token) for token, label in zip(ids, lists["labels"], strict=True)):
            raise BadRow("each label must be -100 or the token at the same position; do not shift the labels")
        trained = [label != IGNORED for label in lists["labels"]]
    elif "completion_mask" in lists:
        trained = list(map(bool, lists["completion_mask"]))
    if not all(real := lists.get("attention_mask", ())):
        ids = [token for token, keep in zip(ids, real, strict=True) if keep]
        trained = trained and [flag for flag, keep in zip(trained, real, strict=True) if keep]
    return ParsedRow("tokens", ids=ids, trained=trained)


def _refuse_preferences(row: Json) -> None:
    names = set(map(folded, row))
    if {"chosen", "rejected"} <= names:
        raise BadRow(
            "the row has 'chosen' and 'rejected', which is preference data, and Lorakeet does supervised training; to "
            "train on the chosen answers, set `columns: {prompt: prompt, completion: chosen}` or `{messages: chosen}`"
        )
    if str(row.get("label")).lower() == "false" and "completion" in names:
        raise BadRow("`label: false` marks this answer as bad; remove such rows, or set `onInvalid: skip`")


def _listed(row: Json) -> str:
    names = [repr(name[:60]) for name in list(row)[:30]]
    return f"the columns {', '.join(names)}" if names else "no columns"


def is_likely_answer(name: str) -> bool:
    """Returns whether a column of this name usually holds answers."""
    return folded(name) in _LIKELY_COMPLETIONS


def names_a_pair(names: list[str]) -> bool:
    """Returns whether the columns seem to hold a prompt and an answer."""
    return any(folded(name) in _LIKELY_PROMPTS for name in names) and any(map(is_likely_answer, names))


def guess_columns(row: Json) -> dict[str, str]:
    """Returns the likeliest `columns` for an unrecognised row. It returns nothing where the text is nested."""
    texts = [name for name, value in row.items() if not isinstance(value, dict | list)]
    tables = _tables(row)
    if talks := [name for name in tables if row[name][0].keys() & {"role", "from"}]:
        return {"messages": talks[0]}
    if tables or len(texts) < 2:
        return {"text": texts[0]} if texts and not tables else {}
    by_folded = {folded(name): name for name in texts}
    longest = sorted(sorted(texts, key=lambda name: -len(str(row[name])))[:2], key=texts.index)
    completion = next((by_folded[name] for name in _LIKELY_COMPLETIONS if name in by_folded), None)
    prompt = next((by_folded[name] for name in _LIKELY_PROMPTS if name in by_folded), None)
    prompt = prompt or next(name for name in longest if name != completion)
    return {"prompt": prompt, "completion": completion or next(name for name in reversed(longest) if name != prompt)}


def _tables(row: Json) -> list[str]:
    return [name for name, value in row.items() if isinstance(value, list) and value and isinstance(value[0], dict)]


def _unrecognised(row: Json) -> str:
    start = f"unrecognised row with {_listed(row)}"
    guess = guess_columns(row)
    tables = _tables(row)
    if tables and not guess:
        nested = f"{{{{ {tables[0]}[0].{next(reversed(row[tables[0]][0]), 'name')} }}}}"
        return (
            f"{start}; if {tables[0]!r} holds the rows, add to the data set: jsonKey: {_yaml(tables[0])}; "
            f"if this is one row, pick its text with a `template`, as in {nested}"
        )
    columns = ", ".join(f"{field}: {_yaml(name)}" for field, name in guess.items())
    fix = "add" if "messages" in guess else "say what they hold by adding"
    return f"{start}; {fix} to the data set: columns: {{{columns or 'prompt: <column>, completion: <column>'}}}"


def _yaml(name: str) -> str:
    plain = re.fullmatch(r"[A-Za-z_]\w*", name) and name.lower() not in (
        "y",
        "n",
        "yes",
        "no",
        "on",
        "off",
        "true",
        "false",
        "null",
    )
    return name if plain else json.dumps(name[:60], ensure_ascii=False)
