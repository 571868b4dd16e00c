"""A target is a stable location under `output.publish`. Its URI's scheme picks the module that writes to it."""

import itertools
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Protocol

from lorakeet.errors import Failure, Reason
from lorakeet.job import Spec
from lorakeet.output import Publication
from lorakeet.uris import split_uri
from lorakeet_trainer.export.bundle import Bundle
from lorakeet_trainer.export.targets import folder, hub
from lorakeet_trainer.export.targets.inputs import location, refuse_input_files, refuse_input_folders, same_place
from lorakeet_trainer.export.targets.record import Holdings, Update, plan_update


class _Kind(Protocol):
    """Each kind of target is a module with these functions."""

    def check(self, target: Publication, write: bool) -> None: ...

    def holdings(self, target: Publication, scratch: Path) -> Holdings: ...

    def publish(self, bundle: Bundle, target: Publication, update: Update, scratch: Path) -> None: ...


def _kind_of(target: Publication) -> _Kind:
    if split_uri(target.uri)[0] == "hf":
        return hub
    return folder


def check_targets(spec: Spec, write: bool) -> None:
    """Raises a Failure for a target that cannot be published to. Without `write`, it leaves no trace in any."""
    for one, other in itertools.combinations(spec.output.publish, 2):
        if one.content != other.content and one.secret_ref == other.secret_ref and same_place(one.uri, other.uri):
            message = f"output.publish names one place twice, as {one.uri} and {other.uri}; give each entry its own"
            raise Failure(Reason.INVALID_SPEC, message)
    for target in spec.output.publish:
        refuse_input_folders(spec, target.uri)
        _kind_of(target).check(target, write)


def check_replaceable(spec: Spec, target: Publication, patterns: list[str], scratch: Path) -> None:
    """Raises a Failure if the target holds a file that matches one of the patterns, and may not be replaced."""
    held = _kind_of(target).holdings(target, scratch)
    names = [name for name in held.sizes if any(fnmatchcase(name, pattern) for pattern in patterns)]
    refuse_input_files(spec, held, names)
    if not target.overwrite:
        held.refuse_foreign(names)


def refuse_run_folder(spec: Spec, run_uri: str) -> None:
    """Raises a Failure for a target that is one of the folders which the run is published from."""
    for target, part in itertools.product(spec.output.publish, ("adapter", "merged")):
        if location(target.uri) == location(f"{run_uri}/{part}"):
            raise Failure(Reason.INVALID_SPEC, f"output.publish names the run's own {target.uri}; publish elsewhere")


def publish(spec: Spec, bundle: Bundle, target: Publication, scratch: Path) -> None:
    """Copies a bundle to a target, and removes what an earlier copy left there."""
    kind = _kind_of(target)
    held = kind.holdings(target, scratch)
    update = plan_update(bundle, held)
    refuse_input_files(spec, held, update.write + update.remove)
    if not target.overwrite:
        held.refuse_foreign(update.write + update.remove, thorough=True)
    if update.write or update.after != update.before:
        kind.publish(bundle, target, update, scratch)
