"""Builds the objects that run a FineTuneJob. Pure functions."""

import json
from dataclasses import dataclass

from lorakeet.base import Json, as_quantity, digest
from lorakeet.errors import Failure, Reason
from lorakeet.job import GROUP, KIND, VERSION, FineTuneJob, Spec
from lorakeet.memory import MERGED_SHARD_BYTES
from lorakeet.reports import EXIT_INTERRUPTED, EXIT_PEER_LOST, TASK_VARIABLE, Stage, Task
from lorakeet.status import Status
from lorakeet_operator import places
from lorakeet_operator.defaults import with_defaults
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
    # Counted, which also ends a Job that has no retries. FailJob would end one that a queue has only suspended.
    {"action": "Count", "onExitCodes": {"operator": "In", "values": [EXIT_INTERRUPTED, EXIT_PEER_LOST]}},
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
    if stage == "train":
        fields = {"resources", "runtime", "checkpoint", "tracking", "pod", "pause_at_step"}
        parts = [spec.dump(include=fields, exclude_defaults=True), owner.queue_labels]
    else:
        parts = [spec.dump(include={"pod", "helper_pods"}, exclude_defaults=True)]
        parts += filter(None, [spec.output.dump(include={"merge", "publish"}, exclude_defaults=True)])
    return digest([subject, *parts, *places.secrets(spec, stage)])[:16]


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
    spec, training = with_defaults(owner.job.spec, settings.job_defaults), stage == "train"
    volumes, mounts = places.volumes_and_mounts(spec, stage, settings.model_cache_claim)
    image = settings.gpu_image if training and spec.resources.gpus else settings.cpu_image
    container = {
        "name": CONTAINER,
        "image": spec.pod.image or image,
        "imagePullPolicy": spec.pod.image_pull_policy or settings.image_pull_policy,
        "command": ["python", "-m", "lorakeet_trainer.pod", stage],
        "env": _environment(owner, spec, stage, name, status, settings),
        "envFrom": spec.pod.env_from + places.secrets(spec, stage),
        "resources": _resources(spec, stage, status, settings),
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


def _environment(owner: Owner, spec: Spec, stage: Stage, name: str, status: Status, settings: Settings) -> list[Json]:
    task = Task(job=owner.job, run_id=None if stage == "check" else status.run_id).dump(exclude_unset=True)
    task["job"]["spec"]["pod"] = spec.pod.dump(include={"termination_grace_period_seconds"})
    # The kubelet would expand $(NAME) in a user's template, and turn $$ into $.
    text = json.dumps(task, ensure_ascii=False).replace("$", "\\u0024")
    if len(text.encode()) > _MAX_TASK_BYTES:
        raise Failure(Reason.INVALID_SPEC, "the spec is over 120 kB; ship a long chat template with the model instead")
    own = {"HOME": "/tmp", "HF_HOME": "/tmp/huggingface", "HF_HUB_DISABLE_TELEMETRY": "1"}
    if settings.model_cache_claim:
        own |= places.cache_variables(spec)
    if stage == "train":
        first = f"{name}-0.{service_name(owner)}" if spec.resources.nodes > 1 else "127.0.0.1"
        own |= {"MASTER_ADDR": first, "MASTER_PORT": str(MASTER_PORT)}
    given = [variable.dump() for variable in spec.pod.env if variable.name != TASK_VARIABLE]
    defaults = [{"name": key, "value": value} for key, value in own.items() if all(v["name"] != key for v in given)]
    return [*defaults, *given, {"name": TASK_VARIABLE, "value": text}]


def _resources(spec: Spec, stage: Stage, status: Status, settings: Settings) -> Json:
    training, footprint = stage == "train", status.ledger.footprint if status.ledger else None
    asked = spec.resources if training else spec.helper_pods
    usual = status.estimate.host_memory if training and status.estimate else "1Gi"
    if stage == "export" and spec.output.merges and footprint:
        # A shard, the tensor that comes after it, and the adapter.
        usual = as_quantity(2**30 + min(2 * footprint.download, 2.5 * MERGED_SHARD_BYTES))
    requests = {"cpu": asked.cpu or ("1" if training else "500m"), "memory": asked.memory or usual}
    limits = {"memory": asked.memory} if asked.memory else {}
    if training and (scratch := places.scratch_bytes(spec, footprint, settings.model_cache_claim)):
        # Or a node with too small a disk would evict the pod during each download.
        requests["ephemeral-storage"] = as_quantity(scratch)
    if training and spec.resources.gpus:
        limits[spec.resources.gpu_resource_name] = str(spec.resources.gpus)
    return {"requests": requests, "limits": limits}
