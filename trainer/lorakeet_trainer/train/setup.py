"""Gets a rank ready to train: it resumes, opens the run's inputs, and loads the model."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from lorakeet.errors import Failure, Reason
from lorakeet.job import Spec
from lorakeet.reports import MAX_SAVE_ERROR_LENGTH, Saved
from lorakeet_trainer.model.adapter import Adapter
from lorakeet_trainer.model.assembly import devices_of, load_policy
from lorakeet_trainer.model.init_from import EarlierAdapter
from lorakeet_trainer.model.inputs import open_inputs
from lorakeet_trainer.model.lora import MAIN_ADAPTER
from lorakeet_trainer.model.policy import Policy
from lorakeet_trainer.model.run_config import RunConfig
from lorakeet_trainer.model.skeleton import text_parameters
from lorakeet_trainer.model.vision_footprint import tower_parameters
from lorakeet_trainer.process.reporter import Reporter, safe
from lorakeet_trainer.process.world import World
from lorakeet_trainer.storage.checkpoints import Checkpoints, Snapshot, TrainingState
from lorakeet_trainer.storage.run_folder import Plan, RunFolder
from lorakeet_trainer.storage.store import SHORT_PATIENCE
from lorakeet_trainer.train.fitting import Fit
from lorakeet_trainer.train.optimizer import build_optimizer

log = logging.getLogger(__name__)

FIRST_LOSS_SCALE = 2.0**16


def resume(
    spec: Spec, run: RunFolder, world: World, reporter: Reporter, scratch: Path
) -> tuple[Checkpoints | None, Snapshot | None]:
    """Claims the run. Returns the checkpoints, on the first rank alone, and the newest one's content, if any."""
    checkpoints = None
    parts = None
    if world.rank == 0:

        def on_saved(saved: Saved) -> None:
            reporter.report.checkpoint = saved
            reporter.report.save_error = None

        def on_error(message: str) -> None:
            reporter.report.save_error = safe(message, MAX_SAVE_ERROR_LENGTH)

        run.claim()
        impatient = RunFolder(spec.output.uri, run.run_id, SHORT_PATIENCE, spec.output.secret_ref)
        impatient.attempt = run.attempt
        checkpoints = Checkpoints(run, impatient, spec.checkpoint.keep, scratch, on_saved, on_error)
        parts = checkpoints.newest()
    state, tensors, metrics = (world.share(part) for part in parts or (b"", b"", b""))
    snapshot = Snapshot.parse(state, tensors, metrics) if state else None
    if checkpoints and run.attempt > 1:
        checkpoints.save_metrics(snapshot.metrics if snapshot else [])
    return checkpoints, snapshot


def open_run(
    spec: Spec,
    run: RunFolder,
    dtype: torch.dtype,
    world: World,
    reporter: Reporter,
    scratch: Path,
    own: Path,
    finished: Plan | None = None,
) -> RunConfig:
    """Opens the run's inputs. A node's first rank downloads the model and the tokens to `scratch` for all its ranks.

    A finished run has no tokens any more, and its plan is given.
    """
    plan = finished or run.plan()
    inputs = open_inputs(spec, scratch, plan.model_commit) if world.local_rank == 0 else None
    if inputs:
        _require_unchanged(plan, "model", inputs.source.fingerprint(), spec.model.uri)
        reporter.activity(f"fetching {spec.model.uri}")
        inputs.source.fetch(inputs.source.weight_files())
        if not finished:
            run.fetch_tokens(plan, scratch)
    with reporter.waiting("waiting for the other pods' downloads") if inputs and world.nodes > 1 else nullcontext():
        world.barrier()
    inputs = inputs or open_inputs(spec, scratch, plan.model_commit)
    inputs.pin(plan.contents)
    if inputs.has_images:
        _require_unchanged(
            plan, "processor", inputs.vocabulary.processor.identity(), f"the processor of {spec.model.uri}"
        )
    earlier = EarlierAdapter(spec.lora, inputs, own / "earlier", plan.init_from_commit) if spec.lora.init_from else None
    if earlier:
        _require_unchanged(plan, "initFrom", earlier.fingerprint(list(plan.trained_rows)), "lora.initFrom")
    return RunConfig(spec, inputs, plan, earlier, dtype)


def _require_unchanged(plan: Plan, key: str, fingerprint: object, what: str) -> None:
    if plan.contents[key] != fingerprint:
        fix = (
            "restore it, or start a new run (in a cluster: set the annotation lorakeet.dev/requestedAt to a new value)"
        )
        raise Failure(Reason.MODEL_NOT_FOUND, f"{what} has changed since the check; {fix}")


def first_state(dtype: str) -> TrainingState:
    return TrainingState(dtype=dtype, loss_scale=FIRST_LOSS_SCALE if dtype == "float16" else 1.0)


def load_base(config: RunConfig, fit: Fit, world: World, reporter: Reporter, scratch: Path) -> Policy:
    """Returns the policy, with no adapter yet."""
    if (free := fit.hardware.gpu_memory) is not None:
        for device in devices_of(fit.placement, world):
            device.limit_memory(free)
    with _fitting_on_the_gpu(fit):
        return load_policy(config, fit.placement, fit.compiled, world, scratch, reporter)


def new_adapter(config: RunConfig, fit: Fit, policy: Policy, world: World) -> Adapter:
    """Returns the run's adapter, which has its first values and an optimizer."""
    spec = config.spec
    torch.manual_seed(spec.training.seed)
    with _fitting_on_the_gpu(fit):
        adapter = policy.add_adapter(MAIN_ADAPTER, config.lora, config.selection)
    if config.earlier:
        adapter.start = config.earlier.laid_over(adapter.peft_tensors(), list(config.plan.trained_rows))
        adapter.load_peft_tensors(adapter.start)
    adapter.optimizer = build_optimizer(adapter, spec.training, world.device)
    count = sum(parameter.numel() for parameter in adapter.parameters.values())
    total = text_parameters(config.inputs.skeleton) + tower_parameters(config)
    log.info("%s", f"trainable parameters: {count:,}, which is {count / total:.2%} of the model's {total:,}")
    world.device.begin_training()
    return adapter


def load_model(config: RunConfig, fit: Fit, world: World, reporter: Reporter, scratch: Path) -> tuple[Policy, Adapter]:
    policy = load_base(config, fit, world, reporter, scratch)
    return policy, new_adapter(config, fit, policy, world)


@contextmanager
def _fitting_on_the_gpu(fit: Fit) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise fit.out_of_memory("the model's weights do not fit on the GPU") from None
