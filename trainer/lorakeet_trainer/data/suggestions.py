"""This module works out, from a row, the `columns` or `template` that a message suggests and `init` writes."""

import json
import keyword
import re
from typing import Any

import yaml

from lorakeet.base import Json
from lorakeet_trainer.data.file_names import is_image
from lorakeet_trainer.data.media_columns import without_images
from lorakeet_trainer.data.messages import as_turns, is_exchange, role_of
from lorakeet_trainer.data.unused import has_value, is_metadata
from lorakeet_trainer.data.values import folded

_PROMPTS = ("prompt", "question", "instruction", "query", "problem", "input", "user", "source")
_ANSWERS = ("completion", "answer", "response", "output", "solution", "reply", "assistant", "target")
_LABELS = ("label_text", "label_name", "label", "intent", "sentiment", "class", "category", "summary", "translation")
# Columns of these names belong in the prompt, before it or after it.
_BEFORE_PROMPT = ("instruction", "instructions")
_AFTER_PROMPT = ("input", "context", "passage", "document", "question", "choices", "options")
_BESIDE_A_PAIR = ("system", "system_prompt", "history", "tools", "functions")
_JINJA_WORDS = ("row", "true", "false", "none", "self", "loop")


def is_likely_prompt(name: str) -> bool:
    """Returns whether a column of this name usually holds prompts."""
    return folded(name) in _PROMPTS


def is_likely_answer(name: str) -> bool:
    """Returns whether a column of this name usually holds answers."""
    return folded(name) in _ANSWERS


def _first(names: list[str], wanted: tuple[str, ...]) -> str | None:
    by_folded = {folded(name): name for name in names}
    return next((by_folded[name] for name in wanted if name in by_folded), None)


def _texts(row: Json) -> list[str]:
    """Returns the columns that hold a single value."""
    return [name for name, value in row.items() if not isinstance(value, dict | list | bytes) and not as_turns(value)]


def tables(row: Json) -> list[str]:
    """Returns the columns that hold a list of objects."""
    return [name for name, value in row.items() if isinstance(value, list) and value and isinstance(value[0], dict)]


def answer_column(row: Json) -> str | None:
    """Returns the column whose name says that it holds the answer, or else the class."""
    return _first([name for name in _texts(row) if has_value(row[name])], _ANSWERS + _LABELS)


def _nested(row: Json) -> list[str]:
    """Returns the columns that hold a list or an object, other than turns."""
    return [name for name, value in row.items() if isinstance(value, dict | list) and value and not as_turns(value)]


def _nested_answer(row: Json) -> str | None:
    return _first(_nested(row), (*_ANSWERS, *(f"{name}s" for name in _ANSWERS)))


def ends_with_answer(value: Any) -> bool:
    """Returns whether a value is a conversation in which the assistant speaks last."""
    turns = as_turns(value)
    return turns is not None and role_of(turns[-1]) == "assistant"


def _has_answer(value: Any) -> bool:
    return "assistant" in map(role_of, as_turns(value) or ()) or (isinstance(value, list) and is_exchange(value[0]))


def guess_columns(row: Json) -> dict[str, str]:
    """Returns the likeliest `columns` for a row. It returns nothing where the text is nested."""
    row = without_images(row)
    blank_answer = _first([name for name, value in row.items() if not has_value(value)], _ANSWERS)
    row = {
        name: value
        for name, value in row.items()
        if value is not None and folded(name) not in _BESIDE_A_PAIR and "rejected" not in folded(name)
    } or row
    completion = answer_column(row)
    if talks := {name: turns for name, value in row.items() if (turns := as_turns(value))}:
        name = next(iter(talks))
        answers = [other for other, turns in talks.items() if role_of(turns[0]) == "assistant" and other != name]
        if completion and _has_answer(talks[name]) and not is_likely_answer(completion):
            completion = None  # Many conversations end with a user's turn, and their `category` is no answer to it.
        completion = answers[0] if answers else completion
        unanswered = not ends_with_answer(talks[name])
        return {"prompt": name, "completion": completion} if unanswered and completion else {"messages": name}
    if exchanges := [name for name in tables(row) if is_exchange(row[name][0])]:
        return {"messages": exchanges[0]}
    texts = _texts(row)
    prompt = _first([name for name in texts if name != completion], (*_PROMPTS[:-1], "text"))
    if prompt and blank_answer and not completion:
        return {"prompt": prompt, "completion": blank_answer}
    if (tables(row) or _nested_answer(row)) and not (prompt and completion):
        return {}
    # A `source` is the prompt beside a `target`, and otherwise says where the row came from.
    texts = [name for name in texts if not is_metadata(name) or (completion and is_likely_prompt(name))]
    if len(texts) < 2:
        texts = texts if texts or _nested(row) else _texts(row)
        return {"text": texts[0]} if texts else {}
    longest = sorted(sorted(texts, key=lambda name: -len(str(row[name])))[:2], key=texts.index)
    prompt = prompt or next(name for name in longest if name != completion)
    return {"prompt": prompt, "completion": completion or next(name for name in reversed(longest) if name != prompt)}


def guess_template(row: Json, columns: dict[str, str], unused: list[str]) -> dict[str, str]:
    """Returns a `template` that adds the unused columns which belong in a pair's prompt, or nothing.

    `columns` has the column of each field that is in use.
    """
    if not any(folded(name) in _BEFORE_PROMPT + _AFTER_PROMPT for name in unused):
        return {}
    fields = {{"instruction": "prompt", "output": "completion"}.get(field, field): n for field, n in columns.items()}
    one_shape = len(fields) == len(columns)
    unused = [fields.pop("input"), *unused] if "input" in fields else unused
    # A template cannot carry turns or tools, so they would be lost in their turn.
    flat = fields.keys() - {"system"} == {"prompt", "completion"} and set(fields.values()) <= set(_texts(row))
    if not (one_shape and flat):
        return {}
    prompt = _prompt_with(fields["prompt"], unused)
    system = {"system": _if_present(fields["system"], "", "")} if "system" in fields else {}
    return system | {"prompt": prompt, "completion": f"{{{{ {_variable(fields['completion'])} }}}}"}


def caption_template(column: str) -> dict[str, str]:
    """Returns a `template` for rows that have only an image and a text about it."""
    return {"prompt": "Describe the image.", "completion": f"{{{{ {_variable(column)} }}}}"}


def _prompt_with(prompt: str, others: list[str]) -> str:
    """Returns the Jinja for a prompt, with those of the other columns that belong in it."""
    before = [_if_present(name, "", "\n\n") for name in others if folded(name) in _BEFORE_PROMPT]
    after = [_if_present(name, "\n\n", "") for name in others if folded(name) in _AFTER_PROMPT]
    return "".join([*before, f"{{{{ {_variable(prompt)} }}}}", *after])


def _text_inside(name: str, value: Any) -> str:
    """Returns the Jinja that prints the likeliest text in a nested column."""
    path = _variable(name)
    while isinstance(value, dict | list) and value:
        key: Any = 0
        if isinstance(value, dict):
            texts = [key for key, item in value.items() if isinstance(item, str)]
            key = _first(list(value), ("text", *_ANSWERS)) or (texts or list(value))[-1]
        path += f"[{key!r}]"
        value = value[key]
    return f"{{{{ {path} }}}}"


def _variable(name: str) -> str:
    plain = re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and not keyword.iskeyword(name)
    return name if plain and name.lower() not in _JINJA_WORDS else f"row[{name!r}]"


def _if_present(name: str, before: str, after: str) -> str:
    variable = _variable(name)
    return f"{{% if {variable} | default('') not in ('', none) %}}{before}{{{{ {variable} }}}}{after}{{% endif %}}"


def setting(name: str, value: dict[str, str] | str) -> str:
    """Returns a field of a data set as one line of YAML, ready to paste."""
    if isinstance(value, str):
        return f"{name}: {_scalar(value)}"
    return f"{name}: {{{', '.join(setting(*item) for item in value.items())}}}"


def _scalar(text: str) -> str:
    # To kubectl, y and n are true and false.
    plain = re.fullmatch(r"[A-Za-z_]\w*", text) and yaml.safe_load(text) == text and text.lower() not in ("y", "n")
    return text if plain else json.dumps(text[:500], ensure_ascii=False)


def filter_on(name: str, negated: bool = False) -> str:
    """Returns the `where` that keeps the rows in which a column is true, or with `negated` the others."""
    variable = _variable(name)
    return setting("where", f"not {variable} | default(none)" if negated else f"{variable} | default(true)")


def listed(row: Json) -> str:
    """Returns the names of a row's columns, for a message."""
    names = [repr(name[:60]) for name in list(row)[:30]]
    return f"the columns {', '.join(names)}" if names else "no columns"


def unrecognised(row: Json) -> str:
    """Returns the error for a row of no known shape."""
    start = f"unrecognised row with {listed(row)}"
    files = [name for name, value in row.items() if name == "file_name" and is_image(str(value))]
    files += [name for name in row if name not in without_images(row)]
    row = {name: value for name, value in row.items() if name not in files}
    guess = guess_columns(row)
    if files and "text" in guess:
        fields = setting("columns", {"images": files[0]}), setting("template", caption_template(guess["text"]))
        return f"{start}; to train on the images, add to the data set: {', '.join(fields)}"
    if "messages" in guess and not _has_answer(row[guess["messages"]]):
        return f"{start}; {guess['messages'][:60]!r} has no assistant turn, so add the answers to it"
    prompt = _first(_texts(row), _PROMPTS[:-1])
    if not guess and prompt and (answer := _nested_answer(row)):
        # Of several answers the first is taken. A single one is printed whole, as JSON.
        completion = _text_inside(answer, None if is_likely_answer(answer) else row[answer])
        template = {"prompt": _prompt_with(prompt, [name for name in row if name != prompt]), "completion": completion}
        return f"{start}; say what they hold by adding to the data set: {setting('template', template)}"
    if not guess and (nested := tables(row) or _nested(row)):
        rows = f"{rows_inside(nested[0])}; if this is one row, " if tables(row) else ""
        template = {"text": _text_inside(nested[0], row[nested[0]])}
        return f"{start}; {rows}pick its text as in {setting('template', template)}"
    fix = "add" if "messages" in guess else "say what they hold by adding"
    return f"{start}; {fix} to the data set: {setting('columns', guess or {'prompt': 'A', 'completion': 'B'})}"


def rows_inside(name: str) -> str:
    """Returns the advice for a column that may hold the data set's rows."""
    return f"if {name[:60]!r} holds the rows, add to the data set: format: json, {setting('jsonKey', name)}"


def chosen_answers(row: Json, chosen: str, rejected: str) -> str | None:
    """Returns the fields that train on the chosen answers of preference data, or None if there are none."""
    answer: Any = row[chosen]
    turns = as_turns(answer)
    if turns and role_of(turns[0]) != "assistant":
        return setting("columns", {"messages": chosen})
    row = without_images(row)
    others = {name: value for name, value in row.items() if name not in (chosen, rejected) and has_value(value)}
    talks = [name for name, value in others.items() if as_turns(value) and folded(name) != "history"]
    texts = [name for name in _texts(others) if not is_metadata(name) and folded(name) not in _BESIDE_A_PAIR]
    if prompt := next(iter(talks), None) or _first(texts, _PROMPTS):
        return setting("columns", {"prompt": prompt, "completion": chosen})
    if isinstance(answer, str) and "\n\nAssistant:" in answer:
        return f"{setting('columns', {'text': chosen})}, " + setting("responseMarker", "\n\nAssistant:")
    if texts:
        return setting("columns", {"prompt": max(texts, key=lambda name: len(str(row[name]))), "completion": chosen})
    return setting("columns", {"text": chosen}) if isinstance(answer, str) and not turns else None
