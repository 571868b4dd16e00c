"""This target is a tag in an OCI registry. It gets an ordinary image, since a container runtime mounts no other kind.

The image has no time in it and is not compressed, so the same files give the same digest on any machine.
"""

import math
import tarfile
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import PurePosixPath

from lorakeet.base import Json, digest
from lorakeet.errors import Failure, Reason
from lorakeet.output import Publication
from lorakeet.uris import split_image
from lorakeet_trainer.export.bundle import Bundle
from lorakeet_trainer.export.targets.record import Published, version_differs
from lorakeet_trainer.storage.registry import Blob, Repository, Tagged, canonical, digest_of
from lorakeet_trainer.storage.run_folder import Result
from lorakeet_trainer.storage.store import LONG_PATIENCE

RUN_ID = "dev.lorakeet.run-id"
_FILES = "dev.lorakeet.files"
LARGE_BYTES = 64 * 2**20  # A file of this size gets a layer of its own, which a retry need not send again.
MOST_LAYERS = 100  # Docker mounts no more than 125.


def _repository(target: Publication, patience: timedelta = LONG_PATIENCE) -> Repository:
    return Repository(target.uri, patience, target.secret_ref, target.plain_http)


def _tag(target: Publication) -> str:
    return split_image(target.uri)[2] or "latest"


def check(target: Publication, patience: timedelta) -> None:
    """Raises a Failure unless the job may push to the repository, and may move the tag."""
    repository = _repository(target, patience)
    repository.check_push()
    if not target.versioned:
        _refuse_foreign(target, repository.tagged(_tag(target)))


def _refuse_foreign(target: Publication, held: Tagged | None) -> None:
    if held and RUN_ID not in held.annotations and not target.overwrite:
        fix = "publish to another tag, or set `overwrite: true` on that entry of output.publish"
        raise Failure(Reason.OUTPUT_NOT_WRITABLE, f"{target.uri} is an image that Lorakeet did not push; {fix}")


def held_run(target: Publication) -> str | None:
    held = _repository(target).tagged(_tag(target))
    return held.annotations.get(RUN_ID) if held else None


def publish(bundle: Bundle, result: Result, target: Publication, tell: Callable[[str], None]) -> str:
    """Pushes the layers that the registry lacks, and then moves the tag. Returns the digest that the tag names."""
    repository = _repository(target)
    root = PurePosixPath(target.path.strip("/"))
    annotations = {
        RUN_ID: result.run_id,
        "dev.lorakeet.content": target.content,
        "dev.lorakeet.base-model": result.spec["model"]["uri"].removeprefix("hf://"),
        _FILES: digest([str(root), Published(files=bundle.served_files).dump()["files"]]),
    }
    if commit := result.inputs.get("modelCommit"):
        annotations["dev.lorakeet.base-revision"] = commit
    if version := _version(target, repository.tagged(_tag(target)), annotations):
        return version

    layers = []
    groups = layer_groups({name: file.size for name, file in bundle.files.items()})
    for number, names in enumerate(groups, start=1):
        tell(f"pushing layer {number} of {len(groups)} to {target.uri}")
        layers.append(_push(repository, "application/vnd.oci.image.layer.v1.tar", _layer(bundle, root, names)))
    settings = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Labels": annotations},
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"] for layer in layers]},
    }
    config = canonical(settings)
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": _push(repository, "application/vnd.oci.image.config.v1+json", Blob(len(config), lambda: [config])),
        "layers": layers,
        "annotations": annotations,
    }
    pushed = digest_of([canonical(manifest)])
    # The layers took a while, so the tag is read again. A registry with immutable tags refuses even the same manifest.
    held = repository.tagged(_tag(target))
    if version := _version(target, held, annotations):
        return version
    if not held or held.digest != pushed:
        repository.push_manifest(_tag(target), manifest)
    return pushed


def _version(target: Publication, held: Tagged | None, annotations: dict[str, str]) -> str | None:
    """Returns the digest of the version that is there already, if one is. It refuses a tag that may not be moved."""
    _refuse_foreign(target, held)
    if not (target.versioned and held and RUN_ID in held.annotations):
        return None
    if held.annotations.get(_FILES) != annotations[_FILES]:
        raise version_differs(target.uri)
    return held.digest


def _push(repository: Repository, media_type: str, blob: Blob) -> Json:
    name = digest_of(blob)
    repository.push_blob(name, blob)
    return {"mediaType": media_type, "digest": name, "size": blob.size}


def layer_groups(sizes: dict[str, int]) -> list[list[str]]:
    """Returns the names in each layer. The large files come first, and share layers only if there are very many."""
    large = sorted(name for name, size in sizes.items() if size >= LARGE_BYTES)
    share = math.ceil(len(large) / (MOST_LAYERS - 1)) or 1
    groups = [large[at : at + share] for at in range(0, len(large), share)]
    return [group for group in (*groups, sorted(sizes.keys() - set(large))) if group]


def _layer(bundle: Bundle, root: PurePosixPath, names: list[str]) -> Blob:
    """Returns a tar archive of these files, which anyone may read. It is made as it is read, and never stored."""
    folders = sorted({str(folder) for name in names for folder in (root / name).parents} - {"."})
    opening = b"".join(_header(folder, None) for folder in folders)
    sizes = {name: bundle.files[name].size for name in names}
    headers = {name: _header(str(root / name), size) for name, size in sizes.items()}
    paddings = {name: bytes(-size % tarfile.BLOCKSIZE) for name, size in sizes.items()}
    closing = bytes(2 * tarfile.BLOCKSIZE)

    def chunks() -> Iterator[bytes]:
        yield opening
        for name in names:
            yield headers[name]
            yield from bundle.chunks(name)
            yield paddings[name]
        yield closing

    files = sum(len(headers[name]) + sizes[name] + len(paddings[name]) for name in names)
    return Blob(len(opening) + files + len(closing), chunks)


def _header(path: str, size: int | None) -> bytes:
    """Returns the header of a file, or with no size that of a folder."""
    entry = tarfile.TarInfo(path)
    entry.type = tarfile.DIRTYPE if size is None else tarfile.REGTYPE
    entry.mode = 0o755 if size is None else 0o644
    entry.size = size or 0
    return entry.tobuf(tarfile.PAX_FORMAT, "utf-8")
