"""The code that loads a finished adapter."""

from lorakeet.uris import split_uri
from lorakeet_trainer.storage.run_folder import Result

_EXPANDING: dict[str | None, str] = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}


def loading_code(result: Result, adapter: str) -> str:
    model = result.spec["model"]
    auto = result.training.model_class
    rows = result.training.embedding_rows
    scheme = split_uri(model["uri"])[0]
    trust = ", trust_remote_code=True" if model["trustRemoteCode"] else ""
    plain_base = result.training.plain_base
    expanding = _EXPANDING.get(result.training.stored_quantization) if plain_base == "expanded" else None
    changes = result.training.config_changes or {}
    has_images = "processor" in result.inputs
    reader = "Processor" if has_images else "Tokenizer"
    if scheme in ("hf", "") and auto == "AutoModelForCausalLM" and not (plain_base or changes or has_images):
        lines = [
            "from peft import AutoPeftModelForCausalLM",
            "from transformers import AutoTokenizer, GenerationConfig",
        ]
        lines += [f"adapter = {adapter!r}", f"model = AutoPeftModelForCausalLM.from_pretrained(adapter{trust})"]
    else:
        base = model["uri"].removeprefix("hf://") if scheme in ("hf", "") else f"a local copy of {model['uri']}"
        revision = f", revision={result.inputs['modelCommit']!r}" if scheme == "hf" else ""
        if plain_base == "original":
            base, revision = f"a 16-bit release of {model['uri']}", ""
        names = ", ".join(filter(None, (auto, f"Auto{reader}", "GenerationConfig", expanding)))
        options = f", quantization_config={expanding}(dequantize=True)" if expanding else ""
        options += f", **{changes!r}" if changes else ""
        lines = ["from peft import PeftModel", f"from transformers import {names}"]
        lines += [f"adapter = {adapter!r}", f"base = {auto}.from_pretrained({base!r}{revision}{trust}{options})"]
        lines += ["base.dequantize()"] if plain_base == "expanded" and not expanding else []
        lines += [f"base.resize_token_embeddings({rows})"] if rows else []
        lines.append("model = PeftModel.from_pretrained(base, adapter)")
    lines.append(f"{reader.lower()} = Auto{reader}.from_pretrained(adapter{trust})")
    lines.append("model.generation_config = GenerationConfig.from_pretrained(adapter)  # the stop tokens")
    if has_images and (caps := {one["images"].get("maxPixels") for one in result.spec["datasets"]} - {None}):
        lines.append(f"# It was trained on images that were scaled down to at most {max(caps):,} pixels.")
    return "\n".join(lines)
