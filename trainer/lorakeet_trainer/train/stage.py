"""The train stage, as one rank runs it."""

import json
import logging
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

import torch

from lorakeet.base import digest
from lorakeet.errors import Failure, Reason
from lorakeet.job import Spec
from lorakeet.memory import MicroBatching
from lorakeet.reports import Saved
from lorakeet_trainer.data.token_files import TokenFile
from lorakeet_trainer.model.init_from import EarlierAdapter
from lorakeet_trainer.model.inputs import open_inputs, versions_line
from lorakeet_trainer.model.precision import choose_dtype
from lorakeet_trainer.process.reporter import Reporter
from lorakeet_trainer.process.signals import on_stop
from lorakeet_trainer.process.world import PeerLost, World
from lorakeet_trainer.results.files import recorded_recipe, write_results
from lorakeet_trainer.storage.checkpoints import Checkpoints, Snapshot
from lorakeet_trainer.storage.run_folder import Plan, RunFolder
from lorakeet_trainer.storage.store import LONG_PATIENCE
from lorakeet_trainer.tracking.trackers import tracked
from lorakeet_trainer.train.answers import Examiner
from lorakeet_trainer.train.assemble import Blueprint, assemble, choose_placement
from lorakeet_trainer.train.engine import CutTooLarge, Engine
from lorakeet_trainer.train.loop import FIRST_LOSS_SCALE, Loop, State

log = logging.getLogger(__name__)


def train(spec: Spec, run_id: str, world: World, reporter: Reporter, scratch: Path) -> bool:
    """True when this rank's work is complete; False when it stopped or paused, and saved.

    `scratch` is shared by a node's ranks.
    """
    log.info("%s", versions_line())
    log.info("device: %s", _describe(world))
    run = RunFolder(spec.output.uri, run_id, LONG_PATIENCE, spec.output.secret_ref)
    own = scratch / f"rank-{world.local_rank}"
    own.mkdir()
    with reporter.waiting("waiting for the other pods") if world.nodes > 1 else nullcontext():
        world.connect()
    with world.watching_peers():
        if world.share(b"finished" if world.rank == 0 and _already_finished(run, reporter, own) else b""):
            return True
        checkpoints, snapshot = _resume(spec, run, world, reporter, own)
        state = State.model_validate(snapshot.state) if snapshot else _first_state(spec, world)
        blueprint = _open(spec, run, getattr(torch, state.dtype), world, reporter, scratch, own)
        placement = choose_placement(blueprint, world)
        if placement.strategy == "split" and not world.keep_one_for_each_node():
            return True
        reporter.activity(f"loading the model in {state.dtype}, quantization {spec.model.quantization}")
        forward = assemble(blueprint, placement, world, own, reporter)

        sharded = placement.strategy == "shard"
        learnt = f"attempts/cut-{digest([spec.runtime.dump(exclude_defaults=True), _describe(world)])[:8]}.json"
        stored_cut = world.share((run.store.read(learnt) or b"") if sharded and world.rank == 0 else b"")
        cut = MicroBatching(**json.loads(stored_cut)) if stored_cut else placement.cut
        log.info("micro-batches of up to %d tokens, %d layers recomputed", cut.tokens, cut.recomputed)
        engine = Engine(forward, spec, placement, cut, world, reporter)
        tokens = (run.store.local or scratch) / "tokens"
        data = TokenFile(tokens, "train"), TokenFile(tokens, "eval") if blueprint.plan.data.eval_examples else None
        loop = Loop(spec, engine, state, data, checkpoints, world, reporter)
        examiner = Examiner(engine, data[1], sharded, own) if data[1] and (sharded or world.rank == 0) else None
        if snapshot:
            loop.restore(snapshot)
            del snapshot
        reporter.activity(f"training from step {state.step + 1}" if state.step else "training")

        trackers = tracked(spec, recorded_recipe(spec), run, own, reporter.notify) if world.rank == 0 else nullcontext()
        with on_stop(world.request_stop), trackers as feed:
            try:
                with world.watching_peers():
                    complete = loop.run(feed)
            except PeerLost:
                loop.save_now()  # the first rank has all of the last finished step
                raise
            except CutTooLarge as error:
                run.store.write(learnt, json.dumps(asdict(error.cut)).encode())
                loop.save_now()
                return False
            answers = []
            if complete and examiner:
                reporter.activity("answering held-out prompts for the report")
                inputs = blueprint.inputs
                answers = examiner.answers(inputs.vocabulary.tokenizer, blueprint.plan.stop_ids, inputs.max_length)
            if complete and world.rank == 0:
                reporter.activity("storing the adapter")
                report = reporter.report
                assert report.progress
                how = {
                    "dtype": state.dtype,
                    "strategy": placement.strategy,
                    "ranks": world.size,
                    "device": _describe(world),
                }
                how["bestStep"] = state.best_step
                result = write_results(
                    blueprint,
                    forward.model,
                    loop.metrics,
                    report.progress,
                    how,
                    answers,
                    report.notices,
                    run,
                    own / "result",
                )
                report.adapter_sha256 = run.commit_result(result, own / "result").adapter_sha256
            if feed:
                feed.end("finished" if complete else "stopped")
            # The first pod to end would make the Job stop the others, while the first rank may still be saving.
            world.barrier()
        return complete


def require_devices(gpus: int, reporter: Reporter) -> None:
    if gpus and not (torch.version.cuda or torch.version.hip):
        reporter.notify("TrainingOnCpu", "this image has the CPU build of torch, so the job's GPUs are not used")
    # The count alone also includes GPUs whose driver is too old to use.
    elif gpus and (found := torch.cuda.device_count() * torch.cuda.is_available()) < gpus:
        fix = f"the node's driver must support CUDA {torch.version.cuda}, and some clusters need pod.runtimeClassName"
        raise RuntimeError(f"can use {found} of {gpus} GPUs; {fix}")  # a crash: another node may be healthy


def _describe(world: World) -> str:
    if world.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(world.device)
        device = f"{gpu.name} with {gpu.total_memory / 2**30:.0f} GiB"
    else:
        device = f"CPU with {torch.get_num_threads()} threads"
    return device if world.size == 1 else f"{device}, {world.local_size} on each of {world.nodes} nodes"


def _already_finished(run: RunFolder, reporter: Reporter, scratch: Path) -> bool:
    """An attempt may have been killed during or after its commit."""
    if result := run.complete_result(scratch):
        reporter.report.adapter_sha256, reporter.report.progress = result.adapter_sha256, result.progress
    return result is not None


def _resume(
    spec: Spec, run: RunFolder, world: World, reporter: Reporter, scratch: Path
) -> tuple[Checkpoints | None, Snapshot | None]:
    checkpoints, parts = None, None
    if world.rank == 0:

        def on_saved(saved: Saved) -> None:
            reporter.report.checkpoint = saved

        run.claim()
        checkpoints = Checkpoints(run, spec.checkpoint.keep, scratch, on_saved)
        parts = checkpoints.newest()
    state, tensors, metrics = (world.share(part) for part in parts or (b"", b"", b""))
    snapshot = Snapshot.parse(state, tensors, metrics) if state else None
    if checkpoints and run.attempt > 1:
        checkpoints.save_metrics(snapshot.metrics if snapshot else [])
    return checkpoints, snapshot


def _first_state(spec: Spec, world: World) -> State:
    dtype = world.share(str(choose_dtype(spec.model.dtype, world.device)).removeprefix("torch.").encode()).decode()
    return State(dtype=dtype, loss_scale=FIRST_LOSS_SCALE if dtype == "float16" else 1.0)


def _open(
    spec: Spec, run: RunFolder, dtype: torch.dtype, world: World, reporter: Reporter, scratch: Path, own: Path
) -> Blueprint:
    """A node's first rank downloads the model and the tokens, once for all its ranks."""
    plan = run.plan()
    inputs = open_inputs(spec, scratch, plan.model_commit) if world.local_rank == 0 else None
    if inputs:
        _require_unchanged(plan, "model", inputs.source.fingerprint(), spec.model.uri)
        reporter.activity(f"fetching {spec.model.uri}")
        inputs.source.fetch(inputs.source.weight_files())
        run.fetch_tokens(plan, scratch)
    with reporter.waiting("waiting for the other pods' downloads") if inputs and world.nodes > 1 else nullcontext():
        world.barrier()
    earlier = EarlierAdapter(spec.lora, own / "earlier", plan.init_from_commit) if spec.lora.init_from else None
    if earlier:
        _require_unchanged(plan, "initFrom", earlier.fingerprint, "lora.initFrom")
    return Blueprint(spec, inputs or open_inputs(spec, scratch, plan.model_commit), plan, earlier, dtype)


def _require_unchanged(plan: Plan, key: str, fingerprint: str, what: str) -> None:
    if plan.contents[key] != fingerprint:
        fix = (
            "restore it, or start a new run (in a cluster: set the annotation lorakeet.dev/requestedAt to a new value)"
        )
        raise Failure(Reason.MODEL_NOT_FOUND, f"{what} has changed since the check; {fix}")
