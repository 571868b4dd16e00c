"""A target is a stable location under `output.publish`. Its URI's scheme picks the module that writes to it."""

import os
from pathlib import Path
from typing import Protocol

from lorakeet.errors import Failure, Reason
from lorakeet.job import Spec
from lorakeet.operating import Publication
from lorakeet.uris import split_uri
from lorakeet_trainer.export.bundle import Bundle
from lorakeet_trainer.export.targets import folder, hub


class _Kind(Protocol):
    """Each kind of target is a module with these functions."""

    def check(self, target: Publication, write: bool) -> None: ...

    def publish(self, bundle: Bundle, target: Publication, scratch: Path) -> None: ...


def _kind_of(target: Publication) -> _Kind:
    if split_uri(target.uri)[0] == "hf":
        return hub
    return folder


def check_targets(spec: Spec, write: bool) -> None:
    """Raises a Failure for a target that cannot be published to. Without `write`, it leaves no trace in any."""
    for target in spec.output.publish:
        if os.path.normpath(target.uri) == os.path.normpath(spec.model.uri):
            raise Failure(Reason.INVALID_SPEC, f"output.publish names the base model {target.uri}; publish elsewhere")
        _kind_of(target).check(target, write)


def publish(bundle: Bundle, target: Publication, scratch: Path) -> None:
    """Copies a bundle to a target, and removes what an earlier copy left there."""
    _kind_of(target).publish(bundle, target, scratch)
