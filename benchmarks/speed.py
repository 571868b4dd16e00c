"""Training speed and memory against transformers.Trainer and TRL: whole runs, taken in turn, each in a new process."""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from benchmarks import common, images, methods, shapes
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
IMAGES = "images"
# The shape, and the tiles on an image's longer side. One tile is what examples/images.yaml trains on.
VISION_MODEL = (shapes.IDEFICS3_8B, 2) if GPU else (shapes.SMOLVLM_256M, 1)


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
    parser.add_argument("--workloads", nargs="+", choices=[*WORKLOADS, *methods.METHODS, IMAGES])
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
    arguments = parser.parse_args()
    is_generated = not (arguments.model or arguments.data)
    if IMAGES in (arguments.workloads or ()) and not is_generated:
        parser.error(f"the workload {IMAGES} has a model and rows of its own, so leave out --model and --data")
    usual = [*WORKLOADS, *methods.METHODS, *[IMAGES] * is_generated]
    arguments.workloads = arguments.workloads or ([arguments.data.stem] if arguments.data else usual)
    return arguments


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
    """Under GRPO each row makes several answers, and a CPU is slow at images, so those steps have fewer rows."""
    return max(arguments.batch_size // {"grpo": 2, IMAGES: 1 if GPU else 4}.get(workload, 1), 1)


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
    is_plain_text = workload not in (*methods.METHODS, IMAGES)
    if is_plain_text:
        contenders["Trainer"] = ("trainer", {"per_device_train_batch_size": size, "gradient_checkpointing": True})
    # Under GRPO a pass is of answers, and not of prompts.
    rows = size * methods.GENERATIONS if workload == "grpo" else size
    for count in (count for count in arguments.trl_rows if rows % count == 0):
        settings = {"per_device_train_batch_size": count, "gradient_checkpointing": False}
        contenders[f"TRL, {count} a pass"] = ("trl", settings)
        if count > 1 and is_plain_text:
            contenders[f"TRL, {count} a pass, padding-free"] = ("trl", settings | {"padding_free": True})
    if GPU and rows not in arguments.trl_rows:  # The settings above may not fit there, and none takes a whole step.
        contenders["TRL, recomputing"] = ("trl", {"per_device_train_batch_size": size, "gradient_checkpointing": True})
    return contenders


def _tokens(workload: str, rows: list[Json], steps: list[Json]) -> float:
    """Returns the tokens of these rows. A pair counts as two whole sequences, and under GRPO only answers count."""
    if workload == "grpo":
        return len(rows) * methods.GENERATIONS * statistics.fmean(step["answerTokens"] for step in steps)
    return sum(len(one["labels"]) for row in rows for one in (row.values() if workload == "dpo" else [row]))


def _in_order(rows: list[Json], training: Json) -> list[Json]:
    """Returns the rows of every step, as Lorakeet takes them."""
    schedule = Schedule(Training.model_validate(training), len(rows))
    return [rows[index] for step in range(1, schedule.total + 1) for index in schedule.examples_of(step)]


def _run(name: str, who: str, settings: Json, manifest: Path) -> Json | None:
    """Returns what a contender measured, or None if a peer ran out of memory."""
    try:
        return common.in_new_process("benchmarks.contenders", who, manifest, json.dumps(settings))
    except RuntimeError as error:
        if who == "lorakeet" or "out of memory" not in str(error):
            raise
        print(f"{name} ran out of memory", file=sys.stderr)
        return None


def compare(
    workload: str, model: Json, rows: list[Json], arguments: argparse.Namespace, scratch: Path
) -> dict[str, Json]:
    size = _batch_size(workload, arguments)
    training = {"batchSize": size, "maxLength": max(arguments.length, 4096)}
    spec: Json = {"training": training, "method": methods.method_of(workload, arguments.length // 4)}
    rows = methods.paired(rows) if workload == "dpo" else rows
    ordered = _in_order(rows, training)
    files = [
        common.write_rows(scratch / name, content) for name, content in (("ours.jsonl", rows), ("peers.jsonl", ordered))
    ]
    runs: dict[str, list[Json]] = {}
    operations = 0 if spec["method"] else needed_operations(model["uri"], ordered[size:])
    for _ in range(arguments.rounds):
        for name, (who, settings) in _contenders(workload, arguments, size).items():
            manifest = common.write_manifest(scratch, model, {"uri": str(files[who != "lorakeet"])}, **spec)
            if not (run := _run(name, who, settings, manifest)):
                continue
            first, last = run["steps"][0], run["steps"][-1]
            rates = {
                "speed": _tokens(workload, ordered[size:], run["steps"][1:]) / (last["at"] - first["at"]),
                "operations": operations / (last["at"] - first["at"]),
            }
            runs.setdefault(name, []).append(rates | {"first": first["at"], "peak": run["peak"], "loss": last["loss"]})
    return _summary(workload, runs)


def _fastest_on_images(
    model: Json, rows: Path, arguments: argparse.Namespace, training: Json
) -> dict[str, tuple[str, Json]]:
    """Returns TRL's fastest setting on one epoch's rows, or nothing if none fits. Workers are tried on the best one."""
    peers = _contenders(IMAGES, arguments, training["batchSize"])
    del peers["Lorakeet"]
    speeds: dict[str, float] = {}

    def try_out(name: str) -> None:
        manifest = common.write_manifest(rows.parent, model, {"uri": str(rows)}, training=training)
        if run := _run(name, *peers[name], manifest):
            speeds[name] = images.speed(run["steps"], arguments.steps)
            print(f"{name}: {speeds[name]:,.0f} in a trial", file=sys.stderr)

    for name in peers:
        try_out(name)
    if not speeds:
        return {}
    best = max(speeds, key=speeds.__getitem__)
    workers = min(os.cpu_count() or 1, 8)
    peers[name := f"{best}, {workers} workers"] = "trl", peers[best][1] | {"dataloader_num_workers": workers}
    try_out(name)
    best = max(speeds, key=speeds.__getitem__)
    return {best: peers[best]}


def compare_on_images(model: Json, arguments: argparse.Namespace, scratch: Path) -> dict[str, dict[str, Json]]:
    """Returns a run's first epoch, in which both trainers encode every image, and apart from it the whole run."""
    training = {"batchSize": _batch_size(IMAGES, arguments), "maxLength": 4096, "epochs": images.EPOCHS}
    rows = list(images.rows(arguments.steps * training["batchSize"], scratch))
    ordered = _in_order(rows, training)
    contents = {"ours.jsonl": rows, "peers.jsonl": ordered, "trial.jsonl": ordered[: len(rows)]}
    *files, trial = (common.write_rows(scratch / name, content) for name, content in contents.items())
    contenders: dict[str, tuple[str, Json]] = {"Lorakeet": ("lorakeet", {})}
    contenders |= _fastest_on_images(model, trial, arguments, training)
    spans = {f"{IMAGES}, first epoch": 1, f"{IMAGES}, {images.EPOCHS} epochs": images.EPOCHS}
    runs: dict[str, dict[str, list[Json]]] = {label: {} for label in spans}
    tokens = set()
    for _ in range(arguments.rounds):
        for name, (who, settings) in contenders.items():
            manifest = common.write_manifest(scratch, model, {"uri": str(files[who != "lorakeet"])}, training=training)
            if not (run := _run(name, who, settings, manifest)):
                continue
            tokens.add(tuple(step["tokens"] for step in run["steps"]))
            for label, epochs in spans.items():
                steps = run["steps"][: epochs * arguments.steps]
                rates = {"speed": images.speed(steps, arguments.steps), "operations": 0}
                others = {"first": steps[0]["at"], "peak": run["peak"], "loss": steps[-1]["loss"]}
                runs[label].setdefault(name, []).append(rates | others)
    if len(tokens) > 1:
        sys.exit(f"the steps' tokens differ, so the runs do not compare: {tokens}")
    return {label: _summary(IMAGES, found) for label, found in runs.items()}


def _summary(workload: str, runs: dict[str, list[Json]]) -> dict[str, Json]:
    """Returns each contender's medians, with only the fastest of TRL's settings. Exits if the losses differ."""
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


def _print_rows(label: str, found: dict[str, Json], rate: float) -> None:
    for name, r in found.items():
        lead = "" if name == "Lorakeet" else f"{found['Lorakeet']['speed'] / r['speed']:.2f}x"
        sizes = f"{r['first']:.0f} s", f"{r['peak'] / 2**30:.2f} GiB"
        share = f"{r['operations'] / rate:.0%}" if r["operations"] else ""
        common.print_row(label, name, f"{r['speed']:,.0f}", lead, *sizes, f"{r['loss']:.4f}", share)


def _write_models(arguments: argparse.Namespace, scratch: Path) -> dict[str, str]:
    """Returns the URI of each workload's model."""
    uris = {}
    if of_text := [workload for workload in arguments.workloads if workload != IMAGES]:
        shape = shapes.LLAMA3_8B if GPU else shapes.SMOLLM2_135M
        uris = dict.fromkeys(of_text, arguments.model or str(common.write_model(scratch / "model", shape)))
    if IMAGES in arguments.workloads:
        uris[IMAGES] = str(images.write_model(scratch / "vision-model", *VISION_MODEL))
    return uris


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
        uris = _write_models(arguments, scratch)
        if arguments.gpu_gib:
            taken = torch.cuda.mem_get_info()[0] - int(arguments.gpu_gib * 2**30)
            _ballast = torch.empty(taken, dtype=torch.uint8, device=DEVICE.torch_device)
        for workload in arguments.workloads:
            for quantization in arguments.quantization:
                model = {"uri": uris[workload], "dtype": dtype_name, "quantization": quantization}
                if workload == IMAGES:
                    compared = compare_on_images(model, arguments, scratch)
                else:
                    rows = _rows(workload, uris[workload], arguments, scratch)
                    compared = {workload: compare(workload, model, rows, arguments, scratch)}
                for name, found in compared.items():
                    label = f"{name}, {dtype_name if quantization == 'none' else quantization}"
                    results[label] = found
                    _print_rows(label, found, rate)
    if arguments.results:
        arguments.results.write_text(json.dumps(results, indent=1) + "\n")
        draw_chart(results, common.hardware(), arguments.results.with_suffix(".svg"))


if __name__ == "__main__":
    main()
