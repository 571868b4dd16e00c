"""This module makes the job's changes to the model's tokenizer: its tokens and its chat template."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from lorakeet.base import Json
from lorakeet.data import Tokenizer
from lorakeet.errors import Failure, Reason
from lorakeet_trainer.data.chat import ChatFormat
from lorakeet_trainer.data.chat_template import SUPPLIED, Templates, named, variables_read, with_defaults
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.parsed_row import ParsedRow
from lorakeet_trainer.data.processor import Processor

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_SOME_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "Tries.", "parameters": _PARAMETERS}}]


@dataclass(frozen=True)
class Sight:
    """How a model takes images."""

    open_processor: Callable[[], Processor]
    image_id: int | None
    """The model puts an image's features in the place of the tokens with this id."""


class Vocabulary:
    """A vocabulary is a tokenizer with the job's added tokens and chat template, and knows which tokens are new."""

    def __init__(
        self,
        tokenizer: Any,
        changes: Tokenizer,
        embedding_rows: int,
        stop_ids: list[int],
        read_templates: Callable[[], Templates] = dict,
        sight: Sight | str = "the model sees no images",
    ) -> None:
        """`read_templates` gives those of `chatTemplateFrom`, or those of a model whose tokenizer has none.

        For a model that takes no images, `sight` is a clause that says why.
        """
        self.tokenizer = tokenizer
        self._sight = sight
        self.blindness = sight if isinstance(sight, str) else None
        self.image_id = None if isinstance(sight, str) else sight.image_id
        self._changes = changes
        self.has_own_templates = not changes.chat_template_from  # The spec and the tokenizer are enough to find them.
        self._read_templates = read_templates
        known = len(tokenizer)
        self._model_stops = [token for token in [*stop_ids, tokenizer.eos_token_id] if token is not None]
        self._model_eos = tokenizer.eos_token_id
        # How each new token used to be spelt is the best first guess at its meaning.
        spellings = [tokenizer.encode(token, add_special_tokens=False) for token in changes.add_tokens]
        self.adds_bos = tokenizer.bos_token_id is not None and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]

        tokenizer.add_tokens([AddedToken(token, normalized=False) for token in changes.add_tokens])
        special = {"pad_token": changes.pad_token, "eos_token": changes.eos_token}
        tokenizer.add_special_tokens({name: token for name, token in special.items() if token})
        if tokenizer.eos_token_id is None:
            raise Failure(Reason.INVALID_SPEC, "the tokenizer has no EOS token; set tokenizer.eosToken")

        self.bos_id = tokenizer.bos_token_id
        self.eos_id = tokenizer.eos_token_id
        self._eos = tokenizer.eos_token
        # GPT-2 has one token for both, and SmolLM2 calls its turn opener BOS without ever adding one.
        self._bos = tokenizer.bos_token if self.adds_bos else None
        self.backend = tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()

        self.embedded = embedding_rows
        self._spellings = dict(zip(tokenizer.convert_tokens_to_ids(changes.add_tokens), spellings, strict=True))
        asked = [*self._spellings, *tokenizer.convert_tokens_to_ids([token for token in special.values() if token])]
        # A token is new to the model if the tokenizer did not know it, or knew it and has no embedding for it.
        self.new_ids = sorted({*range(known, len(tokenizer)), *(token for token in asked if token >= embedding_rows)})
        self._known = known
        # The embeddings only ever grow: many models have spare rows, and some tokenizers have spare tokens.
        self.size = max(embedding_rows, len(tokenizer)) if self.new_ids else embedding_rows
        self._spare = set(range(embedding_rows, len(tokenizer))).difference(self.new_ids)

        self._special_tokens = tokenizer.special_tokens_map
        self._supplied = SUPPLIED.union(self._special_tokens)
        self.template_args = changes.chat_template_args
        self._end_tokens: dict[str, None] = {}  # These end an answer in the chat formats that have been used.
        self._format = lru_cache(64)(self._new_format)

    @cached_property
    def templates(self) -> Templates:
        """Returns the chat templates. They are read on first use, as training has no access to `chatTemplateFrom`."""
        own = None if self._changes.chat_template_from else self._changes.chat_template or self.tokenizer.chat_template
        return named(own) or self._read_templates()

    @cached_property
    def processor(self) -> Processor:
        """Returns the model's processor. It is opened on first use, as text needs none."""
        if isinstance(self._sight, str):
            raise Failure(Reason.INVALID_SPEC, f"{self._sight}; use a vision-language model")
        return self._sight.open_processor()

    def take_image_templates(self) -> bool:
        """Switches to the processor's chat templates, as the tokenizer's may know nothing of images.

        It returns True if rows have been rendered with other templates, and so must be rendered again.
        """
        is_chosen = self._changes.chat_template or self._changes.chat_template_from
        if is_chosen or not (templates := self.processor.templates) or templates == self.templates:
            return False
        was_used = bool(self._format.cache_info().currsize)
        self.templates = templates
        self.has_own_templates = False
        self._format.cache_clear()
        self._end_tokens.clear()
        return was_used

    def shipped_templates(self) -> Templates:
        """Returns the templates with `chatTemplateArgs` as their defaults, so that a server renders as training did."""
        return {name: with_defaults(source, self._args({})) for name, source in self.templates.items()}

    def _args(self, row_args: Json) -> Json:
        # In a table, a row has a null for each argument that only other rows give.
        args = self.template_args | {name: value for name, value in row_args.items() if value is not None}
        return {name: value for name, value in args.items() if name not in self._supplied}

    def _template_name(self, tools: list[Json] | None) -> str:
        """Chooses among named templates as `apply_chat_template` does."""
        if (name := "tool_use" if tools and "tool_use" in self.templates else "default") not in self.templates:
            cause = f"the model's chat templates are {', '.join(sorted(self.templates))}, and none is the default"
            raise BadRow(f"{cause}; set tokenizer.chatTemplate")
        return name

    def chat(self, tools: list[Json] | None = None, row_args: Json | None = None, images: bool = False) -> ChatFormat:
        """Returns the chat format for a row with these tools and template arguments, and with images or without."""
        name = self._template_name(tools)
        read = variables_read(self.templates[name])
        args = {key: value for key, value in self._args(row_args or {}).items() if key in read}
        return self._format(name, json.dumps(args, default=str) if args else "{}", images)

    def _new_format(self, name: str, args: str, has_images: bool) -> ChatFormat:
        tools = _SOME_TOOLS if name == "tool_use" else None
        variables = self._special_tokens | json.loads(args)
        chat = ChatFormat(self.templates[name], variables, self._special, self._stops, tools, has_images)
        self._end_tokens |= dict.fromkeys(chat.end_tokens)
        return chat

    @cached_property
    def _stops(self) -> list[str]:
        return [token for token in self.tokenizer.convert_ids_to_tokens([*self._model_stops, self.eos_id]) if token]

    @cached_property
    def _special(self) -> re.Pattern[str]:
        specials = sorted({*self.tokenizer.get_added_vocab(), *self._stops}, key=len, reverse=True)
        return re.compile("|".join(re.escape(token) for token in specials if token.strip()) or "$^")

    def unread_args(self, row: ParsedRow) -> list[str]:
        """Returns the job's arguments that no template takes, and the row's that its own does not."""
        given = [(name, set(self.templates.values())) for name in self.template_args]
        own = {self.templates[self._template_name(row.tools)]}
        given += [(name, own) for name, value in row.template_args.items() if value is not None]
        return [
            name
            for name, sources in given
            if name in self._supplied or not any(name in variables_read(source) for source in sources)
        ]

    @cached_property
    def _maybe_spare(self) -> re.Pattern[str]:
        """Matches each text that can hold a spare token. Only a token that is matched as it is spelt can be sought."""
        added = self.backend.get_added_tokens_decoder()
        if any(token not in added or added[token].normalized for token in self._spare):
            return re.compile("")
        return re.compile("|".join(re.escape(added[token].content) for token in self._spare))

    def spare_in(self, text: str, ids: list[int]) -> int | None:
        """Returns a token, of the text or among the ids, that the tokenizer has and the model has no embedding for."""
        if not self._spare:
            return None
        if self._maybe_spare.search(text):
            ids = ids + self.backend.encode(text, add_special_tokens=False).ids
        return min(self._spare.intersection(ids), default=None)

    def stop_ids(self) -> list[int]:
        """Returns the tokens that stop generation. Ask after encoding the data, as the chat template counts if used."""
        end_of_turn = self.tokenizer.convert_tokens_to_ids(list(self._end_tokens))
        return list(dict.fromkeys([self.eos_id, *end_of_turn, *self._model_stops]))

    def trained_rows(self) -> dict[int, list[int]]:
        """Returns the embedding rows to train, each with the rows whose mean it starts from. An empty list means all.

        Besides new tokens and those of `addTokens`, these are stop tokens that the model was never taught, as a base
        model's end of turn. A new one starts as the model's own EOS, which it has to replace.
        """
        rows: dict[int, list[int]] = {token: [] for token in self.new_ids}
        for token, spelling in self._spellings.items():
            rows[token] = [part for part in spelling if part < self.embedded] if token in rows else [token]
        has_eos = self._model_eos is not None and self._model_eos < self.embedded
        for stop in self.stop_ids():
            if stop not in self._model_stops:
                rows[stop] = [self._model_eos] if stop in self.new_ids and has_eos else rows.get(stop, [stop])
        return dict(sorted(rows.items()))

    def retrained_ids(self) -> list[int]:
        """Returns the tokens that the tokenizer knew, whose rows are trained only because the job names them."""
        stops = set(self.stop_ids()).difference(self._model_stops, self.new_ids)
        return [token for token in self.trained_rows() if token < self._known and token not in stops]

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
