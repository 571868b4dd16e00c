"""The spec's fields that decide where and how fast a job runs, never what it learns."""

from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WithJsonSchema, WrapValidator

from lorakeet.base import Bytes, Count, Name, Quantity, Rule, SpecModel, Whole, exclusive

# These two were released in this module.
from lorakeet.output import Output as Output
from lorakeet.output import Publication as Publication

Strategy = Literal["replicate", "split", "shard"]
MAX_GPUS = 64


def _count_or_auto(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Gives one error for the field, where pydantic would give one for each of its two types."""
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(f"must be a whole number from 0 to {MAX_GPUS}, or auto") from None


GpuCount = Annotated[
    Annotated[Whole, Field(le=MAX_GPUS)] | Literal["auto"],
    WrapValidator(_count_or_auto),
    WithJsonSchema({"x-kubernetes-int-or-string": True, "pattern": "^auto$", "minimum": 0, "maximum": MAX_GPUS}),
]


class Requirements(SpecModel):
    requests: dict[str, Quantity] = Field(default={})
    """Requests as in a container, laid over the computed ones. `"0"` removes one."""
    limits: dict[str, Quantity] = Field(default={})
    """Limits as in a container, such as an RDMA device. One lowers a computed request, and `"0"` removes one."""


class Claim(SpecModel):
    name: Name
    """The claim's name within the pod."""
    resource_claim_template_name: Name | None = None
    """A ResourceClaimTemplate, from which each training pod gets a claim of its own."""
    resource_claim_name: Name | None = None
    """A ResourceClaim that exists, and that the pods share."""
    request: Name | None = None
    """The one request of the claim to use; all of them when unset."""

    rules = (
        exclusive("resource_claim_template_name", "resource_claim_name"),
        Rule(
            "has(self.resourceClaimTemplateName) || has(self.resourceClaimName)",
            lambda claim: claim.resource_claim_template_name or claim.resource_claim_name,
            "a claim needs resourceClaimTemplateName or resourceClaimName",
        ),
    )


class Resources(Requirements):
    nodes: Annotated[Count, Field(le=256)] = 1
    """Training pods."""
    gpus: GpuCount = 1
    """GPUs on each node; 0 trains on the CPU. `auto` takes the fewest that fit, up to 8, and needs `gpuMemory`."""
    gpu_memory: Bytes | None = None
    """One card's memory. With it, the check plans the strategy and refuses a job that cannot fit. It picks no node."""
    gpu_resource_name: Name = "nvidia.com/gpu"
    """The name under which nodes advertise their GPUs."""
    claims: list[Claim] = Field(default=[], max_length=16)
    """Dynamic resource allocation. The claims must give `gpus` GPUs, unless `gpuResourceName` is set as well."""
    cpu: Quantity | None = None
    """Each training pod's CPU request."""
    memory: Quantity | None = None
    """Each training pod's memory request and limit. When unset, the request is the check's estimate."""

    rules = (
        Rule(
            "!has(self.gpus) || type(self.gpus) == int || has(self.gpuMemory)",
            lambda resources: resources.gpus != "auto" or resources.gpu_memory is not None,
            "gpus: auto needs gpuMemory, the memory of one card, such as 80Gi",
        ),
    )

    @property
    def uses_gpus(self) -> bool:
        """Says whether training runs on GPUs."""
        return self.gpus != 0

    @property
    def claims_give_gpus(self) -> bool:
        """Says whether the GPUs come through `claims`, and not as an extended resource."""
        return bool(self.claims) and "gpu_resource_name" not in self.model_fields_set

    @property
    def gpu_count(self) -> int:
        """Returns the number of GPUs on each node, in a spec that `lorakeet.planning.resolved` has returned."""
        assert self.gpus != "auto", "resolve the spec first"
        return self.gpus


class HelperPods(Requirements):
    cpu: Quantity | None = None
    """Their CPU request; 500m when unset."""
    memory: Quantity | None = None
    """Their memory request and limit; when unset, no limit and a request of 1Gi, or up to 6Gi to convert."""
    node_selector: dict[str, str] = Field(default={})
    """Labels of the nodes that may run them."""
    job_labels: dict[str, str] = Field(default={})
    """Labels for their Jobs, such as a Kueue queue, laid over `pod.jobLabels`."""


class MaxMemory(SpecModel):
    gpu: Quantity | None = None
    """On each GPU."""
    cpu: Quantity | None = None
    """In each pod's host memory."""


class Runtime(SpecModel):
    strategy: Literal["auto", "replicate", "split", "shard"] = "auto"
    """A copy on each GPU, layers spread over a node's GPUs, or FSDP. `auto` takes the fastest that fits."""
    offload: Literal["none", "cpu", "disk"] = "none"
    """Where frozen layers that do not fit may wait; `disk` fills host memory first."""
    max_memory: MaxMemory = MaxMemory()
    """Caps on the frozen weights kept in each kind of memory."""
    attention: Literal["auto", "sdpa", "flash", "eager"] = "auto"
    """`auto` is `flash` where the GPU and the model allow it, and else `sdpa`. On Hopper, long rows take cuDNN."""
    activation_checkpointing: Literal["auto", "always", "never"] = "auto"
    """Recompute activations in the backward pass to save memory; `auto` does when they would not fit."""
    micro_batch_tokens: Count | None = None
    """The most tokens in one forward pass; a longer example gets a pass of its own. Chosen for you when unset."""
    compile: Literal["auto", "always", "never"] = "auto"
    """Compile the decoder blocks with `torch.compile`; `auto` does on a GPU, in runs long enough to repay it.
    `never` also keeps GRPO's sampler from replaying CUDA graphs."""
    compile_cache: bool = True
    """Share compiled code with other pods through the cluster's model cache, where there is one."""
    tiling: Literal["auto", "always", "never"] = "auto"
    """Compute the head, MLPs, norms and attention in parts; `auto` tiles the head, and the rest to save memory."""
    activation_offload: Literal["auto", "always", "never"] = "auto"
    """Keep the inputs of those layers that are recomputed in host memory; `auto` does when the GPU has no room."""
    grouped_experts: Literal["auto", "always", "never"] = "auto"
    """Multiply quantized or adapted experts in groups, and not one by one; `auto` does on a GPU with no `offload`."""
    fused_adapters: bool = True
    """Compute a linear layer and its adapter as one operation; `false` runs peft's own code."""
    pinned_memory: bool = True
    """Lock the host memory of offloaded weights and activations, so that the host need not wait for their copies."""
    stall_seconds: Annotated[Count, Field(ge=10)] = 1800
    """In a pod, a trainer that does nothing for this long is ended, which counts as a crash."""

    rules = (
        Rule(
            "!has(self.strategy) || self.strategy != 'shard' || !has(self.offload) || self.offload == 'none'",
            lambda runtime: runtime.strategy != "shard" or runtime.offload == "none",
            "strategy shard cannot offload; use split or replicate",
        ),
    )


class Checkpointing(SpecModel):
    every_steps: Count | None = None
    """Either trigger writes a checkpoint."""
    every_seconds: Count = 600
    """Counted from the last checkpoint."""
    keep: Count = 2
    """How many stay while the run is unfinished. Each holds the best adapter so far as well."""


class Wandb(SpecModel):
    project: Name | None = None
    """When unset, `WANDB_PROJECT` or `lorakeet`."""
    entity: Name | None = None
    """The team or user; when unset, the API key's default."""
    run_name: Name | None = None
    """The run id when unset."""


class Mlflow(SpecModel):
    tracking_uri: str | None = Field(default=None, min_length=1, max_length=4096)
    """The server; when unset, `MLFLOW_TRACKING_URI`."""
    experiment: Name | None = None
    """When unset, `MLFLOW_EXPERIMENT_NAME` or `lorakeet`."""
    run_name: Name | None = None
    """The run id when unset."""

    rules = (
        Rule(
            "!has(self.trackingUri) || !self.trackingUri.contains('@')",
            lambda mlflow: "@" not in (mlflow.tracking_uri or ""),
            "trackingUri must hold no credentials; set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD",
        ),
    )


class Tensorboard(SpecModel):
    pass


class Tracking(SpecModel):
    log_every_steps: Count = 10
    """How often a step is logged, and sent to trackers. `metrics.jsonl` has every step."""
    wandb: Wandb | None = None
    """Report to Weights & Biases, with `WANDB_API_KEY`; `{}` switches it on."""
    mlflow: Mlflow | None = None
    """Report to MLflow; `{}` switches it on."""
    tensorboard: Tensorboard | None = None
    """`{}` writes event files to `<run id>/tensorboard/`."""
