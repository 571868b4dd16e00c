"""What the benchmarks share: random models, generated rows, and measuring a process."""

import copy
import json
import os
import platform
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from lorakeet.base import Json

_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def words(count: int = 5000) -> list[str]:
    draw = random.Random(0)
    return ["".join(draw.choices("etaoinshrdlucmf", k=draw.randint(2, 8))) for _ in range(count)]


def write_tokenizer(folder: Path) -> None:
    """Writes a tokenizer for `words`, with a chat template."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options: Json = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    trainer = trainers.BpeTrainer(special_tokens=["<|im_start|>", "<|im_end|>"], **options)
    backend.train_from_iterator([" ".join(words())], trainer)
    special = {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>", "chat_template": _CHATML}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)


def write_model(folder: Path, shape: Json) -> Path:
    """Writes random bfloat16 weights, as published models store them, and a tokenizer."""
    write_tokenizer(folder)
    return write_weights(folder, shape, transformers.AutoModelForCausalLM)


def write_weights(folder: Path, shape: Json, model_class: Any) -> Path:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = transformers.AutoConfig.for_model(**copy.deepcopy(shape))
        model_class.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    return folder


def token_row(draw: random.Random, prompt: int, answer: int) -> Json:
    ids = [draw.randrange(2, 2000) for _ in range(prompt + answer)]
    return {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}


def write_rows(path: Path, rows: Iterable[Json]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def write_manifest(scratch: Path, model: Json, dataset: Json, **spec: Any) -> Path:
    """With an output of its own, where nothing can be reused."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    spec |= {"model": model, "datasets": [dataset], "output": {"uri": str(folder / "out")}}
    job = {"apiVersion": "lorakeet.dev/v1alpha1", "kind": "FineTuneJob", "metadata": {"name": "bench"}, "spec": spec}
    (folder / "job.json").write_text(json.dumps(job))
    return folder / "job.json"


def in_new_process(module: str, *arguments: Any) -> Json:
    """Runs a module whose last line of output is JSON."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    # On a GPU, transformers would download kernels as a peer loads its model.
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "USE_HUB_KERNELS": "0"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise RuntimeError(f"{module} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def peak_host_bytes(process: int | str = "self") -> int:
    """Not `getrusage`, whose peak a process inherits from its parent."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0])


def peak_bytes() -> int:
    return torch.cuda.max_memory_reserved() if torch.cuda.is_available() else peak_host_bytes()


def hardware() -> str:
    if torch.cuda.is_available():
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    return (
        f"{os.cpu_count()} cores of {names[0]} ({torch.backends.cpu.get_cpu_capability()}), torch {torch.__version__}"
    )


def print_row(*cells: Any, header: bool = False) -> None:
    print("| " + " | ".join(map(str, cells)) + " |" + ("\n" + "|---" * len(cells) + "|" if header else ""), flush=True)
