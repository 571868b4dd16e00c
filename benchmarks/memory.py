"""The check's memory estimate against measured peaks: of the process on a CPU, of the allocator on a GPU."""

import random
import tempfile
from pathlib import Path

import torch

from benchmarks import common, shapes
from lorakeet.base import Json, quantity_value
from lorakeet.placement import GPU_OVERHEAD

GPU = torch.cuda.is_available()
LENGTH = 2048 if GPU else 512
_RECOMPUTE: Json = {"activationCheckpointing": "always"}
_OFFLOAD = _RECOMPUTE | (
    {"offload": "cpu", "maxMemory": {"gpu": "1Mi"}} if GPU else {"offload": "disk", "maxMemory": {"cpu": "1Mi"}}
)
CASES: dict[str, Json] = {
    "float32": {"model": {"dtype": "float32"}},
    "bfloat16": {},
    "bfloat16, rank 64, dropout": {"lora": {"rank": 64, "dropout": 0.1}},
    "nf4": {"model": {"quantization": "nf4"}},
    "int8, recomputed": {"model": {"quantization": "int8"}, "runtime": _RECOMPUTE},
    "float32, recomputed": {"model": {"dtype": "float32"}, "runtime": _RECOMPUTE},
    "float32, recomputed, offloaded": {"model": {"dtype": "float32"}, "runtime": _OFFLOAD},
}


def main() -> None:
    print(f"{common.hardware()}\n")
    common.print_row("Setting", "Estimate", "Peak", "Estimate / peak", header=True)
    with tempfile.TemporaryDirectory() as folder:
        scratch, draw = Path(folder), random.Random(0)
        base = {
            "uri": str(common.write_model(scratch / "model", shapes.LLAMA3_8B if GPU else shapes.SMOLLM2_135M)),
            "dtype": "bfloat16",
        }
        rows = common.write_rows(
            scratch / "rows.jsonl", [common.token_row(draw, LENGTH // 2, LENGTH // 2) for _ in range(3)]
        )
        for name, case in CASES.items():
            # Stated, because on a GPU the estimate is for the smallest cut and training would take the largest.
            runtime = {"activationCheckpointing": "never", "microBatchTokens": LENGTH} | case.get("runtime", {})
            spec = {"runtime": runtime, "lora": case.get("lora", {}), "training": {"batchSize": 1}}
            manifest = common.write_manifest(scratch, base | case.get("model", {}), {"uri": str(rows)}, **spec)
            run = common.in_new_process("benchmarks.contenders", "lorakeet", manifest)
            estimate = quantity_value(run["estimate"]["gpuMemory" if GPU else "hostMemory"])
            peak = run["peak"] + (GPU_OVERHEAD if GPU else 0)
            common.print_row(name, f"{estimate / 2**30:.2f} GiB", f"{peak / 2**30:.2f} GiB", f"{estimate / peak:.2f}")


if __name__ == "__main__":
    main()
