"""This module words the warnings about files, and parts of files, that are not read or may be misread."""

import logging
from collections.abc import Callable

log = logging.getLogger(__name__)

# A reader calls it with one of the reasons below, and the thing in its file that the warning should name.
Note = Callable[[str, str], None]

_MOST_CHARACTERS = 1000  # A job's status keeps this much of a warning.
_MOST_LOGGED = 100_000
_WORDING = {
    "FileIgnored": ("files that are not read", "to say which files are data, use a glob as the `uri`"),
    "PartitionIgnored": (
        "columns that are only in folders' names, and are not read",
        "to use them, save the table without partitions; to do without them, use a glob as the `uri`",
    ),
    "SheetIgnored": ("sheets that are not read", "set `sheet`, with a data set for each sheet to train on"),
    "KeyIgnored": ("keys whose rows are not read", "to train on one, add a data set with that `jsonKey`"),
    "CellsIgnored": ("cells that are not read", "give each column a name, in a header above all the rows"),
    "StrayQuote": (
        "quoted cells that hold what look like further rows",
        'if the quote (") that opens such a cell is part of its text, put the cell in quotes and double each " in it',
    ),
    "ReadAsText": ("files that are trained on line by line, syntax and all", "if that is meant, set `format: text`"),
}


def warn(notify: Callable[[str, str], None], reason: str, uri: str, names: list[str]) -> None:
    """Gives one warning with the count and as many of the names as fit. The log then has the others."""
    what, fix = _WORDING[reason]
    start = f"{uri[-200:]}: {what}: {len(names):,} ("
    room = _MOST_CHARACTERS - len(f"{start}); {fix}")
    if len(", ".join(names)) > room:
        log.info("%s: %s: %s", uri, what, _listed(names, _MOST_LOGGED))
    notify(reason, f"{start}{_listed(names, room)}); {fix}")


def mention(uri: str, what: str, names: list[str]) -> None:
    """Logs what is left out as a matter of course."""
    if names:
        log.info("%s: %s: %s", uri, what, _listed(names, _MOST_CHARACTERS))


def _listed(names: list[str], room: int) -> str:
    if len(whole := ", ".join(names)) <= room:
        return whole
    room -= len(f", and {len(names):,} more")
    shown = [names[0][-room:]]
    room -= len(shown[0])
    for name in names[1:]:
        if (room := room - len(name) - 2) < 0:
            break
        shown.append(name)
    return ", ".join(shown) + (f", and {len(names) - len(shown):,} more" if len(names) > len(shown) else "")
