"""The spec's fields that decide where and how fast a job runs, never what it learns."""

from typing import Annotated, Literal

from pydantic import Field

from lorakeet.base import Count, Name, Quantity, Rule, SpecModel, Whole
from lorakeet.uris import OutputUri


class Output(SpecModel):
    uri: OutputUri
    """Each run gets a folder under this one."""


class Resources(SpecModel):
    nodes: Annotated[Count, Field(le=256)] = 1
    """Training pods."""
    gpus: Annotated[Whole, Field(le=64)] = 1
    """GPUs on each node; 0 trains on the CPU."""
    gpu_resource_name: Name = "nvidia.com/gpu"
    """The name under which nodes advertise their GPUs."""
    cpu: Quantity | None = None
    """Each training pod's CPU request."""
    memory: Quantity | None = None
    """Each training pod's memory request and limit. When unset, the request is the check's estimate."""


class HelperPods(SpecModel):
    cpu: Quantity | None = None
    """Their CPU request; 500m when unset."""
    memory: Quantity | None = None
    """Their memory request and limit; when unset, a request of 1Gi and no limit."""
    node_selector: dict[str, str] = Field(default={})
    """Labels of the nodes that may run them."""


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
    """Caps on the frozen weights kept in each place."""
    attention: Literal["auto", "sdpa", "flash", "eager"] = "auto"
    """`auto` is `flash` where the GPU and the model allow it, and else `sdpa`."""
    activation_checkpointing: Literal["auto", "always", "never"] = "auto"
    """Recompute activations in the backward pass to save memory; `auto` does when they would not fit."""
    micro_batch_tokens: Count | None = None
    """The most tokens in one forward pass; a longer example gets a pass of its own. Chosen for you when unset."""
    compile: Literal["auto", "always", "never"] = "auto"
    """Fuse element-wise work with `torch.compile`; `auto` does on a GPU, in runs long enough to repay it."""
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


class Tracking(SpecModel):
    log_every_steps: Count = 10
    """How often a line is logged. `metrics.jsonl` has every step."""
