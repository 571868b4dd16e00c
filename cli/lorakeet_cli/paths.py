"""This module resolves the paths in a manifest, which on the command line are relative to the manifest's folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lorakeet import Failure, FineTuneJob
from lorakeet.manifest import parse_job
from lorakeet.uris import split_uri

# Users choose the keys inside these, so one named `uri` is not a path.
_FREE_FORM = ("pod", "helperPods", "chatTemplateArgs")


def with_absolute_paths(job: FineTuneJob, folder: Path) -> FineTuneJob:
    """Returns the job with each plain path in its URIs made absolute."""

    def resolve(node: object) -> None:
        for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
            if key not in _FREE_FORM:
                resolve(child)
        if isinstance(node, dict) and "uri" in node and not split_uri(node["uri"])[0]:
            node["uri"] = os.path.normpath(folder / os.path.expanduser(node["uri"]))  # noqa: PTH111

    document = job.dump(exclude_unset=True)
    resolve(document["spec"])
    return parse_job(document)


@contextmanager
def suggesting_hub(uris: list[str], folder: Path) -> Iterator[None]:
    """Adds the `hf://` form to a failure about one of the URIs as they were written, unless it starts in the folder."""
    try:
        yield
    except Failure as failure:
        failure.suggest_hub(uri for uri in uris if not os.path.lexists(folder / uri.partition("/")[0]))
        raise
