"""Compares the memory plan with what training takes on the null GPU, at the sizes of real models.

It fails unless each planned peak is within a tenth of the allocator's, no card runs out of memory, and each pod stays
within its memory request.
"""

import argparse
import json
import logging
import os
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import common, methods
from benchmarks.plan_cases import CASES, Case
from benchmarks.plan_images import image_rows
from benchmarks.plan_run import Measurement
from benchmarks.plan_weights import write_sparse_model
from lorakeet import load_manifest
from lorakeet.base import Json, quantity_value
from lorakeet.placement import Hardware, Placement, place
from lorakeet.reports import estimate_for
from lorakeet.reserves import GIB, free_on
from lorakeet_trainer.check import check
from lorakeet_trainer.process.reporter import Reporter

TOLERANCE = 0.1
_NULLGPU = Path(__file__).parents[1] / "hack/nullgpu/nullgpu"
_MIB = 2**20
_WITH_IMAGES = 8192  # No row with images is longer.
_HOST_BYTES = 1024 * GIB  # A pod sees all of its node's memory, and must not fill it.


@dataclass(frozen=True)
class Outcome:
    """A case on one card: what was planned, and what was measured."""

    case: Case
    card: str
    placement: Placement
    host_request: float
    measured: Measurement
    log: str

    @property
    def ratio(self) -> float:
        return self.placement.peak_bytes / self.measured.allocated if self.measured.allocated else float("nan")

    @property
    def host_peak(self) -> int:
        """The pod's host memory, if all of its processes peak at once. Only the first writes checkpoints."""
        others = 0 if self.placement.strategy == "split" else self.case.gpus - 1
        return self.measured.host_with_checkpoint + others * self.measured.host

    def faults(self) -> Iterator[str]:
        if self.measured.steps < self.case.steps:
            yield f"training failed:\n{self.log[-2000:]}"
            return
        if "ran out of memory" in self.log:
            yield "the GPU ran out of memory"
        if abs(self.ratio - 1) > TOLERANCE:
            yield f"the plan is {self.ratio:.2f} of the peak"
        if self.card not in self.case.cards and self.measured.allocated > self.case.most_gib * GIB:
            yield f"the job allocates more than {self.case.most_gib} GiB"
        if self.host_peak > self.host_request:
            yield "the pod holds more host memory than it requests"


def _write_job(case: Case, scratch: Path, steps: int) -> Path:
    """Writes a job that pauses before it would store an adapter of zeros."""
    draw = random.Random(0)
    if case.images:
        rows = list(image_rows(scratch, case.rows * case.gpus, case.images))
    else:
        rows = [common.token_row(draw, *lengths) for lengths in case.rows * case.gpus]
    method = case.spec.get("method", {})
    rows = methods.paired(rows) if "dpo" in method else rows
    dataset = {"uri": str(common.write_rows(scratch / "rows.jsonl", rows))}
    longest = _WITH_IMAGES if case.images else max(map(sum, case.rows))
    training = {"batchSize": len(rows) // case.batches, "maxSteps": steps + 1, "maxLength": longest}
    spec: Json = case.spec | {"training": training | case.spec.get("training", {}), "pauseAtStep": steps}
    model = {"uri": str(scratch / "model")} | spec.pop("model", {})
    return common.write_manifest(scratch, model, dataset, resources={"gpus": case.gpus}, **spec)


def null_gpu_process(
    arguments: list[str], gpus: int, free_bytes: int, variables: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Runs Python under `nullgpu shapes`, on cards with this much free memory."""
    machine = {"NULLGPU_COUNT": gpus, "NULLGPU_MIB": free_bytes // _MIB, "NULLGPU_HOST_MIB": _HOST_BYTES // _MIB}
    environment = os.environ | {name: str(value) for name, value in machine.items()} | (variables or {})
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    return subprocess.run([str(_NULLGPU), "shapes", *arguments], env=environment, capture_output=True, text=True)


def _train(manifest: Path, case: Case, free_bytes: int, model_time: bool) -> tuple[Measurement, str]:
    config = json.loads(Path(load_manifest(manifest).spec.model.uri, "config.json").read_text())
    experts = config.get("num_local_experts") or config.get("num_experts") or 1
    options = ["--steps", str(case.steps), "--experts", str(experts), *["--model-time"] * model_time]
    variables = {"NULLGPU_INTEGERS": "1"} if case.images else {}
    done = null_gpu_process(["-m", "benchmarks.plan_run", str(manifest), *options], case.gpus, free_bytes, variables)
    return Measurement() if done.returncode else Measurement(**json.loads(done.stdout)), done.stderr


def outcomes(case: Case, model_time: bool = False) -> Iterator[Outcome]:
    """Trains a case on a card of its `estimate.gpuMemory`, and then on each of its other cards."""
    steps = case.steps + model_time
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        write_sparse_model(scratch / "model", case.shape, case.as_published, case.stored)
        job = load_manifest(_write_job(case, scratch, steps))
        reporter = Reporter()
        check(job, reporter, scratch, write=False)
        footprint = reporter.report.footprint
        assert footprint
        estimate = estimate_for(job.spec, footprint)
        assert estimate.gpu_memory
        for card in (estimate.gpu_memory, *case.cards):
            # The null GPU's context takes no memory, so the card is made smaller by what a real one's is allowed.
            free = int(free_on(quantity_value(card)))
            hardware = Hardware(1, case.gpus, free, _HOST_BYTES)
            compiled = job.spec.runtime.compile == "always"
            placement = place(job.spec, footprint, footprint.block_sizes(), hardware, compiled)
            measured, log = _train(_write_job(case, scratch, steps), case, free, model_time)
            yield Outcome(case, card, placement, quantity_value(estimate.host_memory), measured, log)


def _cells(outcome: Outcome) -> dict[str, object]:
    measured = outcome.measured
    micro_batching = outcome.placement.micro_batching
    cells = {
        "Job": outcome.case.name,
        "Card": outcome.card,
        "Micro-batch, recomputed": f"{micro_batching.tokens}, {micro_batching.recomputed}",
        "Plan, GiB": f"{outcome.placement.peak_bytes / GIB:.1f}",
        "Peak, GiB": f"{measured.allocated / GIB:.1f}",
        "Plan / peak": f"{outcome.ratio:.2f}",
        "Host request, GiB": f"{outcome.host_request / GIB:.1f}",
        "Host peak, GiB": f"{outcome.host_peak / GIB:.1f}",
        "Launches": measured.launches,
        "Host waits": measured.waits,
    }
    if seconds := measured.modelled_seconds:
        parts = ", ".join(f"{kind} {1000 * part:.0f}" for kind, part in sorted(seconds.items()))
        cells["Modelled ms a step"] = f"{1000 * sum(seconds.values()):.0f} ({parts})"
    return cells


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the jobs whose names this expression is found in")
    parser.add_argument("--model-time", action="store_true", help="also model a step's time, at assumed H100 rates")
    arguments = parser.parse_args()
    if not (cases := [case for case in CASES if re.search(arguments.pattern, case.name)]):
        parser.error(f"no job matches; the jobs are: {'; '.join(case.name for case in CASES)}")
    logging.disable(logging.WARNING)  # The check warns that random tokens have no stop token.
    failed = False
    for number, outcome in enumerate(outcome for case in cases for outcome in outcomes(case, arguments.model_time)):
        cells = _cells(outcome)
        if not number:
            common.print_row(*cells, header=True)
        common.print_row(*cells.values())
        for fault in outcome.faults():
            print(f"{outcome.case.name} on {outcome.card}: {fault}", file=sys.stderr, flush=True)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
