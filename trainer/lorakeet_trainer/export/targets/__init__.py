"""A target is a stable location under `output.publish`. Its URI's scheme picks the module that writes to it."""

import itertools
from collections.abc import Callable
from datetime import timedelta
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Protocol

from lorakeet.errors import Failure, Reason
from lorakeet.job import Spec
from lorakeet.output import Publication
from lorakeet.uris import split_uri
from lorakeet_trainer.export.bundle import Bundle
from lorakeet_trainer.export.targets import folder, hub, image
from lorakeet_trainer.export.targets.inputs import location, refuse_input_files, refuse_input_folders, same_place
from lorakeet_trainer.export.targets.record import Holdings, Planner, Update, plan_update
from lorakeet_trainer.storage.run_folder import Result


class _Kind(Protocol):
    """Each kind of target that holds files by their names is a module with these functions. An image is one whole."""

    def check(self, target: Publication, write: bool) -> str | None: ...

    def holdings(self, target: Publication, scratch: Path) -> Holdings: ...

    def publish(
        self, bundle: Bundle, target: Publication, plan: Planner, tell: Callable[[str], None], scratch: Path
    ) -> None: ...


def _kind_of(target: Publication) -> _Kind:
    if split_uri(target.uri)[0] == "hf":
        return hub
    return folder


def _for_run(target: Publication, run_id: str) -> Publication:
    return target.model_copy(update={"uri": target.uri_for(run_id)})


def check_targets(spec: Spec, write: bool, patience: timedelta) -> list[str]:
    """Raises a Failure for a target that cannot be published to, and returns warnings about the stores.

    Without `write`, it leaves no trace in any. `patience` is for the outage of a registry.
    """
    for one, other in itertools.combinations(spec.output.publish, 2):
        differ = (one.content, one.path) != (other.content, other.path) and one.versioned == other.versioned
        if differ and one.secret_ref == other.secret_ref and same_place(one.uri, other.uri):
            message = f"output.publish names one place twice, as {one.uri} and {other.uri}; give each entry its own"
            raise Failure(Reason.INVALID_SPEC, message)
    warnings = []
    for target in spec.output.publish:
        if target.is_image:
            image.check(target, patience)
            continue
        if not target.versioned:
            refuse_input_folders(spec, target.uri)
        elif same_place(target.uri, spec.output.uri):
            message = f"a version under {target.uri} would be the run's own folder; publish elsewhere than output.uri"
            raise Failure(Reason.INVALID_SPEC, message)
        if warning := _kind_of(target).check(target, write):
            warnings.append(warning)
    return warnings


def check_replaceable(spec: Spec, target: Publication, patterns: list[str], scratch: Path) -> None:
    """Raises a Failure if the target holds a file that matches one of the patterns, and may not be replaced."""
    held = _kind_of(target).holdings(target, scratch)
    names = [name for name in held.sizes if any(fnmatchcase(name, pattern) for pattern in patterns)]
    refuse_input_files(spec, held, names)
    if not target.overwrite:
        held.refuse_foreign(names)


def refuse_run_folder(spec: Spec, run_uri: str) -> None:
    """Raises a Failure for a target that is one of the folders which the run is published from."""
    parts = ["adapter", "merged", *(["gguf"] if spec.output.gguf_quantization else [])]
    for target, part in itertools.product(spec.output.publish, parts):
        if location(target.uri) == location(f"{run_uri}/{part}"):
            raise Failure(Reason.INVALID_SPEC, f"output.publish names the run's own {target.uri}; publish elsewhere")


def is_published(target: Publication, run_id: str, scratch: Path) -> bool:
    """Says whether the target holds this run now."""
    own = _for_run(target, run_id)
    if target.is_image:
        return image.held_run(own) == run_id
    return _kind_of(own).holdings(own, scratch).record.run_id == run_id


def warn_of_versions(spec: Spec, run_id: str, notify: Callable[[str, str], None], scratch: Path) -> None:
    """Warns of each version that has been published of a run that is about to be trained again."""
    for target in spec.output.publish:
        if target.versioned and is_published(target, run_id, scratch):
            cause = f"{target.uri_for(run_id)} exists, and the run is to be trained again"
            fix = "delete that version, or change training.seed"
            notify("VersionExists", f"{cause}, so the export fails unless the weights come out equal; {fix}")


def publish(
    spec: Spec, bundle: Bundle, result: Result, target: Publication, tell: Callable[[str], None], scratch: Path
) -> str | None:
    """Copies a bundle to a target, and removes what an earlier copy left there. Returns an image's digest."""
    target = _for_run(target, result.run_id)
    tell(f"publishing to {target.uri}")
    if target.is_image:
        return image.publish(bundle, result, target, tell)

    def plan(held: Holdings) -> Update | None:
        update = plan_update(bundle, held)
        refuse_input_files(spec, held, update.write + update.remove)
        if not target.overwrite:
            held.refuse_foreign(update.write + update.remove, thorough=True)
        return update if update.write or update.after != update.before else None

    _kind_of(target).publish(bundle, target, plan, tell, scratch)
    return None
