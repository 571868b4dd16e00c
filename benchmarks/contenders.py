"""One training run in this process, by Lorakeet or by a peer. Prints what it measured.

Usage: python -m benchmarks.contenders lorakeet MANIFEST, or trainer|trl MANIFEST SETTINGS. For a peer, the manifest's
data set holds token ids and labels in the order in which Lorakeet takes them, so that all train on the same steps.
Rows with images are conversations instead, since TRL runs the processor as it makes each batch.
"""

import io
import json
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks import images
from benchmarks.common import peak_bytes
from benchmarks.methods import REWARD, halves
from lorakeet import Spec, load_manifest
from lorakeet.base import Json
from lorakeet_trainer.process.startup import import_libraries
from lorakeet_trainer.storage.metrics import MetricsRow


def run_lorakeet(manifest: Path) -> Json:
    import_libraries()
    from lorakeet_cli.main import main
    from lorakeet_trainer.train.progress import Display

    steps: list[Json] = []
    show = Display.show

    def timed(self: Display, progress: Any, row: MetricsRow) -> None:
        tokens = row["tokens"] + (steps[-1]["tokens"] if steps else 0)
        steps.append(_step(row["loss"], row.get("answerTokens"), tokens))
        show(self, progress, row)

    Display.show = timed  # type: ignore[method-assign]
    with redirect_stdout(io.StringIO()) as status:
        if main(["run", str(manifest), "--json", "--processes", "1"]):
            sys.exit(1)
    return {"steps": steps, "estimate": json.loads(status.getvalue())["estimate"]}


def _step(loss: float, answer_tokens: float | None, tokens: float | None) -> Json:
    """Returns the record of a step that has just ended. `tokens` counts those of the whole run so far."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    at = time.time() - psutil.Process().create_time()
    return {"loss": loss, "answerTokens": answer_tokens, "tokens": tokens, "at": at}


def _load_with_peft(spec: Spec, has_images: bool) -> tuple[Any, Any]:
    import peft
    import transformers

    dtype, source = getattr(torch, spec.model.dtype), spec.model.uri.removeprefix("hf://")
    loading = {"dtype": dtype, "device_map": {"": 0 if torch.cuda.is_available() else "cpu"}}
    if spec.model.quantization == "nf4":
        loading["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=images.UNQUANTIZED if has_images else None,
        )
    if has_images:
        model = transformers.AutoModelForImageTextToText.from_pretrained(source, **loading)
        tokenizer = transformers.AutoProcessor.from_pretrained(source)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(source, **loading)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    layers = images.LANGUAGE_LAYERS if has_images else "all-linear"
    torch.manual_seed(spec.training.seed)
    lora = peft.LoraConfig(r=spec.lora.rank, lora_alpha=spec.lora.alpha, target_modules=layers, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, lora), tokenizer


def _load_with_unsloth(spec: Spec, recompute: bool) -> tuple[Any, Any]:
    from unsloth import FastLanguageModel

    shared = {"use_gradient_checkpointing": recompute and "unsloth", "max_seq_length": spec.training.max_length}
    model, tokenizer = FastLanguageModel.from_pretrained(
        spec.model.uri.removeprefix("hf://"),
        dtype=getattr(torch, spec.model.dtype),
        load_in_4bit=spec.model.quantization == "nf4",
        **shared,
    )
    return FastLanguageModel.get_peft_model(model, r=spec.lora.rank, lora_alpha=spec.lora.alpha, **shared), tokenizer


def _trainer_of_method(spec: Spec, model: Any, tokenizer: Any, rows: list[Json], arguments: Json, timer: Any) -> Any:
    import datasets
    import trl

    shared = {"processing_class": tokenizer, "callbacks": [timer]}
    if not (grpo := spec.grpo):
        tokens = [
            {"prompt_ids": halves(row["chosen"])[0]} | {f"{name}_ids": halves(one)[1] for name, one in row.items()}
            for row in rows
        ]
        on_tokens = type("OnTokens", (trl.DPOTrainer,), {"_prepare_dataset": lambda _, dataset, *__: dataset})
        config = trl.DPOConfig(max_length=None, **arguments)
        return on_tokens(model, args=config, train_dataset=datasets.Dataset.from_list(tokens), **shared)

    names: Json = {}
    exec(REWARD, names)

    def reward(completions: list[str], **_: Any) -> list[float]:
        return [names["grade"](text, None, None) for text in completions]

    def read_prompts(_: Any, prompts: list[str]) -> Any:
        return [json.loads(prompt) for prompt in prompts], None, {}

    # TRL is given each prompt's tokens as text, and reads them back in place of tokenizing.
    prompts = datasets.Dataset.from_list([{"prompt": json.dumps(halves(row)[0])} for row in rows])
    on_tokens = type("OnTokens", (trl.GRPOTrainer,), {"_tokenize_prompts": read_prompts})
    passes = spec.training.batch_size * grpo.generations // arguments["per_device_train_batch_size"]
    sampling = {"num_generations": grpo.generations, "max_completion_length": grpo.max_new_tokens}
    config = trl.GRPOConfig(**arguments | sampling | {"gradient_accumulation_steps": passes, "shuffle_dataset": False})
    return on_tokens(model, reward, config, prompts, **shared)


def run_peer(name: str, manifest: Path, settings: Json) -> Json:
    import datasets
    import transformers

    spec = load_manifest(manifest).spec
    file = Path(spec.datasets[0].uri)
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    has_images = "images" in rows[0]
    if name == "unsloth":
        model, tokenizer = _load_with_unsloth(spec, settings["gradient_checkpointing"])
    else:
        model, tokenizer = _load_with_peft(spec, has_images)
    steps = []

    class Timer(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: Json, **__: Any) -> None:
            if "loss" in logs:
                steps.append(_step(logs["loss"], logs.get("completions/mean_length"), logs.get("num_tokens")))

    arguments = {
        "output_dir": str(manifest.parent),
        "num_train_epochs": 1,
        "gradient_accumulation_steps": spec.training.batch_size // settings["per_device_train_batch_size"],
        "learning_rate": spec.training.learning_rate,
        "lr_scheduler_type": "cosine",
        "warmup_steps": spec.training.warmup_ratio,
        "train_sampling_strategy": "sequential",
        "bf16": spec.model.dtype == "bfloat16",
        "use_cpu": not torch.cuda.is_available(),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
    } | settings
    if spec.method:
        _trainer_of_method(spec, model, tokenizer, rows, arguments, Timer()).train()
        return {"steps": steps}
    dataset = images.peer_dataset(rows, file.parent) if has_images else datasets.Dataset.from_list(rows)
    shared = {"train_dataset": dataset, "callbacks": [Timer()]}
    if name in ("trl", "unsloth"):
        import trl

        trl.SFTTrainer(model, trl.SFTConfig(max_length=None, **arguments), processing_class=tokenizer, **shared).train()
    else:
        padding = transformers.DataCollatorForSeq2Seq(tokenizer)
        transformers.Trainer(model, transformers.TrainingArguments(**arguments), padding, **shared).train()
    return {"steps": steps}


if __name__ == "__main__":
    who, path = sys.argv[1], Path(sys.argv[2])
    measured = run_lorakeet(path) if who == "lorakeet" else run_peer(who, path, json.loads(sys.argv[3]))
    print("\n" + json.dumps(measured | {"peak": peak_bytes()}))
