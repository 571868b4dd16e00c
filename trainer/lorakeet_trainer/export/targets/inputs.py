"""This module keeps a target from replacing what the job reads, under whatever name or link it is reached."""

import os
from fnmatch import fnmatchcase
from pathlib import Path

from lorakeet.data import Dataset
from lorakeet.errors import Failure, Reason
from lorakeet.job import Spec
from lorakeet.recipe import Pretrained
from lorakeet.uris import PVC_ROOT, join_uri, split_image, split_uri
from lorakeet_trainer.export.targets.record import Holdings
from lorakeet_trainer.storage.source import NAMED_TEMPLATES


def location(uri: str) -> str:
    """Returns one spelling of a place: a real path with no links in it, or a normal form of a remote URI."""
    scheme, bucket, path = split_uri(uri)
    if scheme in ("", "pvc"):
        return os.path.realpath(Path(PVC_ROOT, bucket, path.lstrip("/")) if scheme else path)
    if scheme == "oci":
        registry, repository, tag = split_image(uri)
        return f"oci://{registry.lower()}/{repository}:{tag or 'latest'}"
    remote = f"{scheme}://{os.path.normpath(f'{bucket}/{path}')}"
    return remote.lower() if scheme == "hf" else remote  # The Hub's names ignore case.


def same_place(one: str, other: str) -> bool:
    """Says whether two URIs name the same file or folder, which may be mounted twice."""
    places = location(one), location(other)
    return places[0] == places[1] or (all(map(os.path.exists, places)) and Path(places[0]).samefile(places[1]))


def replaces(uri: str, source: Pretrained | None) -> bool:
    """Says whether publishing to a URI changes what a source reads. On the Hub, it changes only the main branch."""
    return bool(source and source.revision in (None, "main") and same_place(uri, source.uri))


def refuse_input_folders(spec: Spec, uri: str) -> None:
    """Raises a Failure if a target is the folder of the base model or of the template."""
    if same_place(uri, spec.model.uri):
        raise Failure(Reason.INVALID_SPEC, f"output.publish names the base model {uri}; publish elsewhere")
    if replaces(uri, spec.tokenizer.chat_template_from):
        problem = f"output.publish names {uri}, and would replace what tokenizer.chatTemplateFrom reads"
        raise Failure(Reason.INVALID_SPEC, f"{problem}; publish elsewhere, or take the template from a copy")


def refuse_input_files(spec: Spec, held: Holdings, names: list[str]) -> None:
    """Raises a Failure if any of these files of a target is also a file of one of the job's inputs.

    A job may continue from the adapter that it published, since the earlier run's folder still has that adapter.
    """
    if replaces(held.uri, spec.lora.init_from) and any(n in held.sizes and not held.is_own(n) for n in names):
        problem = f"output.publish names {held.uri}, and would replace the adapter that lora.initFrom reads"
        raise Failure(Reason.INVALID_SPEC, f"{problem}; publish elsewhere, or point lora.initFrom at a copy")
    if split_uri(held.uri)[0] == "hf":
        return  # A repository has no links, and data sets are repositories of another kind.
    present = {name: location(join_uri(held.uri, name)) for name in sorted(names) if name in held.sizes}
    for source in spec.inputs():
        place = location(source.uri)
        files = {place, *_files_in(Path(place)), *_files_in(Path(place, NAMED_TEMPLATES))}
        for name, file in present.items():
            is_read = file in files and not (source is spec.lora.init_from and held.is_own(name))
            if isinstance(source, Dataset) and file != place:
                # A data set may be read at any depth, but what Lorakeet has published there is not data.
                is_inside = is_read or file.startswith(f"{place}/") or fnmatchcase(file, place)
                is_read = is_inside and not held.is_own(name)
            if is_read:
                problem = f"publishing to {held.uri} would replace {name}, which is a file of the input {source.uri}"
                raise Failure(Reason.INVALID_SPEC, f"{problem}; publish elsewhere")


def _files_in(folder: Path) -> list[str]:
    """Returns where the entries of a local folder really are."""
    return [os.path.realpath(path) for path in folder.glob("*")] if folder.is_absolute() else []
