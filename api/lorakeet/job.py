"""This module defines the FineTuneJob and the top level of its spec."""

from typing import Literal, Self

from pydantic import Field, model_validator

from lorakeet.base import Count, Json, Model, SpecModel, Whole, digest
from lorakeet.data import Dataset, Evaluation, Tokenizer
from lorakeet.method import LEARNING_RATE, Dpo, Grpo, Kto, Method
from lorakeet.operating import Checkpointing, HelperPods, Resources, Runtime, Tracking
from lorakeet.output import Output
from lorakeet.pod import Pod
from lorakeet.recipe import BaseModelSpec, Lora, Pretrained, Training
from lorakeet.scoring import Grader, Judge, Scoring
from lorakeet.spec_rules import METHOD_RULES, SCORING_RULES
from lorakeet.sweep import Sweep, path_of

GROUP = "lorakeet.dev"
VERSION = "v1alpha1"
KIND = "FineTuneJob"
PLURAL = "finetunejobs"
REQUESTED_AT = f"{GROUP}/requestedAt"
MAX_NAME_LENGTH = 63  # The name is a label's value on the job's pods.

RECIPE_FIELDS = {"method", "model", "tokenizer", "datasets", "evaluation", "lora", "training"}
_REF = {"secret_ref"}
# These references to Secrets stand among the recipe's fields, and are no part of the recipe.
SECRET_REFS: Json = {
    "method": {"grpo": {"rewards": {"__all__": {"judge": _REF}}}},
    "model": _REF,
    "tokenizer": {"chat_template_from": _REF},
    "lora": {"init_from": _REF},
    "datasets": {"__all__": _REF},
    "evaluation": {"datasets": {"__all__": _REF}},
}


class Spec(SpecModel):
    model: BaseModelSpec
    """The model to adapt."""
    method: Method | None = None
    """Learn from preferences or rewards. Training is supervised when this is unset."""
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
    sweep: Sweep | None = None
    """Settings to try. The best trial is the job's result, and its run id is that of a plain run of its values."""
    scoring: Scoring | None = None
    """Have the finished adapter and the base answer the evaluation rows, and grade the answers."""
    output: Output
    """Where results go."""
    resources: Resources = Resources()
    """What training runs on."""
    helper_pods: HelperPods = HelperPods()
    """The pods of the check, the grading and the export, which need no GPU."""
    runtime: Runtime = Runtime()
    """How a step is computed. These change results by rounding and the dropout draw only."""
    checkpoint: Checkpointing = Checkpointing()
    """When training is saved, besides on every graceful stop."""
    tracking: Tracking = Tracking()
    """Logging and experiment trackers."""
    pod: Pod = Pod()
    """Settings for the job's pods."""
    suspend: bool = False
    """Checkpoint and release the GPUs, until this is false again."""
    pause_at_step: Count | None = None
    """Checkpoint and suspend after this step, on the full run's schedule. Raise or remove it to go on."""
    max_retries: Whole = 3
    """How often a crashed stage is tried again. Preemption, eviction and suspension do not count."""
    active_deadline_seconds: Count | None = None
    """A limit on the pods' running time over all attempts, with init containers and without queueing or suspension."""
    start_timeout_seconds: Count = 900
    """How long some training pods may hold GPUs while the others cannot start. All are then freed and tried again."""
    ttl_seconds_after_finished: Whole | None = None
    """When to remove a finished job's Jobs and pods. The FineTuneJob stays."""

    rules = (*SCORING_RULES, *METHOD_RULES)

    @model_validator(mode="after")
    def _resolve_learning_rate(self) -> Self:
        if self.method and "learning_rate" not in self.training.model_fields_set:
            object.__setattr__(self, "training", self.training.model_copy(update={"learning_rate": LEARNING_RATE}))
        return self

    @property
    def method_name(self) -> str:
        return self.method.name if self.method else "supervised"

    @property
    def dpo(self) -> Dpo | None:
        return self.method.dpo if self.method else None

    @property
    def kto(self) -> Kto | None:
        return self.method.kto if self.method else None

    @property
    def grpo(self) -> Grpo | None:
        return self.method.grpo if self.method else None

    @property
    def reward_judges(self) -> list[Judge]:
        return [reward.judge for reward in self.grpo.rewards if reward.judge] if self.grpo else []

    @property
    def judges(self) -> list[Judge]:
        """Returns the judges of the rewards and of the scoring."""
        return self.reward_judges + (self.scoring.judges if self.scoring else [])

    @property
    def is_judged(self) -> bool:
        """Says whether a finished run waits for the score stage, which decides if it is promoted."""
        return bool(self.scoring or self.sweep)

    @property
    def sweep_grader(self) -> Grader | None:
        """Returns the grader that ranks the sweep's trials, if one does."""
        graders = self.scoring.graders if self.scoring else []
        return next((grader for grader in graders if self.sweep and grader.name == self.sweep.metric), None)

    def answers_key(self) -> str | None:
        """Returns a hash of what the GPUs must have generated before the score stage, if the job has that stage."""
        scoring = self.scoring
        asked = scoring and [scoring.limit, scoring.max_new_tokens, scoring.needs_published]
        return digest(asked)[:8] if self.is_judged else None

    def with_values(self, values: Json) -> "Spec":
        """Returns the spec of the plain run that one trial of the sweep is."""
        fields = self.dump(exclude_unset=True, exclude={"sweep"})
        for name, value in values.items():
            section = fields
            for key in path_of(name, self.method_name)[:-1]:
                section = section.setdefault(key, {})
            section[name] = value
        return Spec.model_validate(fields)

    def largest_trial(self) -> "Spec":
        """Returns the spec that memory is planned for, which has the largest of each of a sweep's values."""
        settings = self.sweep.settings() if self.sweep else {}
        return self.with_values({name: max(values) for name, values in settings.items()}) if settings else self

    def recipe(self) -> Json:
        """Returns the recipe fields that differ from their defaults, so that a new field changes no hash."""
        return self.dump(include=RECIPE_FIELDS, exclude=SECRET_REFS, exclude_defaults=True)

    def inputs(self) -> list[Pretrained | Dataset]:
        """Returns the model, the adapter to continue from, the chat template's source, and the data sets."""
        models = [self.model, self.lora.init_from, self.tokenizer.chat_template_from]
        sources = [*models, *self.datasets, *self.evaluation.datasets]
        return [source for source in sources if isinstance(source, Pretrained | Dataset)]

    def input_uris(self) -> list[str]:
        return [source.uri for source in self.inputs()]


class Metadata(Model):
    name: str = Field(max_length=MAX_NAME_LENGTH, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")
    namespace: str = "default"


class FineTuneJob(Model):
    """A FineTuneJob trains a LoRA adapter and stores it."""

    api_version: Literal["lorakeet.dev/v1alpha1"]
    kind: Literal["FineTuneJob"]
    metadata: Metadata
    spec: Spec
