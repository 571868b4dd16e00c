"""This module chooses how llama.cpp treats the blanks around special tokens, so that prompts get the trained ids.

transformers may put a space before a text's first part, before each part that lacks one, or before all, and each added
token may swallow blanks. llama.cpp has two switches for all of this. Each setting is tried on the run's own prompts.
"""

import re
from dataclasses import dataclass

from tokenizers import Tokenizer

from lorakeet_trainer.export.formats.gguf.splitting import SPACE

_KEEP_BLANKS = ("<unk>", "<s>", "<|endoftext|>")
_BLANKS = " \t\n\v\f\r"


@dataclass(frozen=True)
class Spacing:
    prefixes: bool = False
    """Each part between special tokens gets a space before it."""
    lead: str = ""
    """The template prints this first, in place of a space that only the first part gets."""
    swallows: bool = False
    """Special tokens swallow the blanks after them, as Phi-3's do."""


def closest_spacing(backend: Tokenizer, is_byte_level: bool, prompts: list[str]) -> tuple[Spacing, str | None]:
    """Returns the setting under which most prompts get transformers' ids, and a prompt that does not, if any."""
    added = {token.content: index for index, token in backend.get_added_tokens_decoder().items()}
    used = sorted((token for token in added if any(token in text for text in prompts)), key=len, reverse=True)
    special = re.compile(f"({'|'.join(map(re.escape, used)) or '(?!)'})")

    def ids(text: str, spacing: Spacing) -> list[int]:
        found = []
        parts = special.split(spacing.lead + text)
        for before, part in zip([None, *parts[1::2]], parts[::2], strict=True):
            if before:
                found.append(added[before])
                part = part.lstrip(_BLANKS) if spacing.swallows and before not in _KEEP_BLANKS else part
            if is_byte_level:
                found += backend.encode(part, add_special_tokens=False).ids
            elif part:
                escaped = SPACE * spacing.prefixes + part.replace(" ", SPACE)
                found += [token.id for token in backend.model.tokenize(escaped)]
        return found

    candidates = [Spacing()]
    if not is_byte_level:
        candidates += [Spacing(prefixes=True), Spacing(lead=" ")]
    # With the switch on, llama.cpp cannot load a vocabulary that lacks one of these.
    if added.keys() >= {*_KEEP_BLANKS, "</s>"}:
        candidates += [Spacing(one.prefixes, one.lead, swallows=True) for one in candidates]
    trained = {text: backend.encode(text, add_special_tokens=False).ids for text in prompts}
    wrong = {one: [text for text in prompts if ids(text, one) != trained[text]] for one in candidates}
    best = min(candidates, key=lambda one: len(wrong[one]))
    return best, min(wrong[best], key=len, default=None)
