"""The FineTuneJob itself."""

from typing import Literal

from pydantic import Field

from lorakeet.base import Json, Model, SpecModel, Whole
from lorakeet.data import Dataset, Evaluation, Tokenizer
from lorakeet.operating import HelperPods, Output, Resources, Runtime, Tracking
from lorakeet.pod import Pod
from lorakeet.recipe import BaseModelSpec, Lora, Training

GROUP = "lorakeet.dev"
VERSION = "v1alpha1"
KIND = "FineTuneJob"
PLURAL = "finetunejobs"
REQUESTED_AT = f"{GROUP}/requestedAt"
MAX_NAME_LENGTH = 63  # the name is a label value on the job's pods

RECIPE_FIELDS = {"model", "tokenizer", "datasets", "evaluation", "lora", "training"}


class Spec(SpecModel):
    model: BaseModelSpec
    """The model to adapt."""
    tokenizer: Tokenizer = Tokenizer()
    """Changes to the model's tokenizer."""
    datasets: list[Dataset] = Field(min_length=1, max_length=32)
    """The training data, shuffled together."""
    evaluation: Evaluation = Evaluation()
    """Loss on data that is not trained on."""
    lora: Lora = Lora()
    """The adapters."""
    training: Training = Training()
    """The optimization."""
    output: Output
    """Where results go."""
    resources: Resources = Resources()
    """What training runs on."""
    helper_pods: HelperPods = HelperPods()
    """The pods that need no GPU, such as the check's."""
    runtime: Runtime = Runtime()
    """How a step is computed. These change results by rounding and the dropout draw only."""
    tracking: Tracking = Tracking()
    """Logging."""
    pod: Pod = Pod()
    """Settings for the job's pods."""
    max_retries: Whole = 3
    """How often a crashed stage is tried again. Preemption and eviction do not count."""

    def recipe(self) -> Json:
        """The recipe fields that differ from their defaults, so that a new field changes no hash."""
        return self.dump(include=RECIPE_FIELDS, exclude_defaults=True)

    def input_uris(self) -> list[str]:
        return [self.model.uri, *(dataset.uri for dataset in [*self.datasets, *self.evaluation.datasets])]


class Metadata(Model):
    name: str = Field(max_length=MAX_NAME_LENGTH, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")
    namespace: str = "default"


class FineTuneJob(Model):
    """Trains a LoRA adapter and stores it."""

    api_version: Literal["lorakeet.dev/v1alpha1"]
    kind: Literal["FineTuneJob"]
    metadata: Metadata
    spec: Spec
