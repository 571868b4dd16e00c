"""This module turns parsed rows into token ids and a mask of the targets."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, cast

from tokenizers import Encoding

from lorakeet.base import Json
from lorakeet.data import Dataset
from lorakeet_trainer.data.chat import ChatFormat
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.expansion import Span, expanded, head_with_images
from lorakeet_trainer.data.omissions import Omissions
from lorakeet_trainer.data.parsed_row import ParsedRow
from lorakeet_trainer.data.reasoning import Tags
from lorakeet_trainer.data.sequence import Placed, cut_outside
from lorakeet_trainer.data.values import MAX_ROW_CHARACTERS, TOO_LARGE
from lorakeet_trainer.data.vocabulary import Vocabulary


@dataclass(slots=True)
class Draft:
    """A draft is a row as text. Drafts are tokenized many at a time, on all cores."""

    row: ParsedRow
    text: str = ""
    spans: list[tuple[int, int]] = field(default_factory=list)  # These ranges of characters are the targets.
    bos: bool = False  # The tokens start with BOS.
    eos: bool = False  # The tokens end with EOS.
    shortened: bool = False
    columns: Json | None = None  # This is the row as it was read, for graders.
    image_spans: list[Span] = field(default_factory=list)  # These ranges of characters stand for the row's images.


@dataclass(slots=True)
class Tokens:
    """This class holds a row's token ids, and which of them are targets."""

    ids: list[int]
    mask: bytearray  # A target has a 1. The first token never is one, as nothing predicts it.
    rejected: "Tokens | None" = None  # For DPO, these are the tokens with the worse answer.
    fields: Json | None = None  # This is what else the objective needs of the row.
    images: tuple[Placed, ...] = ()

    def head(self, most: int) -> "Tokens":
        """Returns at most so many of the first tokens. An image is kept whole or left out."""
        end, images = cut_outside(self.images, most)
        return replace(self, ids=self.ids[:end], mask=self.mask[:end], images=images)


class Encoder:
    """An encoder renders and tokenizes the rows of one data set."""

    def __init__(self, vocabulary: Vocabulary, dataset: Dataset, notify: Callable[[str, str], None]) -> None:
        self._vocabulary = vocabulary
        self._dataset = dataset
        self._notify = notify
        self.marker = dataset.response_marker
        self._omissions = Omissions(notify)
        self._caps = {"user": dataset.max_prompt_length, "assistant": dataset.max_completion_length}

    def draft(self, row: ParsedRow, columns: Json | None = None) -> Draft:
        """Renders a row as text, with the spans of its targets."""
        if self._dataset.response_marker and row.kind != "text":
            raise BadRow("`responseMarker` is for text rows, and this is not one; remove it, or name `columns.text`")
        if row.kind == "tokens":
            self._check_ids(row)
            return Draft(row, columns=columns)
        texts = [row.text, *(message["content"] for message in row.messages)]
        if sum(map(len, texts)) > MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LARGE)
        for text in texts:
            _check_characters(text)
        draft = self._text(row) if row.kind == "text" else self._messages(row)
        _check_characters(draft.text)
        self._check_embedded(draft)
        self._expand(draft)
        if self._dataset.train_on == "all" and draft.spans:
            draft.spans = [(0, len(draft.text))]
        draft.columns = columns
        return draft

    def _expand(self, draft: Draft) -> None:
        if draft.row.images:
            draft.text, draft.spans, draft.image_spans = expanded(draft.row, draft.text, draft.spans, self._vocabulary)

    def _format(self, row: ParsedRow) -> ChatFormat:
        return self._vocabulary.chat(row.tools, row.template_args, bool(row.images))

    @cached_property
    def of_answers(self) -> "Encoder":
        """Returns an encoder whose targets are the answers, even where all tokens are trained on."""
        if self._dataset.train_on != "all":
            return self
        return Encoder(self._vocabulary, self._dataset.model_copy(update={"train_on": "auto"}), self._notify)

    def prompt(self, row: ParsedRow, as_served: bool = False) -> Draft:
        """Renders what comes before a row's last answer. Under a chat template, that is the prompt of a server.

        A space at its end belongs to the answer's first token. A server sends it all the same, and so does `as_served`.
        """
        draft = self.of_answers.draft(row)
        if row.kind != "text" and self._wraps(row):
            draft.text = self._format(row).prompt(row.messages[:-1], row.tools)
            draft.spans = []
            self._expand(draft)
            if as_served:
                return draft
        elif row.kind != "text" or self._dataset.response_marker:
            draft.text = draft.text[: draft.spans[-1][0]]
        else:
            return replace(draft, spans=[])
        return replace(draft, text=draft.text.rstrip(" "), spans=[])

    def reasoning_tags(self, row: ParsedRow) -> Tags | None:
        """Returns the tags around the reasoning, if the row goes through the template of a model that reasons."""
        return self._format(row).reasoning_tags if self._wraps(row) else None

    def encode(self, draft: Draft) -> Tokens:
        return self.tokens(draft, self.tokenize([draft])[0])

    def tokenize(self, drafts: list[Draft]) -> list[Encoding]:
        """Runs the tokenizer on a batch of drafts."""
        return self._vocabulary.backend.encode_batch([draft.text for draft in drafts], add_special_tokens=False)

    def tokens(self, draft: Draft, encoding: Encoding) -> Tokens:
        """Returns a draft's ids and mask. No other function makes them."""
        tokens = self._given(draft.row) if draft.row.kind == "tokens" else self._found(draft, encoding)
        if tokens.mask:
            tokens.mask[0] = 0
        return tokens

    def _found(self, draft: Draft, encoding: Encoding) -> Tokens:
        """Maps the draft's spans to tokens by their offsets, and adds BOS and EOS once."""
        ids = encoding.ids
        vocabulary = self._vocabulary
        mask = bytearray(len(ids))
        positions = range(len(ids))
        # Every token has offsets, because the tokenizer has added none of its own.
        where = cast(Callable[[int], tuple[int, int]], encoding.token_to_chars)

        def tokens_of(start: int, end: int) -> Span:
            """A token that straddles an edge, such as " yes" after "Answer: ", counts as inside."""
            first = bisect_right(positions, start, key=lambda at: where(at)[1]) if start else 0
            last = bisect_left(positions, end, key=lambda at: where(at)[0]) if end < len(draft.text) else len(ids)
            return first, max(first, last)

        for first, last in itertools.starmap(tokens_of, draft.spans):
            mask[first:last] = b"\1" * (last - first)
        images: list[Placed] = []
        for image, span in zip(draft.row.images, draft.image_spans, strict=False):
            first, last = tokens_of(*span)
            mask[first:last] = bytes(last - first)
            images.append(Placed(image, max(first, images[-1].end if images else 0), last))
        while len(ids) > 1 and ids[0] == ids[1] == vocabulary.bos_id:
            del ids[0], mask[0]
        if draft.bos and ids[:1] != [vocabulary.bos_id]:
            ids.insert(0, vocabulary.bos_id)
            mask.insert(0, 0)
        moved = tuple(one.moved(len(ids) - len(positions)) for one in images)
        if draft.eos and draft.spans and ids[-1:] != [vocabulary.eos_id]:
            ids.append(vocabulary.eos_id)
            mask.append(1)
        return Tokens(ids, mask, images=moved)

    def _given(self, row: ParsedRow) -> Tokens:
        """Returns the ids and mask of a row that came tokenized."""
        everything = row.trained is None or self._dataset.train_on == "all"
        mask = bytearray(b"\1" * len(row.ids) if everything else row.trained or b"")
        if self._dataset.train_on == "lastResponse":
            start = mask.rfind(0, 0, max(mask.rfind(1), 0)) + 1
            mask[:start] = bytes(start)
        return Tokens(row.ids, mask)

    def _check_ids(self, row: ParsedRow) -> None:
        self._require_parts("rows of token ids", has_response=row.trained is not None)
        self._refuse_spare(self._vocabulary.spare_in("", row.ids))
        size = self._vocabulary.size
        if row.ids and not 0 <= min(row.ids) <= max(row.ids) < size:
            stray = next(token for token in row.ids if not 0 <= token < size)
            raise BadRow(
                f"the token id {stray} is outside the model's {size} tokens; tokenize with this model's tokenizer"
            )

    def _check_embedded(self, draft: Draft) -> None:
        """Refuses a text with a token that the tokenizer knows and the model does not."""
        vocabulary = self._vocabulary
        ends = [vocabulary.bos_id] * draft.bos + [vocabulary.eos_id] * draft.eos
        self._refuse_spare(vocabulary.spare_in(draft.text, ends))

    def _refuse_spare(self, token_id: int | None) -> None:
        if token_id is not None:
            token = self._vocabulary.backend.id_to_token(token_id)
            cause = (
                f"the token {token!r} has the id {token_id}, past the model's {self._vocabulary.embedded} embeddings"
            )
            raise BadRow(f"{cause}; add it to tokenizer.addTokens to train one, or use this model's own tokenizer")

    def _require_parts(self, rows: str, has_response: bool = False) -> None:
        """Refuses settings that need a prompt and a response, for rows that have no such parts."""
        if any(self._caps.values()):
            raise BadRow(f"maxPromptLength and maxCompletionLength do not apply to {rows}; use training.maxLength")
        if self._dataset.train_on in ("responses", "lastResponse") and not has_response:
            raise BadRow(f"{rows} have no response here; add `responseMarker` or labels, or set `trainOn: all`")

    def _head(self, text: str, role: str, has_images: bool = False) -> str:
        """Returns as much of the text as `maxPromptLength` or `maxCompletionLength` allows, and all of its images."""
        cap = self._caps.get(role)
        if cap and has_images:
            return head_with_images(text, lambda words: self._head(words, role))
        if not cap or len(encoding := self._vocabulary.backend.encode(text, add_special_tokens=False)) <= cap:
            return text
        # The two differ where a character is made of several tokens.
        return text[: min(encoding.token_to_chars(cap - 1)[1], encoding.token_to_chars(cap)[0])]

    def _text(self, row: ParsedRow) -> Draft:
        if marker := self._dataset.response_marker:
            before, found, after = row.text.rpartition(marker)
            if not found:
                raise BadRow(f"the text does not hold the responseMarker {marker!r}")
            return self._plain(row, before, after, "", marker)
        self._require_parts("unmarked texts")
        text = self._vocabulary.without_eos(row.text)
        spans = [(0, len(text))] if self._vocabulary.without_bos(text).strip() else []
        return Draft(row, text, spans, bos=self._vocabulary.adds_bos, eos=True)

    def _plain(self, row: ParsedRow, prompt: str, answer: str, before: str, between: str) -> Draft:
        """Joins a prompt and its answer without a chat template."""
        answer = self._vocabulary.without_eos(self._vocabulary.without_bos(answer))
        kept_prompt = self._head(prompt, "user", bool(row.images))
        kept = self._head(answer, "assistant")
        lead = f"{before}{self._vocabulary.without_bos(kept_prompt) if before else kept_prompt}{between}"
        spans = [(len(lead), len(lead) + len(kept))] if kept.strip() else []
        shortened = (kept_prompt, kept) != (prompt, answer)
        return Draft(row, lead + kept, spans, self._vocabulary.adds_bos, eos=kept == answer, shortened=shortened)

    def _wraps(self, row: ParsedRow) -> bool:
        """Returns whether a row's messages go through the chat template."""
        wanted = self._dataset.chat == "always" or (self._dataset.chat == "auto" and self._vocabulary.templates)
        return bool(row.kind == "conversation" or row.tools or (wanted and not row.is_plain))

    def _messages(self, row: ParsedRow) -> Draft:
        if row.kind != "conversation" and not row.messages[-2]["content"].strip():
            self._notify("EmptyPrompts", "some rows have an empty prompt; check that `columns` names the right one")
        if self._wraps(row):
            if not self._vocabulary.templates:
                fix = "use its instruct version, or set tokenizer.chatTemplate or chatTemplateFrom"
                raise BadRow(f"the model has no chat template; {fix}")
            chat = self._format(row)
            if row.template_args or self._vocabulary.template_args:
                self._omissions.unread(self._vocabulary.unread_args(row), "the chat template takes no such argument")
            if row.kind == "pair" and chat.opens_answer(row.messages[-2]["content"]):
                self._notify(
                    "AlreadyFormatted",
                    "prompts are in the chat format already and get wrapped again; set `chat: never`",
                )
            return self._chat(row, chat)
        self._omissions.unread([*self._vocabulary.template_args, *row.template_args], "no chat template is applied")
        self._omissions.unwrapped(row.messages)
        *system, prompt, answer = (message["content"] for message in row.messages)
        before = f"{system[0]}\n\n" if system else ""
        if row.kind == "instruction":
            return self._plain(row, prompt, answer, f"{before}### Instruction:\n", "\n\n### Response:\n")
        return self._plain(row, prompt, answer, before, "")

    def _chat(self, row: ParsedRow, chat: ChatFormat) -> Draft:
        messages: list[Json] = []
        cut = set()
        for index, message in enumerate(row.messages):
            content = self._vocabulary.without_bos(message["content"])
            if message["role"] == "assistant":
                content = self._vocabulary.without_eos(content, *chat.end_tokens)
            kept = content if "tool_calls" in message else self._head(content, message["role"], bool(row.images))
            if kept != content:
                cut.add(index)
            messages.append(message | {"content": kept})
        if not any(message["role"] == "assistant" for message in messages):
            raise BadRow("the conversation has no assistant turn, so there is nothing to learn")
        text, turns = chat.render(messages, row.tools)
        turns = [turn for turn in turns if messages[turn.index].get("weight") != 0]
        if self._dataset.train_on == "lastResponse":
            last = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
            turns = [turn for turn in turns if turn.index == last]
        self._omissions.check(chat, messages, row.tools, text, turns)
        # An answer that was cut has not ended, so its end token is not a target.
        spans = [(turn.start, turn.content_end if turn.index in cut else turn.end) for turn in turns]
        spans = sorted(spans + [turn.late for turn in turns if turn.late])
        if turns and turns[-1].index in cut:
            text = text[: turns[-1].content_end]
        return Draft(row, text, spans, shortened=bool(cut))


class EncodedRow(NamedTuple):
    where: str
    draft: Draft
    encoder: Encoder
    examples: list[Tokens]
    """A row that is split has several."""


def _check_characters(text: str) -> None:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadRow(f"the text holds {text[error.start]!a}, half of a character; remove it") from None
