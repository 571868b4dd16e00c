"""The code that loads a finished adapter."""

from lorakeet.uris import split_uri
from lorakeet_trainer.storage.run_folder import Result


def loading_code(result: Result, adapter: str) -> str:
    model = result.spec["model"]
    auto = result.training.model_class
    rows = result.training.embedding_rows
    scheme = split_uri(model["uri"])[0]
    trust = ", trust_remote_code=True" if model["trustRemoteCode"] else ""
    if scheme in ("hf", "") and auto == "AutoModelForCausalLM":
        lines = [
            "from peft import AutoPeftModelForCausalLM",
            "from transformers import AutoTokenizer, GenerationConfig",
        ]
        lines += [f"adapter = {adapter!r}", f"model = AutoPeftModelForCausalLM.from_pretrained(adapter{trust})"]
    else:
        base = model["uri"].removeprefix("hf://") if scheme in ("hf", "") else f"a local copy of {model['uri']}"
        revision = f", revision={result.inputs['modelCommit']!r}" if scheme == "hf" else ""
        lines = ["from peft import PeftModel", f"from transformers import {auto}, AutoTokenizer, GenerationConfig"]
        lines += [f"adapter = {adapter!r}", f"base = {auto}.from_pretrained({base!r}{revision}{trust})"]
        lines += [f"base.resize_token_embeddings({rows})"] if rows else []
        lines.append("model = PeftModel.from_pretrained(base, adapter)")
    lines.append(f"tokenizer = AutoTokenizer.from_pretrained(adapter{trust})")
    lines.append("model.generation_config = GenerationConfig.from_pretrained(adapter)  # the stop tokens")
    return "\n".join(lines)
