"""These pure functions compute the requests and limits of each stage's container."""

from lorakeet.base import Json, as_quantity, quantity_value
from lorakeet.job import Spec
from lorakeet.memory import MERGED_SHARD_BYTES
from lorakeet.operating import HelperPods, Resources
from lorakeet_operator import mounts
from lorakeet_operator.names import QUEUE_LABEL
from lorakeet_operator.owner import Owner
from lorakeet_operator.settings import Settings

_OVERCOMMITTABLE = ("cpu", "memory", "ephemeral-storage")


def laid_over(computed: dict[str, str], asked: Resources | HelperPods, devices: dict[str, str] | None = None) -> Json:
    """Returns the computed requests and the devices under what the user asks for. Nothing computed has a limit."""
    stated = {name: amount for name, amount in (("cpu", asked.cpu), ("memory", asked.memory)) if amount}
    # Kubernetes refuses a request for a device or for huge pages unless it has an equal limit.
    whole = {name: amount for name, amount in asked.requests.items() if name not in _OVERCOMMITTABLE}
    limits = _present((devices or {}) | ({"memory": asked.memory} if asked.memory else {}) | whole | asked.limits)
    lowered = {name: min(amount, limits.get(name, amount), key=quantity_value) for name, amount in computed.items()}
    requests = lowered | stated | asked.requests
    # A limit with no request is also the request, so a zero must then stay.
    return {"requests": _present(requests) | {k: v for k, v in requests.items() if k in limits}, "limits": limits}


def _present(amounts: dict[str, str]) -> dict[str, str]:
    return {name: amount for name, amount in amounts.items() if quantity_value(amount)}


def allowance(asked: Resources) -> dict[str, str]:
    """Returns the `cpu` and `memory` that the trainer plans with, where requests or limits state them."""
    cpu = _present(asked.requests).get("cpu") or asked.cpu or _present(asked.limits).get("cpu")
    memory = _present(asked.limits).get("memory")
    return {name: amount for name, amount in (("cpu", cpu), ("memory", memory)) if amount}


def for_check(spec: Spec, _owner: Owner, _settings: Settings) -> Json:
    return laid_over({"cpu": "500m", "memory": "1Gi"}, spec.helper_pods)


def for_export(spec: Spec, owner: Owner, settings: Settings) -> Json:
    footprint = owner.ledger.footprint
    if not (spec.output.reads_base and footprint):
        return for_check(spec, owner, settings)
    needs = []
    if spec.output.merges:
        # A merge holds a shard, the tensor that comes after it, and the adapter.
        merged = footprint.expanded or footprint.download
        needs.append(min(2 * merged, 2.5 * MERGED_SHARD_BYTES) + footprint.merge_buffers)
    if spec.output.gguf_quantization:
        # A GGUF takes room for the tokenizer and the adapter, and for copies of a quantized matrix while it expands.
        needs.append(
            2**29 + 4 * footprint.trainable_parameters + 5 * footprint.largest_matrix * bool(footprint.expanded)
        )
    return laid_over({"cpu": "500m", "memory": as_quantity(2**30 + max(needs))}, spec.helper_pods)


def for_training(spec: Spec, owner: Owner, settings: Settings) -> Json:
    asked = spec.resources
    estimate = owner.status.estimate
    computed = {"cpu": "1", "memory": estimate.host_memory if estimate else "1Gi"}
    # Without this request, a node with too small a disk would evict the pod during each download. But Kueue admits no
    # Job that requests a resource which its queue does not cover, and few queues cover this one.
    is_queued = QUEUE_LABEL in spec.pod.job_labels | owner.queue_labels
    if not is_queued and (scratch := mounts.scratch_bytes(spec, owner.ledger.footprint, settings.model_cache_claim)):
        computed["ephemeral-storage"] = as_quantity(scratch)
    needs_gpus = asked.uses_gpus and not asked.claims_give_gpus
    resources = laid_over(computed, asked, {asked.gpu_resource_name: str(asked.gpu_count)} if needs_gpus else None)
    if asked.claims:
        resources["claims"] = [claim.dump(include={"name", "request"}) for claim in asked.claims]
    return resources
