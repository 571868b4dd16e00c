"""This module turns a manifest's bytes into plain data, or says which line is at fault and how to mend it."""

import re
from typing import Any

import yaml
from yaml.constructor import ConstructorError
from yaml.reader import ReaderError

from lorakeet.errors import Failure, Reason
from lorakeet.uris import without_query

_TAG = "tag:yaml.org,2002:"
_DEEPEST = 100
_LONGEST_INTEGER = 300
_MOST_EXPANDED = 4 << 20  # This counts a document's values and their characters, with its aliases written out.
_SCALARS = {"int": "a whole number", "float": "a number", "bool": "true or false"}
_QUOTE = "put the whole value in single quotes, or on lines of its own below `|-`"


class _Mistake(yaml.MarkedYAMLError):
    """This error's text names its own fix."""

    def __init__(self, problem: str, node: yaml.Node) -> None:
        super().__init__(problem=problem, problem_mark=node.start_mark)


class _Loader(yaml.SafeLoader):
    """This loader refuses what PyYAML would read wrongly, crash on, or take without end to read."""

    def construct_document(self, node: yaml.Node) -> Any:
        _measure(node, {}, 0)
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.removeprefix(_TAG)
        if node.tag not in self.yaml_constructors:
            raise _Mistake(
                f"a value that starts with ! is a tag, and this one is unknown; remove it, or {_QUOTE}", node
            )
        if kind == "int" and len(node.value) > _LONGEST_INTEGER:
            raise _Mistake("the number is too long; if it is text, put it in quotes", node)
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, ArithmeticError):
            fix = "correct it or, if it is text, put it in quotes with no tag"
            raise _Mistake(f"the value is not {_SCALARS.get(kind, kind)}; {fix}", node) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuses a repeated key, of which PyYAML would silently keep the last."""
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if not isinstance(key, yaml.ScalarNode):
                raise ConstructorError(
                    problem="a list or a mapping stands where a key must", problem_mark=key.start_mark
                )
            if key.value in seen and key.value != "<<":
                raise _Mistake(f"{without_query(key.value)!r} is set twice", key)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def _text(loader: _Loader, node: yaml.ScalarNode) -> str:
    return loader.construct_yaml_str(node)


def _decoded(loader: _Loader, node: yaml.ScalarNode) -> str:
    return loader.construct_yaml_binary(node).decode(errors="replace")


# A manifest becomes JSON, which has no dates and no bytes: `revision: 2024-08-26` is text, and so is `=`.
_Loader.add_constructor(f"{_TAG}timestamp", _text)
_Loader.add_constructor(f"{_TAG}value", _text)
_Loader.add_constructor(f"{_TAG}binary", _decoded)


def _measure(node: yaml.Node, known: dict[yaml.Node, tuple[int, int] | None], depth: int) -> tuple[int, int]:
    """Returns a node's size and height with its aliases written out, and refuses one that is too large or too deep."""
    if isinstance(node, yaml.ScalarNode):
        if re.search("[\ud800-\udfff]", node.value):
            raise _Mistake("a \\u escape is half of a surrogate pair; write the character itself", node)
        return 1 + len(node.value), 0
    if node not in known:
        known[node] = None
        children = [part for pair in node.value for part in pair] if isinstance(node, yaml.MappingNode) else node.value
        measured = [_measure(child, known, depth + 1) for child in children]
        known[node] = 1 + sum(size for size, _ in measured), 1 + max((height for _, height in measured), default=0)
    if not (found := known[node]):
        raise _Mistake("this value holds an alias of itself; remove that alias", node)
    if found[0] > _MOST_EXPANDED:
        raise _Mistake("with its aliases written out, this value is over 4 MiB; use fewer", node)
    if depth + found[1] > _DEEPEST:
        raise _Mistake("this value is nested too deeply for a manifest", node)
    return found


def read_documents(content: bytes, name: str) -> list[Any]:
    """Returns the documents in a YAML or JSON file, or raises a Failure that starts with the file's name."""
    try:
        return list(yaml.load_all(content, _Loader))
    except yaml.MarkedYAMLError as error:
        # The error's own text is not used, because it quotes the line, which may be a Secret's.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = re.sub(r"(undefined (alias|tag handle)) .*", r"\1", error.problem or "")
        hint = "" if isinstance(error, _Mistake) else _hint(error)
        message = f"{name}, line {line}: not valid YAML: {problem}{hint}"
    except ReaderError as error:
        message = f"{name} is not UTF-8 text; save it as UTF-8"
        if error.encoding == "unicode" and error.character:  # UTF-16 without its mark is what gives a NUL.
            message = f"{name} holds the control character U+{error.character:04X}; remove it"
    except (ValueError, OverflowError):
        message = f"{name} has a \\U escape that is no character, or a %YAML line that is no version; correct it"
    except RecursionError:
        message = f"{name} is nested too deeply to be a manifest"
    raise Failure(Reason.INVALID_SPEC, message)


def _hint(error: yaml.MarkedYAMLError) -> str:
    """Returns the fix that the line at fault points to, or nothing."""
    problem = error.problem or ""
    mark = error.problem_mark
    if "'\\t'" in problem:
        return "; indent with spaces, not tabs"
    if not mark or not mark.buffer:
        return ""
    line = mark.buffer[mark.pointer - mark.column :].partition("\n")[0]
    inside_a_value = ":" in line[: mark.column]
    if re.search(r"\bwhere:", line[: mark.column]):
        return f"; `where` is an expression without {{{{ }}}} around it: {_QUOTE}"
    if re.search(r"\{[{%#]", line) and (inside_a_value or not re.match(r"[\s-]*\w+:\s", line)):
        return f"; YAML takes a template's braces, colons and quotes for its own syntax, so {_QUOTE}"
    return f"; if the value is text, {_QUOTE}" if inside_a_value else ""
