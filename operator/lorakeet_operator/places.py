"""What a stage's pod needs to reach the job's URIs: volumes, Secrets and room for downloads."""

from pathlib import PurePosixPath

from lorakeet.base import Json
from lorakeet.data import Dataset
from lorakeet.errors import Failure, Reason
from lorakeet.job import Spec
from lorakeet.memory import Footprint
from lorakeet.operating import Output, Publication
from lorakeet.recipe import Pretrained
from lorakeet.reports import Stage
from lorakeet.uris import CACHE_VARIABLE, PVC_ROOT, split_uri

_CACHE = "/mnt/lorakeet/cache"


def _written(spec: Spec, stage: Stage) -> list[Output | Publication]:
    return [spec.output] if stage == "train" else [spec.output, *spec.output.publish]


def _read(spec: Spec, stage: Stage) -> list[Pretrained | Dataset]:
    """Training reads stored tokens, so it gets neither the data's claims nor its Secrets."""
    if stage == "export":
        return [spec.model] if spec.output.merges else []
    return [source for source in spec.inputs() if stage == "check" or isinstance(source, Pretrained)]


def check_paths(spec: Spec, stage: Stage) -> None:
    for place in [*spec.inputs(), *_written(spec, stage)]:
        if not split_uri(place.uri)[0] and not place.uri.startswith("/"):
            fix = "use s3://, pvc://<claim>/<path>, or an absolute path under a mounted volume"
            raise Failure(Reason.INVALID_SPEC, f"{place.uri} is a relative path, which means nothing in a pod; {fix}")
    lasting = {volume.name for volume in spec.pod.volumes if volume.persistent_volume_claim or volume.csi}
    mounts = [mount.mount_path for mount in spec.pod.volume_mounts if mount.name in lasting]
    for place in _written(spec, stage):
        if not split_uri(place.uri)[0] and not any(map(PurePosixPath(place.uri).is_relative_to, mounts)):
            field = "output.uri" if place is spec.output else "output.publish"
            fix = "use s3:// or pvc://<claim>/<path>, or mount a claim there"
            raise Failure(Reason.INVALID_SPEC, f"{field} {place.uri} would vanish with the pod; {fix}")


def secrets(spec: Spec, stage: Stage) -> list[Json]:
    """Entries for `envFrom`."""
    refs = dict.fromkeys(place.secret_ref for place in [*_written(spec, stage), *_read(spec, stage)])
    return [{"prefix": ref.prefix, "secretRef": {"name": ref.name}} for ref in refs if ref]


def _has_own_hub_cache(spec: Spec) -> bool:
    return any(variable.name in ("HF_HOME", "HF_HUB_CACHE") for variable in spec.pod.env)


def cache_variables(spec: Spec) -> dict[str, str]:
    return {CACHE_VARIABLE: f"{_CACHE}/stores"} | (
        {} if _has_own_hub_cache(spec) else {"HF_HUB_CACHE": f"{_CACHE}/hub"}
    )


def scratch_bytes(spec: Spec, footprint: Footprint | None, cache_claim: str) -> int:
    if not footprint or any(mount.mount_path.rstrip("/") == "/tmp" for mount in spec.pod.volume_mounts):
        return 0
    scheme = split_uri(spec.model.uri)[0]
    elsewhere = cache_claim or scheme in ("", "pvc") or (scheme == "hf" and _has_own_hub_cache(spec))
    return (0 if elsewhere else footprint.download) + (footprint.block_weights if spec.runtime.offload == "disk" else 0)


def volumes_and_mounts(spec: Spec, stage: Stage, cache_claim: str) -> tuple[list[Json], list[Json]]:
    volumes, mounts = [volume.dump() for volume in spec.pod.volumes], [mount.dump() for mount in spec.pod.volume_mounts]

    def add(name: str, path: str, source: Json, read_only: bool = False) -> None:
        if all(mount["mountPath"].rstrip("/") != path for mount in mounts):
            # A claim that two volumes of one pod name never mounts.
            claim = source.get("persistentVolumeClaim", {}).get("claimName")
            same = [
                v["name"] for v in volumes if claim and v.get("persistentVolumeClaim", {}).get("claimName") == claim
            ]
            volumes.extend([] if same else [{"name": name} | source])
            mounts.append({"name": same[0] if same else name, "mountPath": path, "readOnly": read_only})

    add("lorakeet-scratch", "/tmp", {"emptyDir": {}})
    if stage == "train":
        add("lorakeet-shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}})
    if cache_claim:
        add("lorakeet-cache", _CACHE, {"persistentVolumeClaim": {"claimName": cache_claim}})
    written = _written(spec, stage)
    for index, place in enumerate([*written, *_read(spec, stage)]):
        scheme, claim, _ = split_uri(place.uri)
        if scheme == "pvc":
            source = {"persistentVolumeClaim": {"claimName": claim}}
            add(f"lorakeet-claim-{index}", str(PVC_ROOT / claim), source, read_only=index >= len(written))
    return volumes, mounts
