"""The export's peak memory as the model grows, against peft's `merge_and_unload`. Each merge is a new process.

Usage: python -m benchmarks.merge [WHO ...], where WHO is Lorakeet, peft, a quantization of the GGUF export, or push,
which sends a stored merged model to a registry on the loopback address.
"""

import json
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

from benchmarks import common, shapes
from hack import tools
from hack.control_plane import free_port, running
from lorakeet import load_manifest
from lorakeet.base import Json
from lorakeet.memory import MERGED_SHARD_BYTES
from lorakeet.output import Gguf, Publication, Quantization
from lorakeet_trainer.process.startup import import_libraries

MODELS = {
    "TinyLlama": shapes.TINYLLAMA_1B,
    "TinyLlama, 88 layers": shapes.TINYLLAMA_1B | {"num_hidden_layers": 88},
    "Llama 3 70B, 2 layers": shapes.LLAMA3_70B | {"num_hidden_layers": 2},
}
EXPORTS: dict[str, Json] = {"Lorakeet": {"merge": True}}
EXPORTS |= {kind: {"gguf": Gguf(quantization=kind)} for kind in get_args(Quantization)}


@contextmanager
def registry(folder: Path) -> Iterator[str]:
    """Starts a registry that stores in the folder, and yields its address."""
    host = f"127.0.0.1:{free_port()}"
    settings = {"version": 0.1, "storage": {"filesystem": {"rootdirectory": str(folder)}}, "http": {"addr": host}}
    (folder / "config.json").write_text(json.dumps(settings))
    with running([tools.registry(), "serve", folder / "config.json"], folder / "log"):
        yield host


def merge(who: str, manifest: Path) -> Json:
    import_libraries()
    from lorakeet_trainer.export.stage import export
    from lorakeet_trainer.process.reporter import Reporter

    spec = load_manifest(manifest).spec
    (adapter,) = Path(spec.output.uri).glob("*/adapter")
    started = time.monotonic()
    if who in EXPORTS:
        spec = spec.model_copy(update={"output": spec.output.model_copy(update=EXPORTS[who])})
        export(spec, adapter.parent.name, Reporter(), Path(tempfile.mkdtemp(dir=manifest.parent)))
    elif who == "push":
        with registry(Path(tempfile.mkdtemp(dir=adapter.parent, prefix="registry"))) as host:
            target = Publication.model_validate({"uri": f"oci://{host}/model", "content": "merged", "plainHttp": True})
            spec = spec.model_copy(update={"output": spec.output.model_copy(update={"publish": [target]})})
            export(spec, adapter.parent.name, Reporter(), Path(tempfile.mkdtemp(dir=manifest.parent)))
    else:
        import peft

        model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype="auto")
        model.merge_and_unload().save_pretrained(adapter.parent / "merged", max_shard_size=MERGED_SHARD_BYTES)
    seconds = time.monotonic() - started
    return {"seconds": seconds, "peak": common.peak_host_bytes()}


def main(contenders: list[str]) -> None:
    print(f"{common.hardware()}\n")
    common.print_row("Model", "Weights", "Export", "Seconds", "Peak memory", header=True)
    for name, shape in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            model = common.write_model(scratch / "model", shape)
            size = sum(path.stat().st_size for path in model.glob("*.safetensors"))
            rows = common.write_rows(scratch / "rows.jsonl", [common.token_row(random.Random(0), 4, 4)])
            manifest = common.write_manifest(scratch, {"uri": str(model), "dtype": "bfloat16"}, {"uri": str(rows)})
            common.in_new_process("benchmarks.contenders", "lorakeet", manifest)
            for who in contenders:
                if who == "push":
                    common.in_new_process("benchmarks.merge", "Lorakeet", manifest)
                run = common.in_new_process("benchmarks.merge", who, manifest)
                for made in [path for name in ("merged", "gguf", "registry*") for path in scratch.glob(f"*/*/{name}")]:
                    shutil.rmtree(made)
                figures = f"{run['seconds']:.0f}", f"{run['peak'] / 2**30:.2f} GiB"
                common.print_row(name, f"{size / 2**30:.2f} GiB", who, *figures)


if __name__ == "__main__":
    if sys.argv[-1].endswith(".json"):
        print("\n" + json.dumps(merge(sys.argv[1], Path(sys.argv[2]))))
    else:
        main(sys.argv[1:] or [*EXPORTS, "push", "peft"])
