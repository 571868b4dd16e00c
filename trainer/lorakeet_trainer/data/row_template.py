"""This module renders a data set's `template`, which is sandboxed Jinja over a row."""

import json
from typing import Any

import jinja2
import jinja2.meta
import jinja2.sandbox

from lorakeet.base import Json
from lorakeet.data import Template
from lorakeet.errors import Failure, Reason
from lorakeet_trainer.data.errors import BadRow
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


class RowTemplate:
    """A row template holds the compiled parts of a `template`, and the names of the columns that they use."""

    def __init__(self, template: Template) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=_printed
        )
        environment.filters["tojson"] = _to_json
        environment.tests["none"] = lambda value: value is None or isinstance(value, _Null)
        self._parts = {}
        self.names = set()
        for part, source in template.dump().items():
            try:
                names = jinja2.meta.find_undeclared_variables(environment.parse(source))
                self._parts[part] = environment.from_string(source)
            except jinja2.TemplateSyntaxError as error:
                message = f"template.{part}, line {error.lineno}: {error.message}"
                raise Failure(Reason.INVALID_SPEC, message) from None
            # One system prompt for all rows is usual. One prompt or answer for all is a slip, such as {question}.
            if not names and part != "system":
                message = f"template.{part} uses no column, so all rows would be alike; write columns as {{{{ name }}}}"
                raise Failure(Reason.INVALID_SPEC, message)
            self.names |= names

    def render(self, row: Json) -> dict[str, str]:
        """Returns the text of each part for one row."""
        by_folded = {folded(column): value for column, value in row.items()}
        variables = {name: by_folded[folded(name)] for name in self.names if folded(name) in by_folded}
        variables = {WHOLE_ROW: row} | {name: _Null() if v is None else v for name, v in (variables | row).items()}
        rendered = {}
        for part, template in self._parts.items():
            try:
                rendered[part] = template.render(variables)
            except jinja2.UndefinedError as error:
                raise BadRow(f"template.{part}: {error}; the row has {', '.join(map(repr, row))}") from None
            except Exception as error:  # The user's expressions can raise anything.
                raise BadRow(f"template.{part}: {error}") from None
        return rendered
