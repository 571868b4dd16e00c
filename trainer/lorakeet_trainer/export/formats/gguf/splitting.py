"""This module finds, from the structure of a tokenizer.json, which of llama.cpp's tokenizers cuts text as it does."""

import json

from tokenizers import Tokenizer

from lorakeet.base import Json
from lorakeet_trainer.export.formats.gguf.refusal import refusal

SPACE = "▁"  # SentencePiece spells a space so.
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _by_words(digits: str) -> str:
    return rf"{_ENDINGS}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _by_case(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


# Each series of steps has llama.cpp's names for it, by whether a word that is a token is taken without merging.
_NAMES: dict[tuple[str, ...], dict[bool, str]] = {
    ("words as bytes",): {False: "gpt-2"},
    ("digits", "words as bytes"): {False: "smollm"},
    (_by_words(r"\p{N}{1,3}"), "bytes"): {True: "llama-bpe", False: "dbrx"},
    (_by_words(r"\p{N}"), "bytes"): {False: "qwen2"},
    (_by_case("", r"\p{N}"), "bytes"): {True: "tekken"},
    (_by_case(f"{_ENDINGS}?", r"\p{N}{1,3}"), "bytes"): {False: "gpt-4o"},
}
_ESCAPE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE}


def pre_tokenizer_of(content: Json, backend: Tokenizer) -> str | None:
    """Returns llama.cpp's name for a byte-level tokenizer, or None for SentencePiece's kind. It refuses any other."""
    model = content["model"]
    if model["type"] != "BPE":
        raise refusal(f"the tokenizer is {model['type']}, and only BPE is exported")
    for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(setting):
            raise refusal(f"the tokenizer has a {setting}, which llama.cpp's has not")
    normalizers = _steps(content["normalizer"], "normalizers")
    splitters = _steps(content["pre_tokenizer"], "pretokenizers")
    names: dict[bool, str | None] = {}
    if model.get("byte_fallback") and _escapes_spaces(normalizers, splitters, model["vocab"]):
        missing = [byte for byte in range(256) if f"<0x{byte:02X}>" not in model["vocab"]]
        if any(byte > 127 or chr(byte) not in model["vocab"] for byte in missing):  # Gemma 2 spells a tab as itself.
            raise refusal("the tokenizer lacks a token for some bytes, and llama.cpp needs one for each")
        names[False] = None
    elif normalizers in ([], [{"type": "NFC"}]):
        names |= _NAMES.get(tuple(map(_summary, splitters)), {})
    if not names:
        steps = json.dumps([*normalizers, *splitters], ensure_ascii=False)
        raise refusal(f"the tokenizer's pre-tokenizer is not one that llama.cpp is known to match ({steps[:160]})")
    if (takes_whole := bool(model.get("ignore_merges"))) in names:
        return names[takes_whole]
    if not _merges_reach_every_token(content, backend):
        raise refusal("the tokenizer's ignore_merges differs from that of llama.cpp's pre-tokenizer")
    return names[not takes_whole]


def _steps(part: Json | None, key: str) -> list[Json]:
    if part and part["type"] == "Sequence":
        return [step for inner in part[key] for step in _steps(inner, key)]
    return [part] if part else []


def _summary(step: Json) -> str:
    """Returns a step as `_NAMES` spells it."""
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "words as bytes" if step.get("use_regex", True) else "bytes"
    if step["type"] == "Digits" and step["individual_digits"]:
        return "digits"
    # The known patterns match all of any text, so that keeping only the matches is the same as isolating them.
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
        return step["pattern"].get("Regex", "").replace("\r", r"\r").replace("\n", r"\n")
    return "unknown"


def _escapes_spaces(normalizers: list[Json], splitters: list[Json], vocabulary: dict[str, int]) -> bool:
    """Says whether the text is merged as a whole, with SentencePiece's sign for each space."""
    if normalizers in ([_ESCAPE_SPACES], [_PREPEND_SPACE, _ESCAPE_SPACES]):
        # Gemma's splits at spaces, of which none is left by then.
        return all(step["type"] == "Split" and step["pattern"] == {"String": " "} for step in splitters)
    if normalizers or [(step["type"], step.get("replacement")) for step in splitters] != [("Metaspace", SPACE)]:
        return False
    return not splitters[0].get("split", True) or not any(SPACE in token[1:] for token in vocabulary)


def _merges_reach_every_token(content: Json, backend: Tokenizer) -> bool:
    """Says whether merging gives each token from its own spelling, in which case `ignore_merges` changes nothing."""
    added = {token["content"] for token in content["added_tokens"]}
    model = backend.model
    given, model.ignore_merges = model.ignore_merges, False
    try:
        return all(len(model.tokenize(token)) == 1 for token in content["model"]["vocab"] if token not in added)
    finally:
        model.ignore_merges = given
