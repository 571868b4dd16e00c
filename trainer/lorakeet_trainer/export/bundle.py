"""This module defines the bundle, which is all that a target knows of a format."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lorakeet.errors import Failure, Reason
from lorakeet.uris import join_uri
from lorakeet_trainer.storage.run_folder import File, RunFolder
from lorakeet_trainer.storage.store import file_digest

ADAPTER_CONFIG = "adapter_config.json"
MODEL_CONFIG = "config.json"
MODELFILE = "Modelfile"
MODEL_CARD = "README.md"


@dataclass(frozen=True)
class Bundle:
    """A bundle is the files of one format, in a folder of the run."""

    run: RunFolder
    folder: str
    files: dict[str, File]
    config: str
    """Loaders take a folder only if it has this file, so a target writes it last."""
    shadowed_by: tuple[str, ...] = ()
    """Loaders would take one of these files instead of the bundle, if it lay beside it."""

    @contextmanager
    def fetched(self, name: str, scratch: Path) -> Iterator[Path]:
        """Lends a local copy of one file, whose digest has been checked. It removes `scratch` afterwards."""
        store = self.run.store
        try:
            path = store.fetch(f"{self.folder}/{name}", scratch)
            if file_digest(path) != self.files[name].sha256:
                fix = "restore it, or delete its folder and run the job again"
                uri = join_uri(store.uri, self.folder, name)
                raise Failure(Reason.OUTPUT_NOT_WRITABLE, f"{uri} has changed since it was written; {fix}")
            yield path
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
