"""This module loads the model's tokenizer, and makes the job's changes to it."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import AutoTokenizer

from lorakeet.data import Tokenizer
from lorakeet.errors import Failure, Reason
from lorakeet_trainer.data.chat import ChatFormat


def load_tokenizer(folder: Path, uri: str, trust_remote_code: bool) -> Any:
    """Loads the tokenizer in a model's folder, or raises a Failure that names `uri`."""
    fix = "save the tokenizer beside the model, with `tokenizer.save_pretrained`"
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # The loaders raise errors of many kinds.
        raise Failure(Reason.MODEL_NOT_FOUND, f"cannot load the tokenizer of {uri}: {error}; {fix}") from None
    # With no files to read, transformers builds a tokenizer of only the special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
        raise Failure(Reason.MODEL_NOT_FOUND, f"{uri} has no tokenizer.json; {fix}")
    return tokenizer


class Vocabulary:
    """A vocabulary is a tokenizer with the job's added tokens and chat template, and knows which tokens are new."""

    def __init__(self, tokenizer: Any, changes: Tokenizer, embedding_rows: int, stop_ids: list[int]) -> None:
        self.tokenizer = tokenizer
        known = len(tokenizer)
        self._model_stops = [token for token in [*stop_ids, tokenizer.eos_token_id] if token is not None]
        self._model_eos = tokenizer.eos_token_id
        # How each new token used to be spelt is the best first guess at its meaning.
        self._spellings = {token: tokenizer.encode(token, add_special_tokens=False) for token in changes.add_tokens}
        self.adds_bos = tokenizer.bos_token_id is not None and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]

        tokenizer.add_tokens([AddedToken(token, normalized=False) for token in changes.add_tokens])
        special = {"pad_token": changes.pad_token, "eos_token": changes.eos_token}
        tokenizer.add_special_tokens({name: token for name, token in special.items() if token})
        if changes.chat_template:
            tokenizer.chat_template = changes.chat_template
        if tokenizer.eos_token_id is None:
            raise Failure(Reason.INVALID_SPEC, "the tokenizer has no EOS token; set tokenizer.eosToken")

        self.bos_id = tokenizer.bos_token_id
        self.eos_id = tokenizer.eos_token_id
        self._eos = tokenizer.eos_token
        # GPT-2 has one token for both, and SmolLM2 calls its turn opener BOS without ever adding one.
        self._bos = tokenizer.bos_token if self.adds_bos else None
        self.new_ids = list(range(known, len(tokenizer)))
        # The embeddings only ever grow: many models have spare rows, and some tokenizers have spare tokens.
        self.size = max(embedding_rows, len(tokenizer)) if self.new_ids else embedding_rows
        self.backend = tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()

    @cached_property
    def chat(self) -> ChatFormat:
        stops = self.tokenizer.convert_ids_to_tokens([*self._model_stops, self.eos_id])
        return ChatFormat(self.tokenizer, [token for token in stops if token])

    def stop_ids(self) -> list[int]:
        """Returns the tokens that stop generation. Ask after encoding the data, as the chat template counts if used."""
        end_of_turn = self.tokenizer.convert_tokens_to_ids(self.chat.end_tokens) if "chat" in vars(self) else []
        return list(dict.fromkeys([self.eos_id, *end_of_turn, *self._model_stops]))

    def trained_rows(self) -> dict[int, list[int]]:
        """Returns the embedding rows to train, each with the rows whose mean it starts from. An empty list means all.

        Besides new tokens, these are stop tokens that the model was never taught, as a base model's end of turn. A
        new one starts as the model's own EOS, which it has to replace.
        """
        rows: dict[int, list[int]] = {token: [] for token in self.new_ids}
        for token, spelling in self._spellings.items():
            if (index := self.tokenizer.convert_tokens_to_ids(token)) in rows:
                rows[index] = spelling
        for stop in self.stop_ids():
            if stop not in self._model_stops:
                rows[stop] = (
                    [self._model_eos] if stop in rows and self._model_eos is not None else rows.get(stop, [stop])
                )
        return dict(sorted(rows.items()))

    def without_bos(self, text: str) -> str:
        """Returns the text without the BOS tokens at its start, where the tokenizer adds its own."""
        while self._bos and text.lstrip().startswith(self._bos):
            text = text.lstrip().removeprefix(self._bos)
        return text

    def without_eos(self, text: str, *others: str) -> str:
        """Returns the text without the EOS tokens, or any of the `others`, at its end."""
        while ending := next((token for token in (self._eos, *others) if text.rstrip().endswith(token)), None):
            text = text.rstrip().removesuffix(ending)
        return text


def model_stop_ids(folder: Path, config: Any) -> list[int]:
    """Returns the stop tokens that the model's generation config states, or else those in its config."""
    path = folder / "generation_config.json"
    stated = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else None
    stated = getattr(config.get_text_config(), "eos_token_id", None) if stated is None else stated
    return [] if stated is None else [stated] if isinstance(stated, int) else list(stated)
