"""This module evaluates a data set's `where`, which is a sandboxed Jinja expression over a row."""

import operator
import re
from collections.abc import Callable
from typing import Any

import jinja2

from lorakeet.base import Json
from lorakeet.errors import Failure, Reason
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.row_template import RowJinja
from lorakeet_trainer.data.values import as_number


def _numeric(operation: Callable[[Any, Any], Any], swapped: bool = False) -> Callable[[Any, Any], Any]:
    """Returns a method that works on numbers where both sides spell one, and on text otherwise."""

    def method(cell: "_Cell", other: Any) -> Any:
        # Two texts are equal only letter for letter, so that '007' is not '7'.
        as_texts = isinstance(other, str) and operation in (operator.eq, operator.ne)
        if isinstance(other, _Cell | int | float) and not as_texts:
            sides: list[Any] = [as_number(cell), as_number(other)]
        else:
            sides = [str(cell), str(other) if isinstance(other, str) else other]
        return operation(*(reversed(sides) if swapped else sides))

    return method


class _Cell(str):
    """This text spells a number, true or false, and acts as that. So a filter keeps the same rows of CSV as of JSON."""

    __eq__ = _numeric(operator.eq)
    __ne__ = _numeric(operator.ne)
    __lt__ = _numeric(operator.lt)
    __le__ = _numeric(operator.le)
    __gt__ = _numeric(operator.gt)
    __ge__ = _numeric(operator.ge)
    __add__ = _numeric(operator.add)
    __radd__ = _numeric(operator.add, swapped=True)
    __sub__ = _numeric(operator.sub)
    __rsub__ = _numeric(operator.sub, swapped=True)
    __mul__ = _numeric(operator.mul)
    __rmul__ = _numeric(operator.mul, swapped=True)
    __truediv__ = _numeric(operator.truediv)
    __rtruediv__ = _numeric(operator.truediv, swapped=True)
    __floordiv__ = _numeric(operator.floordiv)
    __mod__ = _numeric(operator.mod)
    __hash__ = str.__hash__

    def __bool__(self) -> bool:
        return bool(as_number(self))

    def __neg__(self) -> Any:
        return -_typed(self)


def _typed(value: Any) -> Any:
    """Returns a cell as JSON would hold it. A table spells a null as an empty cell."""
    if isinstance(value, _Cell):
        return {"true": True, "false": False}.get(value.strip().lower(), as_number(value))
    return None if isinstance(value, jinja2.Undefined) or value == "" else value


def _default(value: Any, fallback: Any = "", boolean: bool = False) -> Any:
    return fallback if _typed(value) is None or (boolean and not value) else value


def _on_typed(function: Any) -> Callable[..., Any]:
    return lambda value, *arguments, **options: function(_typed(value), *arguments, **options)


_JINJA = jinja2.Environment()
_FILTERS = {"default": _default, "d": _default} | {name: _on_typed(_JINJA.filters[name]) for name in ("abs", "round")}
_TESTS = {name: _on_typed(_JINJA.tests[name]) for name in ("none", "true", "false", "boolean", "number")}


def _cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.strip() == "[]":
        return []
    return value if as_number(value) is None else _Cell(value)


class RowFilter:
    """A row filter says which rows a data set's `where` keeps."""

    def __init__(self, where: str) -> None:
        braced = re.fullmatch(r"\s*\{\{(.*)\}\}\s*", where, re.DOTALL)
        source = f"{{{{ 1 if ({braced[1] if braced else where}) else '' }}}}"
        self._jinja = RowJinja(source, "where", _FILTERS, _TESTS)
        if not self._jinja.variables:
            message = "`where` uses no column, so it keeps all rows or none; write it as in `where: score >= 4`"
            raise Failure(Reason.INVALID_SPEC, message)

    def reads(self, column: str) -> bool:
        """Returns whether the filter looks at the column."""
        return self._jinja.reads(column)

    def keeps(self, row: Json) -> bool:
        """Returns whether the expression is true for the row, or raises BadRow."""
        try:
            return bool(self._jinja.render({k: _cell(v) if self.reads(k) else v for k, v in row.items()}))
        except BadRow as error:
            raise BadRow(f"{error}; where a value may be missing or empty, write `name | default(0)`") from None
