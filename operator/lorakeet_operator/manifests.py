"""Builds the objects that run a FineTuneJob. Pure functions."""

import json
from dataclasses import dataclass
from pathlib import PurePosixPath

from lorakeet.base import Json, as_quantity, digest
from lorakeet.errors import Failure, Reason
from lorakeet.job import GROUP, KIND, VERSION, FineTuneJob, Spec
from lorakeet.memory import Footprint
from lorakeet.reports import EXIT_INTERRUPTED, EXIT_PEER_LOST, TASK_VARIABLE, Stage, Task
from lorakeet.status import Status
from lorakeet.uris import PVC_ROOT, split_uri
from lorakeet_operator.settings import Settings

JOB_LABEL, UID_LABEL, STAGE_LABEL = f"{GROUP}/job", f"{GROUP}/uid", f"{GROUP}/stage"
KEY_ANNOTATION, RUN_ANNOTATION, STEP_ANNOTATION = f"{GROUP}/key", f"{GROUP}/run", f"{GROUP}/from-step"
CONTAINER = "trainer"
USER = 65532
MASTER_PORT = 29500
_MAX_TASK_BYTES = 120_000  # Linux refuses an environment variable over 128 KiB

# The order is part of the protocol: a failed Job's condition names the rule that matched.
FAILURE_RULES = [
    {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
    {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [EXIT_INTERRUPTED, EXIT_PEER_LOST]}},
    {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [0]}},
]
_TRAINING_ONLY = {
    "node_selector",
    "affinity",
    "runtime_class_name",
    "scheduler_name",
    "termination_grace_period_seconds",
}
_EVERY_STAGE = {"service_account_name", "tolerations", "priority_class_name"}


@dataclass(frozen=True)
class Owner:
    job: FineTuneJob
    uid: str
    labels: dict[str, str]

    @property
    def queue_labels(self) -> dict[str, str]:
        """Only these are passed on. With a GitOps tool's tracking labels, it would prune the Jobs as strays."""
        return {key: value for key, value in self.labels.items() if key.startswith("kueue.x-k8s.io/")}


def job_name(name: str, uid: str, stage: str, number: int) -> str:
    """Short enough to be a host name with a pod's index added. The uid keeps a recreated job's apart from the old."""
    return f"{name[:36].replace('.', '-').rstrip('-')}-{stage}-{number}-{digest(uid)[:6]}"


def service_name(owner: Owner) -> str:
    return f"ftj-{digest(owner.uid)[:12]}"


def job_key(owner: Owner, stage: Stage, subject: str) -> str:
    """A Job is replaced when this changes. It leaves out defaults and the operator's settings, so no upgrade does."""
    spec = owner.job.spec
    if stage == "check":
        return digest([subject, spec.dump(include={"pod", "helper_pods"}, exclude_defaults=True)])[:16]
    fields = {"resources", "runtime", "checkpoint", "tracking", "pod", "pause_at_step"}
    return digest([subject, spec.dump(include=fields, exclude_defaults=True), owner.queue_labels])[:16]


def check_paths(spec: Spec) -> None:
    for uri in [*spec.input_uris(), spec.output.uri]:
        if not split_uri(uri)[0] and not uri.startswith("/"):
            fix = "use s3://, pvc://<claim>/<path>, or an absolute path under a mounted volume"
            raise Failure(Reason.INVALID_SPEC, f"{uri} is a relative path, which means nothing in a pod; {fix}")
    if not split_uri(spec.output.uri)[0]:
        lasting = {volume.name for volume in spec.pod.volumes if volume.persistent_volume_claim or volume.csi}
        mounts = [mount.mount_path for mount in spec.pod.volume_mounts if mount.name in lasting]
        if not any(PurePosixPath(spec.output.uri).is_relative_to(mount) for mount in mounts):
            fix = "use s3:// or pvc://<claim>/<path>, or mount a claim there"
            raise Failure(Reason.INVALID_SPEC, f"output.uri {spec.output.uri} would vanish with the pod; {fix}")


def _labels(owner: Owner, stage: Stage) -> dict[str, str]:
    return {JOB_LABEL: owner.job.metadata.name, UID_LABEL: owner.uid, STAGE_LABEL: stage}


def _metadata(owner: Owner, name: str, labels: dict[str, str]) -> Json:
    reference = {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "name": owner.job.metadata.name, "uid": owner.uid}
    return {
        "name": name,
        "namespace": owner.job.metadata.namespace,
        "labels": labels | {"app.kubernetes.io/managed-by": "lorakeet"},
        "ownerReferences": [reference | {"controller": True, "blockOwnerDeletion": True}],
    }


def build_service(owner: Owner) -> Json:
    """Gives the first pod a name that the others can find."""
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": _metadata(owner, service_name(owner), _labels(owner, "train")),
        "spec": {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": _labels(owner, "train")},
    }


def build_job(owner: Owner, stage: Stage, name: str, annotations: Json, status: Status, settings: Settings) -> Json:
    spec, training = owner.job.spec, stage == "train"
    volumes, mounts = _volumes(spec, training)
    image = settings.gpu_image if training and spec.resources.gpus else settings.cpu_image
    container = {
        "name": CONTAINER,
        "image": spec.pod.image or image,
        "imagePullPolicy": spec.pod.image_pull_policy or settings.image_pull_policy,
        "command": ["python", "-m", "lorakeet_trainer.pod", stage],
        "env": _environment(owner, name, status.run_id if training else None),
        "envFrom": spec.pod.env_from,
        "resources": _resources(spec, training, status),
        "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
    }
    security: Json = {"runAsNonRoot": True, "runAsUser": USER, "runAsGroup": USER, "fsGroup": USER}
    security |= {"fsGroupChangePolicy": "OnRootMismatch", "seccompProfile": {"type": "RuntimeDefault"}}
    pod: Json = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,  # the pod may run a model's own code
        "enableServiceLinks": False,
        "securityContext": security | spec.pod.security_context.dump(),
        "imagePullSecrets": settings.image_pull_secrets + spec.pod.image_pull_secrets,
        "containers": [container],
        "volumes": volumes,
    }
    pod |= spec.pod.dump(include=_EVERY_STAGE | _TRAINING_ONLY if training else _EVERY_STAGE)
    if not training:
        pod["nodeSelector"] = spec.helper_pods.node_selector
    template = {"labels": spec.pod.labels | _labels(owner, stage), "annotations": spec.pod.annotations}
    # One Job for each attempt: a Job's own retries wait up to minutes, even after a preemption.
    job: Json = {"backoffLimit": 0, "podFailurePolicy": {"rules": FAILURE_RULES}}
    if training and spec.resources.nodes > 1:
        job |= {"completionMode": "Indexed", "completions": spec.resources.nodes, "parallelism": spec.resources.nodes}
        pod["subdomain"] = service_name(owner)
    labels = _labels(owner, stage) | (owner.queue_labels if training else {})
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": _metadata(owner, name, labels) | {"annotations": annotations},
        "spec": job | {"template": {"metadata": template, "spec": pod}},
    }


def _environment(owner: Owner, name: str, run_id: str | None) -> list[Json]:
    spec = owner.job.spec
    task = Task(job=owner.job, run_id=run_id).dump(exclude_unset=True)
    task["job"]["spec"]["pod"] = spec.pod.dump(include={"termination_grace_period_seconds"})
    # The kubelet would expand $(NAME) in a user's template, and turn $$ into $.
    text = json.dumps(task, ensure_ascii=False).replace("$", "\\u0024")
    if len(text.encode()) > _MAX_TASK_BYTES:
        raise Failure(Reason.INVALID_SPEC, "the spec is over 120 kB; ship a long chat template with the model instead")
    own = {"HOME": "/tmp", "HF_HOME": "/tmp/huggingface", "HF_HUB_DISABLE_TELEMETRY": "1"}
    if run_id:
        first = f"{name}-0.{service_name(owner)}" if spec.resources.nodes > 1 else "127.0.0.1"
        own |= {"MASTER_ADDR": first, "MASTER_PORT": str(MASTER_PORT)}
    given = [variable.dump() for variable in spec.pod.env if variable.name != TASK_VARIABLE]
    defaults = [{"name": key, "value": value} for key, value in own.items() if all(v["name"] != key for v in given)]
    return [*defaults, *given, {"name": TASK_VARIABLE, "value": text}]


def _resources(spec: Spec, training: bool, status: Status) -> Json:
    asked = spec.resources if training else spec.helper_pods
    usual = status.estimate.host_memory if training and status.estimate else "1Gi"
    requests = {"cpu": asked.cpu or ("1" if training else "500m"), "memory": asked.memory or usual}
    limits = {"memory": asked.memory} if asked.memory else {}
    if training and status.ledger and (scratch := _scratch_bytes(spec, status.ledger.footprint)):
        # Or a node with too small a disk would evict the pod during each download.
        requests["ephemeral-storage"] = as_quantity(scratch)
    if training and spec.resources.gpus:
        limits[spec.resources.gpu_resource_name] = str(spec.resources.gpus)
    return {"requests": requests, "limits": limits}


def _scratch_bytes(spec: Spec, footprint: Footprint | None) -> int:
    if not footprint or any(mount.mount_path.rstrip("/") == "/tmp" for mount in spec.pod.volume_mounts):
        return 0
    scheme = split_uri(spec.model.uri)[0]
    elsewhere = scheme in ("", "pvc") or (scheme == "hf" and any(v.name == "HF_HOME" for v in spec.pod.env))
    return (0 if elsewhere else footprint.download) + (footprint.block_weights if spec.runtime.offload == "disk" else 0)


def _volumes(spec: Spec, training: bool) -> tuple[list[Json], list[Json]]:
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
    if training:
        add("lorakeet-shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}})
    # Training reads stored tokens, so it does not tie up the data's claims.
    inputs = [source.uri for source in (spec.model, spec.lora.init_from) if source] if training else spec.input_uris()
    places = [split_uri(uri)[:2] for uri in [spec.output.uri, *inputs]]
    for index, (scheme, claim) in enumerate(places):
        if scheme == "pvc":
            add(
                f"lorakeet-claim-{index}",
                str(PVC_ROOT / claim),
                {"persistentVolumeClaim": {"claimName": claim}},
                index > 0,
            )
    return volumes, mounts
