"""This module keeps track of what a data set's rows hold and training does not use, so that a warning names it all."""

import logging
import re
from collections.abc import Callable
from typing import Any

from lorakeet_trainer.data.values import WithRepeats, key_name

log = logging.getLogger(__name__)

# docs/data.md lists these names.
_METADATA = {
    *("id", "uid", "uuid", "idx", "index", "source", "dataset", "split", "url", "license", "language", "lang"),
    *("date", "timestamp", "createdat", "updatedat", "meta", "metadata", "schemaversion", "cachecontrol"),
    *("signature", "thoughtsignature"),
}
_NUMBERING = re.compile(r".*[_ -](id|ID|Id)|.*[a-z]I[dD]|Unnamed: \d+|__index_level_\d+__")
_MOST_NAMES = 1000  # Rows whose keys are all different must not fill the memory.
_LINE_CHARACTERS = 400  # With the file and the fix, a warning then stays within an Event's 1,000.


def is_metadata(name: str) -> bool:
    """Returns whether a column or key of this name describes a row, and is no part of what it says."""
    return key_name(name) in _METADATA or bool(_NUMBERING.fullmatch(name.strip()))


def has_value(value: Any) -> bool:
    """Returns whether leaving this value out would lose anything. A table spells empty values as JSON does."""
    if isinstance(value, str):
        return value.strip() not in ("", "[]", "{}", "null")
    return bool(value) if isinstance(value, list | dict) else value is not None


class Unused:
    """This collects the columns and keys that had a value and were not used, and other doubts about a data set."""

    def __init__(self) -> None:
        self.columns: dict[str, None] = {}
        self.used: dict[str, None] = {}  # The rows that had unused columns were read from these.
        self.fix = "to use more, set `columns` or `template`"
        self.likeliest: str | None = None  # This column seems to hold the answers, so it is named first.
        self._keys: dict[str, None] = {}
        self._metadata: dict[str, None] = {}
        self._doubts: dict[str, None] = {}

    def column(self, name: str) -> None:
        """Notes a column of a row."""
        if name not in self.columns and repr(name) not in self._metadata:
            _note(*((self._metadata, repr(name)) if is_metadata(name) else (self.columns, name)))

    def keys(self, values: dict[str, Any], inside: str) -> None:
        """Notes what is left of an object once the keys that were used are taken out. `inside` says what it is."""
        for name, value in values.items():
            if has_value(value):
                _note(self._metadata if is_metadata(name) else self._keys, f"{name[:60]!r} in {inside}")

    def repeats(self, value: Any, inside: str) -> None:
        """Notes the keys that an object of a JSON file had twice."""
        if isinstance(value, WithRepeats):
            self.keys(value.lost, f"{inside} that has it twice, the first time")

    def doubt(self, message: str) -> None:
        """Notes that a value could be read in two ways."""
        _note(self._doubts, message)

    def report(self, uri: str, notify: Callable[[str, str], None]) -> None:
        """Warns of everything that was noted. Metadata is only logged."""
        used = [repr(name[:60]) for name in self.used][:8]
        trained = f"only {', '.join(used)} {'is' if len(used) == 1 else 'are'}" if used else "only the template is"
        for line in _lines([repr(name[:60]) for name in sorted(self.columns, key=lambda name: name != self.likeliest)]):
            notify("ColumnIgnored", f"{uri}: {trained} trained on, and not {line}; {self.fix}")
        for line in _lines(list(self._keys)):
            notify("KeyIgnored", f"{uri}: these keys have no effect: {line}; move what matters into the content")
        for message in self._doubts:
            notify("AmbiguousColumn", f"{uri}: {message}")
        for line in _lines(list(self._metadata)):
            log.info("%s: taken for metadata, and not trained on: %s", uri, line)


def _note(names: dict[str, None], name: str) -> None:
    names[name if len(names) < _MOST_NAMES or name in names else "(and more)"] = None


def _lines(names: list[str]) -> list[str]:
    """Joins the names into as few lines as fit a warning each."""
    lines: list[str] = []
    for name in names:
        if lines and len(lines[-1]) + len(name) < _LINE_CHARACTERS:
            lines[-1] += f", {name}"
        else:
            lines.append(name)
    return lines
