"""This module keeps the record of what Lorakeet has written to a target, and works out what must change there."""

from dataclasses import dataclass

from pydantic import Field

from lorakeet.errors import Failure, Reason
from lorakeet.uris import join_uri
from lorakeet_trainer.export.bundle import Bundle
from lorakeet_trainer.storage.run_folder import File, Stored

RECORD = "lorakeet-published.json"


class Published(Stored):
    """This record says which of a target's files are Lorakeet's."""

    run_id: str = ""
    files: dict[str, File] = Field(default={})
    unsettled: list[str] = Field(default=[])
    """These files are being written or removed."""


@dataclass(frozen=True)
class Update:
    """An update takes a target from its present files to a bundle's."""

    write: list[str]
    """The bundle's configuration comes last. The list is empty only if no file changes."""
    remove: list[str]
    before: Published
    after: Published


def plan_update(bundle: Bundle, uri: str, record: bytes | None, sizes: dict[str, int]) -> Update:
    """Returns the update for a target that holds this record, and files of these sizes."""
    before = Published.parse(record, join_uri(uri, RECORD)) or Published()
    own = {*before.files, *before.unsettled} & sizes.keys()
    foreign = sizes.keys() - own - bundle.files.keys()
    if shadows := foreign.intersection(bundle.shadowed_by):
        problem = f"{uri} holds a {min(shadows)} that Lorakeet did not write, and loaders would take that instead"
        raise Failure(Reason.OUTPUT_NOT_WRITABLE, f"{problem}; remove it, or publish elsewhere")
    changed = [
        name
        for name, file in bundle.files.items()
        if (before.files.get(name) != file or sizes.get(name) != file.size)
        and (name != "README.md" or name in own or name not in sizes)  # Somebody's own model card stays.
    ]
    remove = sorted(own - bundle.files.keys())
    write = [*(name for name in changed if name != bundle.config), bundle.config] if changed or remove else []
    files = {name: file for name, file in bundle.files.items() if name in write or name in before.files}
    return Update(write, remove, before, Published(run_id=bundle.run.run_id, files=files))
