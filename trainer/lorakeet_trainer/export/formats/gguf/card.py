"""This module writes the GGUF file's model card."""

import json
from pathlib import Path

from lorakeet.output import Quantization, gguf_name
from lorakeet_trainer.export.bundle import MODELFILE
from lorakeet_trainer.storage.run_folder import Result
from lorakeet_trainer.storage.source import Source


def card(result: Result, source: Source, quantization: Quantization) -> str:
    file = gguf_name(result.run_id)
    job = Path(file).stem
    base = f"base_model: {json.dumps(source.public_name)}\n" if source.commit else ""
    return (
        f"---\n{base}pipeline_tag: text-generation\ntags: [lorakeet, gguf]\n---\n\n"
        f"# {result.run_id}\n\nA model with a LoRA adapter merged in, trained with Lorakeet, in {quantization}. "
        "The base model's licence applies. Run the commands in this folder.\n\n"
        f"## llama.cpp\n\n```sh\nllama-server --model {file} --alias {job}\n```\n\n"
        f'## Ollama\n\n```sh\nollama create {job} --file {MODELFILE}\nollama run {job} "Hello"\n```\n'
    )
