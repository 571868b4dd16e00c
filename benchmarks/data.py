"""How the check scales with the number of rows, and its speed against TRL's preparation of the same rows.

Usage: python -m benchmarks.data [text|images]
"""

import json
import random
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from benchmarks import common, images, shapes
from lorakeet import load_manifest
from lorakeet.base import Json

SMALL, LARGE = 100_000, 1_000_000
FEW_IMAGES, MANY_IMAGES = 1_000, 10_000
_ONE_LAYER = {"num_hidden_layers": 1}
_TINY_VISION = shapes.SMOLVLM_256M | {
    part: shapes.SMOLVLM_256M[part] | _ONE_LAYER for part in ("text_config", "vision_config")
}


def conversations(count: int) -> Iterator[Json]:
    draw, words = random.Random(0), common.words()
    for _ in range(count):
        texts = (" ".join(draw.choices(words, k=draw.randint(5, 40))) for _ in range(2))
        yield {
            "messages": [
                {"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=True)
            ]
        }


def lorakeet_work(manifest: Path) -> Callable[[], object]:
    from lorakeet_trainer.check import check
    from lorakeet_trainer.process.reporter import Reporter

    return lambda: check(load_manifest(manifest), Reporter(), manifest.parent)


def trl_work(manifest: Path, processes: int | None = None) -> Callable[[], object]:
    import datasets
    import transformers
    import trl

    spec = load_manifest(manifest).spec
    model = transformers.AutoModelForCausalLM.from_pretrained(spec.model.uri)
    settings = trl.SFTConfig(str(manifest.parent), use_cpu=True, bf16=False, report_to=[], dataset_num_proc=processes)
    trainer = trl.SFTTrainer
    return lambda: trainer(
        model, settings, train_dataset=datasets.Dataset.from_json(spec.datasets[0].uri, cache_dir=manifest.parent)
    )


def measure(work: Callable[[], object]) -> Json:
    """The heap is the process's memory that no file backs, so it includes the tokenizer's, which Python cannot see."""
    heaps, process = [0], psutil.Process()

    def sample() -> None:
        while True:
            memory = process.memory_info()
            heaps[0] = max(heaps[0], memory.rss - memory.shared)
            time.sleep(0.1)

    threading.Thread(target=sample, daemon=True).start()
    started = time.perf_counter()
    work()
    return {"seconds": time.perf_counter() - started, "heap": heaps[0]}


def write_image_rows(folder: Path, count: int) -> dict[str, Path]:
    """Returns two files of the same rows. One has the images' paths, and one their bytes, as `datasets` writes them."""
    import pyarrow
    import pyarrow.parquet

    rows = list(images.rows(count, folder, (256, 256), grain=1))
    stored = [
        row | {"images": [{"bytes": (folder / name).read_bytes(), "path": name} for name in row["images"]]}
        for row in rows
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(stored), folder / "rows.parquet", row_group_size=100)
    return {"Paths": common.write_rows(folder / "rows.jsonl", rows), "Bytes in Parquet": folder / "rows.parquet"}


def on_images() -> None:
    common.print_row("A different image in each row", "Rows", "Images", "Seconds", "Peak heap", header=True)
    heaps: dict[str, list[int]] = {}
    for count in (FEW_IMAGES, MANY_IMAGES):
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            model = images.write_model(scratch / "model", _TINY_VISION, 1)
            for form, rows in write_image_rows(scratch, count).items():
                manifest = common.write_manifest(scratch, {"uri": str(model)}, {"uri": str(rows)})
                result = common.in_new_process("benchmarks.data", "Lorakeet", manifest)
                heaps.setdefault(form, []).append(result["heap"])
                size = sum(file.stat().st_size for file in scratch.glob("*.jpg"))
                figures = f"{size / 2**20:.0f} MiB", f"{result['seconds']:.1f}", f"{result['heap'] / 2**20:.0f} MiB"
                common.print_row(form, f"{count:,}", *figures)
    print()
    for form, (small, large) in heaps.items():
        print(f"{form}, ten times the rows: {large / small:.2f}x the heap.")


def on_text() -> None:
    common.print_row("", "Rows", "Seconds", "Peak heap", header=True)
    results = []
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        model = common.write_model(scratch / "model", shapes.SMOLLM2_135M | _ONE_LAYER)
        for who, count in (("Lorakeet", SMALL), ("Lorakeet", LARGE), ("TRL", SMALL), ("TRL on all cores", SMALL)):
            rows = common.write_rows(scratch / "rows.jsonl", conversations(count))
            manifest = common.write_manifest(scratch, {"uri": str(model)}, {"uri": str(rows)})
            results.append(result := common.in_new_process("benchmarks.data", who, manifest))
            common.print_row(who, f"{count:,}", f"{result['seconds']:.1f}", f"{result['heap'] / 2**20:.0f} MiB")
    small, large, *peers = results
    growth = {key: large[key] / small[key] for key in small}
    print(f"\nTen times the rows: {growth['seconds']:.1f}x the time, {growth['heap']:.2f}x the heap.")
    print(
        "TRL takes {:.1f}x as long, and {:.1f}x on all cores.".format(*(p["seconds"] / small["seconds"] for p in peers))
    )


def main(cases: list[str]) -> None:
    known = {"text": on_text, "images": on_images}
    if unknown := set(cases) - known.keys():
        sys.exit(f"there is no case {min(unknown)}; name text or images, or nothing for both")
    print(common.hardware())
    for case in cases or known:
        print()
        known[case]()


if __name__ == "__main__":
    if len(sys.argv) > 2:
        who, path = sys.argv[1], Path(sys.argv[2])
        work = (
            lorakeet_work(path) if who == "Lorakeet" else trl_work(path, None if who == "TRL" else psutil.cpu_count())
        )
        print("\n" + json.dumps(measure(work)))
    else:
        main(sys.argv[1:])
