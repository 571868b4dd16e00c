"""This module notices JSON or a table in a file whose name says that it is plain text."""

import csv
import itertools
import re
from collections.abc import Callable
from contextlib import suppress

from lorakeet_trainer.data.csv_rows import SEPARATORS
from lorakeet_trainer.data.errors import BadFile, BadRow
from lorakeet_trainer.data.left_out import Note
from lorakeet_trainer.data.shapes import names_a_pair
from lorakeet_trainer.data.table import are_short
from lorakeet_trainer.data.values import parse_json

_JSON_START = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')
_OR_TEXT = "or `format: text` to train on each line as it is"


def check_plain(top: list[str], is_header: Callable[[list[str]], bool], note: Note) -> None:
    """Looks at a file's first lines. It refuses rows that Lorakeet could read, and notes what only looks like rows."""
    lines = [line for line in top if line.strip()]
    if _JSON_START.match("".join(line[:1000] for line in lines[:3]).lstrip()):
        first = _object(lines[0])
        if first is not None and is_header(list(first)):
            raise BadFile(1, f"the file holds JSON rows; set `format: jsonl`, {_OR_TEXT}")
        if first is None and lines[0].strip() in ("[", "{"):
            raise BadFile(1, f"the file holds JSON; set `format: json`, {_OR_TEXT}")
        note("ReadAsText", f"looks like `format: {'json' if first is None else 'jsonl'}`")
        return
    for separator, start in itertools.product(SEPARATORS, range(min(3, len(lines)))):  # A title may come first.
        with suppress(csv.Error):
            rows = list(csv.reader(lines[start:], delimiter=separator, skipinitialspace=True))
            names = [name.strip() for name in rows[0]]
            even = len(rows) > 1 and len(names) > 1 and all(len(row) == len(names) for row in rows[:-1] or rows)
            usable = is_header(names) and not any(is_header([name]) for name in names)
            if usable and any(len(row) == len(names) for row in rows[1:]):
                raise BadFile(top.index(lines[start]) + 1, f"the file holds a table; set `format: csv`, {_OR_TEXT}")
            # Prose has a space after its commas, and code starts its lines with tabs.
            tight = separator + " " not in lines[start] and all(row[0] for row in rows)
            named = are_short(names) and (len(rows) > 2 or is_header(names))
            if even and (names_a_pair(names) or (tight and len(rows[-1]) > 1 and (named or separator == "\t"))):
                note("ReadAsText", "looks like `format: csv`, which needs a header")
                return


def _object(line: str) -> dict[str, object] | None:
    with suppress(BadRow):
        if isinstance(value := parse_json(line), dict):
            return value
    return None
