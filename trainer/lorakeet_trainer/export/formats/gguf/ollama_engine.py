"""This module warns where Ollama's own engine, which it uses for Qwen 3 and Gemma 3, differs from llama.cpp."""

import itertools
from collections.abc import Callable

from lorakeet_trainer.export.formats.gguf.architecture import Architecture

_REASON = "OllamaAnswersDiffer"
# A byte-level vocabulary spells bytes with these letters, and that engine reads them so in an added token too.
_BYTE_LETTERS = range(0x80, 0x144)


def warn_of_ollamas_engine(architecture: Architecture, added: list[str], notify: Callable[[str, str], None]) -> None:
    """`added` is the job's `addTokens`, in the order of their ids."""
    kind = architecture.family.architecture
    if kind not in ("qwen3", "gemma3"):
        return
    if architecture.metadata.get(f"{kind}.rope.scaling.type") == "yarn":
        notify(_REASON, "Ollama computes Qwen 3's yarn scaling otherwise than it was trained; serve with llama-server")
    if pair := next(((short, long) for short, long in itertools.combinations(added, 2) if short in long), None):
        cause = f"Ollama would find {pair[0]} inside {pair[1]}"
        notify(_REASON, f"{cause}; list the longer one first in tokenizer.addTokens, or serve with llama-server")
    garbled = [token for token in added if any(ord(letter) in _BYTE_LETTERS for letter in token)]
    if garbled and kind == "qwen3":
        notify(_REASON, f"Ollama garbles the added token {garbled[0]}; spell it in ASCII, or serve with llama-server")
