"""This module keeps the record of what Lorakeet has written to a target, and works out what must change there."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from pydantic import Field

from lorakeet.errors import Failure, Reason
from lorakeet.uris import join_uri
from lorakeet_trainer.export.bundle import CONFIGS, MODEL_CARD, Bundle
from lorakeet_trainer.storage.run_folder import File, Stored

RECORD = "lorakeet-published.json"
_QUICK_BYTES = 64 * 2**20


class Published(Stored):
    """This record says which of a target's files are Lorakeet's."""

    run_id: str = ""
    files: dict[str, File] = Field(default={})
    unsettled: list[str] = Field(default=[])
    """These files are being written or removed."""


class Holdings:
    """These are the files that a target holds now. `digest_of` reads one, and returns its SHA-256."""

    def __init__(self, uri: str, record: bytes | None, sizes: dict[str, int], digest_of: Callable[[str], str]) -> None:
        self.uri = uri
        self.record = Published.parse(record, join_uri(uri, RECORD)) or Published()
        self.sizes = sizes
        self._digest_of = functools.cache(digest_of)

    def is_own(self, name: str, thorough: bool = False) -> bool:
        """Says whether a file is there as Lorakeet wrote it. Unless `thorough`, a large one is judged by its size."""
        if name in self.record.unsettled:
            return name in self.sizes
        file = self.record.files.get(name)
        if not file or self.sizes.get(name) != file.size:
            return False
        return (file.size > _QUICK_BYTES and not thorough) or self._digest_of(name) == file.sha256

    def has(self, name: str, file: File) -> bool:
        """Says whether a file is there with this content."""
        if name in self.record.files:
            return self.record.files[name] == file and self.is_own(name)
        return self.sizes.get(name) == file.size and self._digest_of(name) == file.sha256

    @property
    def is_loadable(self) -> bool:
        """Says whether Lorakeet has written a configuration, which comes after all the other files."""
        return bool(self.record.run_id) or any(name in self.sizes for name in CONFIGS if name in self.record.unsettled)

    def refuse_foreign(self, names: Iterable[str], thorough: bool = False) -> None:
        """Raises a Failure if any of these files is there, and is somebody else's."""
        if foreign := sorted(name for name in names if name in self.sizes and not self.is_own(name, thorough)):
            problem = f"{self.uri} holds files that Lorakeet did not write, or that have changed since it did"
            fix = "publish elsewhere, move them away, or set `overwrite: true` on that entry of output.publish"
            raise Failure(Reason.OUTPUT_NOT_WRITABLE, f"{problem}: {', '.join(foreign[:8])}; {fix}")


@dataclass(frozen=True)
class Update:
    """An update takes a target from its present files to a bundle's."""

    write: list[str]
    """The bundle's configuration comes last. The list is empty only if no file changes."""
    remove: list[str]
    before: Published
    after: Published


# A planner returns the update for what a target holds, or None if there is nothing to do. It may raise a Failure.
Planner = Callable[[Holdings], Update | None]


def version_differs(uri: str, detail: str = "") -> Failure:
    problem = f"{uri} has other files than this export would publish{detail}, and a version never changes"
    return Failure(Reason.OUTPUT_NOT_WRITABLE, f"{problem}; publish elsewhere, or delete that version first")


def plan_update(bundle: Bundle, held: Holdings) -> Update:
    """Returns what it takes to make the target serve the bundle, whoever wrote the files that are in the way."""
    before = held.record
    files = dict(bundle.files)
    if MODEL_CARD in held.sizes and not held.is_own(MODEL_CARD):
        files.pop(MODEL_CARD, None)  # Somebody's own model card stays.
    changed = [name for name, file in files.items() if before.files.get(name) != file or not held.is_own(name)]
    others = sorted(held.sizes.keys() - files.keys())
    remove = [name for name in others if name in bundle.shadowed_by or held.is_own(name, thorough=True)]
    write = [*(name for name in changed if name != bundle.config), bundle.config] if changed or remove else []
    return Update(write, remove, before, Published(run_id=bundle.run.run_id, files=files))
