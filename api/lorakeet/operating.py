"""The spec's fields that decide where and how fast a job runs, never what it learns."""

from typing import Annotated, Literal

from pydantic import Field

from lorakeet.base import Count, Name, Quantity, SpecModel, Whole
from lorakeet.uris import OutputUri


class Output(SpecModel):
    uri: OutputUri
    """Each run gets a folder under this one."""


class Resources(SpecModel):
    gpus: Annotated[Whole, Field(le=64)] = 1
    """GPUs on each node; 0 trains on the CPU."""
    gpu_resource_name: Name = "nvidia.com/gpu"
    """The name under which nodes advertise their GPUs."""
    cpu: Quantity | None = None
    """The training pod's CPU request."""
    memory: Quantity | None = None
    """The training pod's memory request and limit."""


class HelperPods(SpecModel):
    cpu: Quantity | None = None
    """Their CPU request; 500m when unset."""
    memory: Quantity | None = None
    """Their memory request and limit; when unset, a request of 1Gi and no limit."""
    node_selector: dict[str, str] = Field(default={})
    """Labels of the nodes that may run them."""


class Runtime(SpecModel):
    activation_checkpointing: Literal["auto", "always", "never"] = "auto"
    """Recompute activations in the backward pass to save memory; `auto` does when they would not fit."""
    micro_batch_tokens: Count | None = None
    """The most tokens in one forward pass; a longer example gets a pass of its own. Chosen for you when unset."""


class Tracking(SpecModel):
    log_every_steps: Count = 10
    """How often a line is logged. `metrics.jsonl` has every step."""
