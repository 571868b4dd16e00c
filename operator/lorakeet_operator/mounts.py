"""This module gives a pod what it needs to reach the job's URIs: volumes, Secrets and room for downloads."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from lorakeet.base import Json, quantity_value
from lorakeet.data import Dataset
from lorakeet.errors import Failure, Reason
from lorakeet.job import Spec
from lorakeet.memory import Footprint
from lorakeet.output import Output, Publication
from lorakeet.recipe import Pretrained
from lorakeet.scoring import Judge
from lorakeet.sizing import disk_bytes
from lorakeet.uris import CACHE_LIMIT_VARIABLE, CACHE_VARIABLE, PVC_ROOT, hub_hint, image_hint, split_uri, without_query

_CACHE = "/mnt/lorakeet/cache"


@dataclass(frozen=True)
class Access:
    """This class lists the storage locations and the judges that one stage's pods use."""

    writes: Sequence[Output | Publication]
    reads: Sequence[Pretrained | Dataset]
    asks: Sequence[Judge] = ()

    @property
    def locations(self) -> list[Output | Publication | Pretrained | Dataset]:
        return [*self.writes, *self.reads]


def check_paths(spec: Spec, access: Access) -> None:
    """Refuses paths that a pod cannot find, and outputs that would not outlast it."""
    for uri in [*spec.input_uris(), *(target.uri for target in access.writes)]:
        if not split_uri(uri)[0] and not uri.startswith("/"):
            fix = "use s3://, pvc://<claim>/<path>, or an absolute path under a mounted volume"
            fix += "" if uri == spec.output.uri else hub_hint(uri) or image_hint(uri)
            cause = f"{without_query(uri)} is a relative path, which means nothing in a pod"
            raise Failure(Reason.INVALID_SPEC, f"{cause}; {fix}")
    lasting = {volume.name for volume in spec.pod.volumes if volume.persistent_volume_claim or volume.csi}
    mounts = [mount.mount_path for mount in spec.pod.volume_mounts if mount.name in lasting]
    for target in access.writes:
        if not split_uri(target.uri)[0] and not any(map(PurePosixPath(target.uri).is_relative_to, mounts)):
            field = "output.uri" if isinstance(target, Output) else "output.publish"
            fix = "use s3:// or pvc://<claim>/<path>, or mount a claim there"
            raise Failure(Reason.INVALID_SPEC, f"{field} {target.uri} would vanish with the pod; {fix}")


def secrets(access: Access) -> list[Json]:
    """Returns an `envFrom` entry for each Secret that the locations and the judges name."""
    refs = dict.fromkeys(location.secret_ref for location in (*access.locations, *access.asks))
    return [{"prefix": ref.prefix, "secretRef": {"name": ref.name}} for ref in refs if ref]


def _has_own_hub_cache(spec: Spec) -> bool:
    return any(variable.name in ("HF_HOME", "HF_HUB_CACHE") for variable in spec.pod.env)


def cache_variables(spec: Spec, max_size: str | None) -> dict[str, str]:
    """Returns the environment variables that send downloads to the cluster's model cache."""
    hub = {} if _has_own_hub_cache(spec) else {"HF_HUB_CACHE": f"{_CACHE}/hub"}
    limit = {CACHE_LIMIT_VARIABLE: str(int(quantity_value(max_size)))} if max_size else {}
    return {CACHE_VARIABLE: f"{_CACHE}/stores"} | hub | limit


def scratch_bytes(spec: Spec, footprint: Footprint | None, cache_claim: str) -> int:
    """Returns how much of the node's own disk a training pod fills."""
    if not footprint or any(mount.mount_path.rstrip("/") == "/tmp" for mount in spec.pod.volume_mounts):
        return 0
    scheme = split_uri(spec.model.uri)[0]
    elsewhere = cache_claim or scheme in ("", "pvc") or (scheme == "hf" and _has_own_hub_cache(spec))
    # The images lie with the tokens in the output, and are read in place where that is mounted.
    copied = None if split_uri(spec.output.uri)[0] in ("", "pvc") else footprint.image_files
    images = (copied or 0) + (footprint.image_cache or 0)
    return (0 if elsewhere else footprint.download) + int(disk_bytes(spec, footprint)) + images


def _claim_name(volume: Json) -> str | None:
    return volume.get("persistentVolumeClaim", {}).get("claimName")


def volumes_and_mounts(
    spec: Spec, access: Access, cache_claim: str, shared_memory: bool
) -> tuple[list[Json], list[Json]]:
    """Returns a pod's volumes and its container's mounts. The user's own mount at a path replaces the usual one."""
    volumes = [volume.dump() for volume in spec.pod.volumes]
    mounts = [mount.dump() for mount in spec.pod.volume_mounts]

    def add(name: str, path: str, source: Json, read_only: bool = False) -> None:
        if any(mount["mountPath"].rstrip("/") == path for mount in mounts):
            return
        # A claim is never mounted when two volumes of one pod name it, so the first volume is used again.
        claim = _claim_name(source)
        existing = next((volume["name"] for volume in volumes if claim and _claim_name(volume) == claim), None)
        if not existing:
            volumes.append({"name": name} | source)
        mounts.append({"name": existing or name, "mountPath": path, "readOnly": read_only})

    add("lorakeet-scratch", "/tmp", {"emptyDir": {}})
    if shared_memory:
        add("lorakeet-shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}})
    if cache_claim:
        add("lorakeet-cache", _CACHE, {"persistentVolumeClaim": {"claimName": cache_claim}})
    for index, location in enumerate(access.locations):
        scheme, claim, _ = split_uri(location.uri)
        if scheme == "pvc":
            source = {"persistentVolumeClaim": {"claimName": claim}}
            add(f"lorakeet-claim-{index}", str(PVC_ROOT / claim), source, read_only=index >= len(access.writes))
    return volumes, mounts
