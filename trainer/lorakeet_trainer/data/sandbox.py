"""This module bounds the time and the output of a Jinja template, which Jinja's own sandbox does not.

The limits stop a template that was written wrongly. They are no defence against one that was written to do harm.
"""

import math
import threading
import time
from collections.abc import Sized
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from lorakeet.base import Json
from lorakeet.errors import Failure, Reason

MAX_SECONDS = 10  # This is processor time for one rendering, so a busy machine does not change the outcome.
MAX_CHARACTERS = 64 << 20
_MAX_DIGITS = 4000
_STEPS_BETWEEN_LOOKS = 64  # Reading the clock takes longer than most steps.
_TOO_MUCH = "makes more than 64 Mi characters"


class _Runaway(Exception):
    """A rendering has passed a limit."""


class _Rendering(threading.local):
    """This holds the progress of the rendering that the thread is in."""

    steps = 0
    deadline = 0.0


_rendering = _Rendering()


# A filter that takes the context is never run while the template is being compiled.
@jinja2.pass_context
def _step(_context: Any, _value: None) -> None:
    _rendering.steps += 1
    if _rendering.steps == _STEPS_BETWEEN_LOOKS:
        _rendering.deadline = time.thread_time() + MAX_SECONDS
    elif not _rendering.steps % _STEPS_BETWEEN_LOOKS and time.thread_time() > _rendering.deadline:
        raise _Runaway(f"runs for more than {MAX_SECONDS} seconds")


@jinja2.pass_context
def _kept(_context: Any, value: Any) -> Any:
    if isinstance(value, str | list | tuple) and len(value) > MAX_CHARACTERS:
        raise _Runaway(_TOO_MUCH)
    if isinstance(value, int) and value and math.log10(abs(value)) > _MAX_DIGITS:
        raise _Runaway(f"makes a number of more than {_MAX_DIGITS} digits")
    return value


@jinja2.pass_context
def _times(_context: Any, left: Any, right: Any) -> Any:
    for repeated, count in ((left, right), (right, left)):
        if isinstance(repeated, Sized) and isinstance(count, int) and len(repeated) * count > MAX_CHARACTERS:
            raise _Runaway(_TOO_MUCH)
    return left * right


@jinja2.pass_context
def _power(_context: Any, base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int) and math.log10(abs(base) or 1) * exponent > _MAX_DIGITS:
        raise _Runaway(f"makes a number of more than {_MAX_DIGITS} digits")
    return base**exponent


_GUARDS = {guard.__name__: guard for guard in (_step, _kept, _times, _power)}


class _Guarded(NodeTransformer):
    """This puts a guard wherever a template can repeat itself or make a value grow."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        def guard(name: str, value: nodes.Expr, *others: nodes.Expr) -> nodes.Filter:
            return nodes.Filter(value, name, list(others), [], None, None, lineno=node.lineno)

        node = self.generic_visit(node)
        if isinstance(node, nodes.For | nodes.Macro):
            node.body.insert(0, nodes.ExprStmt(guard("_step", nodes.Const(None)), lineno=node.lineno))
        elif isinstance(node, nodes.Assign):
            node.node = guard("_kept", node.node)  # type: ignore[arg-type]
        elif isinstance(node, nodes.Mul | nodes.Pow):
            return guard("_times" if isinstance(node, nodes.Mul) else "_power", node.left, node.right)
        return node


class BoundedTemplate:
    """A bounded template renders as Jinja's does, but ends the job where it would run on or fill the memory."""

    def __init__(self, environment: jinja2.Environment, source: str, name: str) -> None:
        """Compiles the source, or raises jinja2.TemplateSyntaxError. `name` says in errors which template it is."""
        environment.filters.update(_GUARDS)
        self.tree: nodes.Template = _Guarded().visit(environment.parse(source)).set_environment(environment)
        self._template = environment.from_string(self.tree)
        # Jinja copies the globals for each rendering, and copying a ChainMap takes longer than a short row.
        self._template.globals = dict(self._template.globals)
        self._name = name

    def render(self, variables: Json) -> str:
        """Returns the text. Past a limit it raises a Failure, as skipping such rows one by one would take as long."""
        _rendering.steps = 0
        pieces = []
        size = 0
        try:
            for piece in self._template.generate(variables):
                pieces.append(piece)
                if (size := size + len(piece)) > MAX_CHARACTERS:
                    raise _Runaway(_TOO_MUCH)
        except _Runaway as error:
            raise Failure(Reason.INVALID_SPEC, f"{self._name} {error} for one row; shorten its loops") from None
        return "".join(pieces)
