"""This module renders a data set's `template`, which is sandboxed Jinja over a row."""

import json
from typing import Any

import jinja2
import jinja2.meta
import jinja2.sandbox
from jinja2 import nodes

from lorakeet.base import Json
from lorakeet.data import Template
from lorakeet.errors import Failure, Reason
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.sandbox import BoundedTemplate
from lorakeet_trainer.data.values import folded

WHOLE_ROW = "row"  # It reaches columns whose names are not identifiers, as in row["Customer question"].


def _to_json(value: Any, indent: int | None = None) -> str:
    """Returns the value as JSON. Jinja's own filter escapes for HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=False, indent=indent, default=str)


class _Null(jinja2.Undefined):
    """A null is false in a test, and cannot be printed. With None, `{{ name | trim }}` would give the word "None"."""

    def __str__(self) -> str:
        raise BadRow("it prints a null; write `{{ name or '' }}` where a value may be missing")


def _printed(value: Any) -> Any:
    """Returns what to print for a value. Jinja would train the model on Python's `None`, `True` and `{'a': 1}`."""
    if value is None:
        return _Null()
    if callable(value) and not isinstance(value, jinja2.Undefined):
        raise BadRow("it prints a method; write `name['items']` for a key that is named like one")
    return _to_json(value) if isinstance(value, bool | dict | list) else value


def _named_in_row(tree: nodes.Template) -> set[str] | None:
    """Returns the columns that are reached through `row`, or None where the row is used whole."""
    uses = sum(name.name == WHOLE_ROW for name in tree.find_all(nodes.Name))
    keys = [node.attr for node in tree.find_all(nodes.Getattr) if _is_row(node.node) and not hasattr(dict, node.attr)]
    keys += [
        node.arg.value
        for node in tree.find_all(nodes.Getitem)
        if _is_row(node.node) and isinstance(node.arg, nodes.Const)
    ]
    keys += [
        call.args[0].value
        for call in tree.find_all(nodes.Call)
        if isinstance(call.node, nodes.Getattr) and call.node.attr == "get" and _is_row(call.node.node)
        if call.args and isinstance(call.args[0], nodes.Const)
    ]
    return set(map(str, keys)) if len(keys) == uses else None


def _is_row(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Name) and node.name == WHOLE_ROW


class RowJinja:
    """This is one piece of Jinja over a row. `field` names it in errors, and `filters` and `tests` replace Jinja's."""

    def __init__(self, source: str, field: str, filters: Json | None = None, tests: Json | None = None) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=_printed
        )
        environment.filters["tojson"] = _to_json
        environment.tests["none"] = lambda value: value is None or isinstance(value, _Null)
        environment.filters.update(filters or {})
        environment.tests.update(tests or {})
        try:
            self._template = BoundedTemplate(environment, source, field)
        except jinja2.TemplateSyntaxError as error:
            raise Failure(Reason.INVALID_SPEC, f"{field}, line {error.lineno}: {error.message}") from None
        self._field = field
        self.variables = jinja2.meta.find_undeclared_variables(self._template.tree)
        in_row = _named_in_row(self._template.tree)
        self._whole_row = in_row is None
        self.columns = {folded(name) for name in (self.variables - {WHOLE_ROW}) | (in_row or set())}

    def reads(self, column: str) -> bool:
        """Returns whether the column can have an effect on the text."""
        name = folded(column)
        return self._whole_row or name in self.columns or name == WHOLE_ROW in self.variables

    def render(self, row: Json) -> str:
        """Returns the text for one row, or raises BadRow."""
        by_folded = {folded(column): value for column, value in row.items()}
        variables = {name: by_folded[folded(name)] for name in self.variables if folded(name) in by_folded}
        variables = {WHOLE_ROW: row} | {name: _Null() if v is None else v for name, v in (variables | row).items()}
        try:
            return self._template.render(variables)
        except Failure:
            raise
        except jinja2.UndefinedError as error:
            raise BadRow(f"{self._field}: {error}; the row has {', '.join(map(repr, row))}") from None
        except Exception as error:  # The user's expressions can raise anything.
            raise BadRow(f"{self._field}: {error}") from None


class RowTemplate:
    """A row template holds the compiled parts of a `template`, and the names of the columns that they use."""

    def __init__(self, template: Template, has_images: bool = False) -> None:
        self._parts = {part: RowJinja(source, f"template.{part}") for part, source in template.dump().items()}
        self.columns = {column for jinja in self._parts.values() for column in jinja.columns}
        for part, jinja in self._parts.items():
            # One system prompt for all rows is usual. One prompt or answer for all is a slip, such as {question}.
            # Beside images, one prompt is usual too.
            if not jinja.variables and part != "system" and not (has_images and part == "prompt"):
                message = f"template.{part} uses no column, so all rows would be alike; write columns as {{{{ name }}}}"
                message += ", or name a column of images in `columns.images`" * (part == "prompt")
                raise Failure(Reason.INVALID_SPEC, message)

    def reads(self, column: str) -> bool:
        """Returns whether any part uses the column."""
        return any(jinja.reads(column) for jinja in self._parts.values())

    def render(self, row: Json) -> dict[str, str]:
        """Returns the text of each part for one row."""
        return {part: jinja.render(row) for part, jinja in self._parts.items()}
