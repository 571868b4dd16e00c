"""The command that serves a finished run with vLLM. `make test-serving` holds it against vLLM's own code."""

import json
import shlex
from collections.abc import Iterable
from pathlib import Path

from safetensors import safe_open

from lorakeet.uris import split_uri
from lorakeet_trainer.model.towers import is_vision
from lorakeet_trainer.storage.run_folder import Result

ADAPTER = "path/to/this/folder"
BASE = "path/to/the/base"
MERGED = "path/to/the/merged/model"
_MAX_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # These are all that `--max-lora-rank` takes.
_TEMPLATE_FIELDS = ("chatTemplate", "chatTemplateFrom", "chatTemplateArgs")


def vllm_obstacles(rank: int, trains_rows: bool, saves_modules: bool, dora: bool, layers: Iterable[str]) -> list[str]:
    """Returns what keeps vLLM from loading an adapter, in words."""
    layers = list(layers)
    causes = {
        "trained embedding rows for new tokens": trains_rows,
        "modulesToSave": saves_modules,
        "DoRA": dora,
        f"a rank over {_MAX_RANKS[-1]}": rank > _MAX_RANKS[-1],
        # vLLM 0.36 only logs that it ignores Phi-3's, and answers with the rest of the adapter.
        "a fused qkv_proj": any(layer.endswith(".qkv_proj") for layer in layers),
        # vLLM takes these for some families only, behind an experimental flag, and otherwise ignores them.
        "layers in the vision tower or the projector": any(map(is_vision, layers)),
    }
    return [cause for cause, applies in causes.items() if applies]


def serving_command(result: Result, adapter: Path) -> tuple[str, str]:
    """Returns the sentences that introduce the command, and the command.

    It reads the adapter's own files, since the spec lacks what `initFrom` and `targetPattern` came to.
    """
    settings = json.loads((adapter / "adapter_config.json").read_bytes())
    rank = max([settings["r"], *(settings["rank_pattern"] or {}).values()])
    with safe_open(adapter / "adapter_model.safetensors", "pt") as tensors:
        shapes = {key: tensors.get_slice(key).get_shape() for key in tensors.keys()}  # noqa: SIM118
    layers = [key.removesuffix(".lora_A.weight") for key in shapes if key.endswith(".lora_A.weight")]
    name = result.run_id.rpartition("-")[0]
    model = result.spec["model"]
    trust = [["--trust-remote-code"]] if model["trustRemoteCode"] else []
    trains_rows = result.training.embedding_rows is not None
    found = vllm_obstacles(rank, trains_rows, bool(settings["modules_to_save"]), settings["use_dora"], layers)
    found += ["transposed experts"] if _has_transposed_experts(shapes) else []
    if found:
        advice = (
            f"vLLM cannot load an adapter with {' and '.join(found)}. Serve the merged model, which `output.merge` "
            f"writes during or after the run, and ask for the model `{name}`:"
        )
        return advice, _shell(MERGED, [["--served-model-name", name], *trust])

    base, advice = _base(result)
    options = [["--revision", result.inputs["modelCommit"]]] if base != BASE and result.inputs["modelCommit"] else []
    options += trust
    if changes := result.training.config_changes:
        options.append(["--hf-overrides", json.dumps(changes)])
    if changes := result.inputs.get("processor", {}).get("changes"):
        options.append(["--mm-processor-kwargs", json.dumps(changes)])
    options.append(["--enable-lora", "--max-lora-rank", str(min(size for size in _MAX_RANKS if size >= rank))])
    if any(key.endswith((".lora_embedding_A", ".lm_head.lora_A.weight")) for key in shapes):
        options.append(["--enable-lora-embedding-modules"])  # Without this, vLLM leaves those matrices out.
    module = f"{name}={ADAPTER}"
    if settings.get("target_parameters"):
        # vLLM expects fused experts of only a few architectures by itself.
        options.append(["--enable-mixed-moe-lora-format"])
        module = json.dumps({"name": name, "path": ADAPTER, "is_3d_lora_weight": True})
    options += [["--lora-modules", module], *_token_options(result, adapter)]
    return f"{advice}Start vLLM, and ask for the model `{name}`:", _shell(base, options)


def _base(result: Result) -> tuple[str, str]:
    """Returns vLLM's name for the base model, and a sentence about it where that is only a placeholder."""
    uri = result.spec["model"]["uri"]
    if result.training.stored_quantization not in (None, "fp8", "mxfp4"):
        return BASE, f"vLLM does not read bitsandbytes' files by itself, so `{BASE}` is a 16-bit release of the base. "
    if split_uri(uri)[0] in ("hf", ""):
        return uri.removeprefix("hf://"), ""
    return BASE, f"Copy the recipe's `model.uri` to `{BASE}`. "


def _has_transposed_experts(shapes: dict[str, list[int]]) -> bool:
    """Says whether the experts' first matrix reads another width than their last one writes, as peft has Llama 4's."""
    return any(
        shape[1] != shapes[key.replace(".base_layer.lora_A.", ".lora_B.")][0]
        for key, shape in shapes.items()
        if key.endswith(".experts.base_layer.lora_A.weight")
    )


def _token_options(result: Result, adapter: Path) -> list[list[str]]:
    """Returns the options for the template and the stop tokens, which vLLM would otherwise take from the base."""
    changes = result.spec["tokenizer"]
    if changes.get("eosToken"):
        return [["--tokenizer", ADAPTER], ["--generation-config", ADAPTER]]
    options = [["--generation-config", ADAPTER]] if "eos_token_id" in (result.training.config_changes or {}) else []
    if any(map(changes.get, _TEMPLATE_FIELDS)):
        if (adapter / "additional_chat_templates").exists():
            options.append(["--tokenizer", ADAPTER])  # `--chat-template` takes only one.
        elif (adapter / "chat_template.jinja").exists():
            options.append(["--chat-template", f"{ADAPTER}/chat_template.jinja"])
    return options


def _shell(model: str, options: list[list[str]]) -> str:
    return " \\\n  ".join(map(shlex.join, [["vllm", "serve", model], *options]))
