"""Training speed and memory against transformers.Trainer and TRL: whole runs, taken in turn, each in a new process."""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from benchmarks import common, methods, shapes
from benchmarks.chart import draw_chart
from lorakeet import load_manifest
from lorakeet.base import Json
from lorakeet.recipe import Training
from lorakeet_trainer.device import device_of_rank
from lorakeet_trainer.preview import preview
from lorakeet_trainer.train.schedule import Schedule

GPU = torch.cuda.is_available()
DEVICE = device_of_rank(0)
WORKLOADS = ("ragged", "long-prompt", "full")


def _ranges(workload: str, full: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The least and most tokens of a prompt, and of an answer."""
    return {
        "ragged": ((full // 16, full // 5), (full // 16, full // 3)),
        "long-prompt": ((full // 2, full - 32), (4, 32)),
        "full": ((1, 1), (full - 1, full - 1)),
    }[workload]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", help="a model URI (default: random weights, Llama-3-8B's shape on a GPU, else SmolLM2's)"
    )
    parser.add_argument("--data", type=Path, help="a data file, instead of the generated workloads")
    parser.add_argument("--columns", type=json.loads, default={}, help='its columns, as {"prompt": "question", ...}')
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS + methods.METHODS)
    parser.add_argument("--length", type=int, default=4096 if GPU else 512, help="the tokens of a full-length row")
    parser.add_argument("--gpu-gib", type=float, help="leave the trainers only this much of the GPU's memory")
    parser.add_argument("--quantization", nargs="+", choices=["none", "nf4"], default=["none", "nf4"])
    parser.add_argument("--dtype", choices=["auto", "bfloat16", "float32"], default="auto")
    parser.add_argument("--steps", type=int, default=20 if GPU else 5)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=1, help="the median of this many turns is reported")
    parser.add_argument("--trl-rows", type=int, nargs="+", default=[1, 2, 4], help="micro-batch sizes to try for TRL")
    parser.add_argument(
        "--results", type=Path, help="add the results to this JSON file, and draw them beside it as SVG"
    )
    return parser.parse_args()


def matmul_rate(dtype: torch.dtype) -> float:
    """Operations a second of large products, at best."""
    size = 8192 if GPU else 1536
    a = torch.randn(size, size, device=DEVICE.torch_device, dtype=DEVICE.product_dtype(dtype))
    seconds = []
    for _ in range(20):
        started = time.perf_counter()
        (a @ a)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def needed_operations(model: str, rows: list[Json]) -> float:
    """The frozen blocks forward and backward, causal attention, and the head at the targets alone."""
    config = transformers.AutoConfig.from_pretrained(model.removeprefix("hf://"))
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(config)
    blocks = skeleton.base_model.num_parameters(exclude_embeddings=True)
    total = 0.0
    for row in rows:
        length, targets = len(row["labels"]), sum(label >= 0 for label in row["labels"])
        total += 4 * blocks * length + 6 * config.num_hidden_layers * config.hidden_size * length**2
        total += 4 * config.hidden_size * config.vocab_size * targets
    return total


def _batch_size(workload: str, arguments: argparse.Namespace) -> int:
    """Under GRPO each row makes several answers, so a step has fewer rows."""
    return max(arguments.batch_size // 2, 1) if workload == "grpo" else arguments.batch_size


def _rows(workload: str, model: str, arguments: argparse.Namespace, scratch: Path) -> list[Json]:
    count = arguments.steps * _batch_size(workload, arguments)
    if not arguments.data:
        draw = random.Random(0)
        prompt, answer = _ranges("ragged" if workload in methods.METHODS else workload, arguments.length)
        return [common.token_row(draw, draw.randint(*prompt), draw.randint(*answer)) for _ in range(count)]
    dataset = {"uri": str(arguments.data.absolute()), "columns": arguments.columns}
    spec = load_manifest(common.write_manifest(scratch, {"uri": model}, dataset, training={"maxLength": 4096})).spec
    return [{"input_ids": row.input_ids, "labels": row.labels} for row in preview(spec, count, scratch)]


def _contenders(workload: str, arguments: argparse.Namespace, size: int) -> dict[str, tuple[str, Json]]:
    contenders: dict[str, tuple[str, Json]] = {"Lorakeet": ("lorakeet", {})}
    is_supervised = workload not in methods.METHODS
    if is_supervised:
        contenders["Trainer"] = ("trainer", {"per_device_train_batch_size": size, "gradient_checkpointing": True})
    # Under GRPO a pass is of answers, and not of prompts.
    rows = size * methods.GENERATIONS if workload == "grpo" else size
    for count in (count for count in arguments.trl_rows if rows % count == 0):
        settings = {"per_device_train_batch_size": count, "gradient_checkpointing": False}
        contenders[f"TRL, {count} a pass"] = ("trl", settings)
        if count > 1 and is_supervised:
            contenders[f"TRL, {count} a pass, padding-free"] = ("trl", settings | {"padding_free": True})
    if GPU and rows not in arguments.trl_rows:  # The settings above may not fit there, and none takes a whole step.
        contenders["TRL, recomputing"] = ("trl", {"per_device_train_batch_size": size, "gradient_checkpointing": True})
    return contenders


def _tokens(workload: str, rows: list[Json], steps: list[Json]) -> float:
    """Returns the tokens of these rows. A pair counts as two whole sequences, and under GRPO only answers count."""
    if workload == "grpo":
        return len(rows) * methods.GENERATIONS * statistics.fmean(step["answerTokens"] for step in steps)
    return sum(len(one["labels"]) for row in rows for one in (row.values() if workload == "dpo" else [row]))


def compare(
    workload: str, model: Json, rows: list[Json], arguments: argparse.Namespace, scratch: Path
) -> dict[str, Json]:
    size = _batch_size(workload, arguments)
    training = {"batchSize": size, "maxLength": max(arguments.length, 4096)}
    spec: Json = {"training": training, "method": methods.method_of(workload, arguments.length // 4)}
    rows = methods.paired(rows) if workload == "dpo" else rows
    schedule = Schedule(Training.model_validate(training), len(rows))
    ordered = [rows[index] for step in range(1, schedule.total + 1) for index in schedule.examples_of(step)]
    files = [
        common.write_rows(scratch / name, content) for name, content in (("ours.jsonl", rows), ("peers.jsonl", ordered))
    ]
    runs: dict[str, list[Json]] = {}
    operations = 0 if spec["method"] else needed_operations(model["uri"], ordered[size:])
    for _ in range(arguments.rounds):
        for name, (who, settings) in _contenders(workload, arguments, size).items():
            manifest = common.write_manifest(scratch, model, {"uri": str(files[who != "lorakeet"])}, **spec)
            try:
                run = common.in_new_process("benchmarks.contenders", who, manifest, json.dumps(settings))
            except RuntimeError as error:
                if who == "lorakeet" or "out of memory" not in str(error):
                    raise
                print(f"{name} ran out of memory", file=sys.stderr)
                continue
            first, last = run["steps"][0], run["steps"][-1]
            rates = {
                "speed": _tokens(workload, ordered[size:], run["steps"][1:]) / (last["at"] - first["at"]),
                "operations": operations / (last["at"] - first["at"]),
            }
            runs.setdefault(name, []).append(rates | {"first": first["at"], "peak": run["peak"], "loss": last["loss"]})
    medians = {
        name: {key: statistics.median(run[key] for run in some) for key in some[0]} for name, some in runs.items()
    }
    # Under GRPO each trainer draws its own samples, so the losses cannot be alike.
    for name, result in medians.items() if workload != "grpo" else ():
        if abs(result["loss"] / medians["Lorakeet"]["loss"] - 1) > 0.02:
            sys.exit(
                f"the final losses differ, so the runs do not compare: {name} {result['loss']}, {medians['Lorakeet']}"
            )
    print(
        ", ".join(
            f"{name}: {result['speed']:,.0f} in {result['peak'] / 2**30:.2f} GiB" for name, result in medians.items()
        ),
        file=sys.stderr,
    )
    best = max(
        (name for name in medians if name.startswith("TRL")), key=lambda name: medians[name]["speed"], default=None
    )
    return {name: result for name, result in medians.items() if name == best or not name.startswith("TRL")}


def main() -> None:
    arguments = _arguments()
    dtype = DEVICE.choose_dtype(arguments.dtype)
    dtype_name, rate = str(dtype).removeprefix("torch."), matmul_rate(dtype)
    print(f"{common.hardware()}; {dtype_name}; large matrix products run at {rate / 1e9:,.0f} GFLOP/s\n")
    columns = ("Tokens/s", "Lorakeet's lead", "First step", "Peak memory", "Final loss", "Matmul share")
    common.print_row("Workload", "Trainer", *columns, header=True)
    results = json.loads(arguments.results.read_text()) if arguments.results and arguments.results.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        uri = arguments.model or str(
            common.write_model(scratch / "model", shapes.LLAMA3_8B if GPU else shapes.SMOLLM2_135M)
        )
        if arguments.gpu_gib:
            taken = torch.cuda.mem_get_info()[0] - int(arguments.gpu_gib * 2**30)
            _ballast = torch.empty(taken, dtype=torch.uint8, device=DEVICE.torch_device)
        usual = [arguments.data.stem] if arguments.data else WORKLOADS + methods.METHODS
        for workload in arguments.workloads or usual:
            rows = _rows(workload, uri, arguments, scratch)
            for quantization in arguments.quantization:
                label = f"{workload}, {dtype_name if quantization == 'none' else quantization}"
                model = {"uri": uri, "dtype": dtype_name, "quantization": quantization}
                results[label] = found = compare(workload, model, rows, arguments, scratch)
                for name, r in found.items():
                    lead = "" if name == "Lorakeet" else f"{found['Lorakeet']['speed'] / r['speed']:.2f}x"
                    sizes = f"{r['first']:.0f} s", f"{r['peak'] / 2**30:.2f} GiB"
                    common.print_row(
                        label,
                        name,
                        f"{r['speed']:,.0f}",
                        lead,
                        *sizes,
                        f"{r['loss']:.4f}",
                        f"{r['operations'] / rate:.0%}" if r["operations"] else "",
                    )
    if arguments.results:
        arguments.results.write_text(json.dumps(results, indent=1) + "\n")
        draw_chart(results, common.hardware(), arguments.results.with_suffix(".svg"))


if __name__ == "__main__":
    main()
