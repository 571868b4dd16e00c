"""The check's memory estimate against measured peaks: of the process on a CPU, of the allocator on a GPU."""

import random
import tempfile
from pathlib import Path

import torch

from benchmarks import common, shapes
from lorakeet.base import Json, quantity_value
from lorakeet.placement import GPU_OVERHEAD

GPU = torch.cuda.is_available()
_RECOMPUTE: Json = {"activationCheckpointing": "always"}
_OFFLOAD = _RECOMPUTE | (
    {"offload": "cpu", "maxMemory": {"gpu": "1Mi"}} if GPU else {"offload": "disk", "maxMemory": {"cpu": "1Mi"}}
)
_SMALL: dict[str, Json] = {
    "float32": {"model": {"dtype": "float32"}},
    "bfloat16, rank 64, dropout": {"lora": {"rank": 64, "dropout": 0.1}},
    "nf4": {"model": {"quantization": "nf4"}},
}
# Where the weights are most of the memory, so the peak also shows what loading holds.
_LARGE: dict[str, Json] = {
    "bfloat16, recomputed": {"runtime": _RECOMPUTE},
    "int8, recomputed": {"model": {"quantization": "int8"}, "runtime": _RECOMPUTE},
    "bfloat16, recomputed, offloaded": {"runtime": _OFFLOAD},
}
# Name, shape, tokens in an example, and cases.
GROUPS = (
    [("8B", shapes.LLAMA3_8B, 2048, _SMALL | _LARGE | {"nf4, recomputed": _SMALL["nf4"] | {"runtime": _RECOMPUTE}})]
    if GPU
    else [("135M", shapes.SMOLLM2_135M, 512, _SMALL), ("1.1B", shapes.TINYLLAMA_1B, 64, _LARGE)]
)


def measure(model: Path, length: int, case: Json, scratch: Path) -> tuple[float, float]:
    draw = random.Random(0)
    rows = common.write_rows(
        scratch / "rows.jsonl", [common.token_row(draw, length // 2, length // 2) for _ in range(2)]
    )
    # Stated, because on a GPU the estimate is for the smallest cut and training would take the largest.
    runtime = {"activationCheckpointing": "never", "microBatchTokens": length} | case.get("runtime", {})
    spec = {"runtime": runtime, "lora": case.get("lora", {}), "training": {"batchSize": 1}}
    source = {"uri": str(model), "dtype": "bfloat16"} | case.get("model", {})
    manifest = common.write_manifest(scratch, source, {"uri": str(rows)}, **spec)
    run = common.in_new_process("benchmarks.contenders", "lorakeet", manifest)
    return quantity_value(run["estimate"]["gpuMemory" if GPU else "hostMemory"]), run["peak"] + GPU * GPU_OVERHEAD


def main() -> None:
    print(f"{common.hardware()}\n")
    common.print_row("Model, tokens", "Setting", "Estimate", "Peak", "Estimate / peak", header=True)
    for name, shape, length, cases in GROUPS:
        with tempfile.TemporaryDirectory() as folder:
            model = common.write_model(Path(folder, "model"), shape)
            for setting, case in cases.items():
                estimate, peak = measure(model, length, case, Path(folder))
                sizes = (f"{size / 2**30:.2f} GiB" for size in (estimate, peak))
                common.print_row(f"{name}, {length}", setting, *sizes, f"{estimate / peak:.2f}")


if __name__ == "__main__":
    main()
