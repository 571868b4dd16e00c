"""This module recognises what Lorakeet jobs have written inside a data folder, so that it is never read as data."""

import json
import re
from collections.abc import Callable
from contextlib import suppress

from lorakeet.output import Output
from lorakeet.uris import split_uri
from lorakeet_trainer.storage.store import local_path

# A run's folder has one of these files from its first write on.
_RUN = re.compile(r"((?:.*/)?)([^/]+-[0-9a-f]{8}/)(run\.json|tokens/(plan\.json|train\.tokens)|attempts/\d+)")
_PUBLISHED = re.compile(r"((?:.*/)?)lorakeet-published\.json")


def own_files(paths: list[str], read: Callable[[str], str]) -> set[str]:
    """Returns the files of any job's runs, and those that any job has published."""
    runs = {found.group(1, 2) for path in paths if (found := _RUN.fullmatch(path))}
    folders = tuple(output + run for output, run in runs)
    own = {path for path in paths if path.startswith(folders)} | {f"{output}latest.json" for output, _ in runs}
    for found in filter(None, map(_PUBLISHED.fullmatch, paths)):
        own.add(found[0])
        with suppress(json.JSONDecodeError, AttributeError, TypeError):  # A damaged record names no files.
            record = json.loads(read(found[0]))
            own.update(found[1] + name for name in (*record.get("files", ()), *record.get("unsettled", ())))
    return own.intersection(paths)


def output_folders(uri: str, output: Output) -> tuple[str, ...]:
    """Returns the job's output and publish folders that are in a folder, as prefixes. The folder itself is ""."""
    root = _location(uri)
    folders = [_location(target) for target in (output.uri, *(target.uri for target in output.publish))]
    return tuple(folder.removeprefix(root) for folder in folders if folder.startswith(root))


def _location(uri: str) -> str:
    # A claim is named as it is written, because it is mounted only in a pod.
    local = None if split_uri(uri)[0] else local_path(uri)
    return (str(local.resolve()) if local else uri).rstrip("/") + "/"
