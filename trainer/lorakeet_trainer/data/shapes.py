"""This module recognises the shape of a row, and accounts for each of its columns."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from lorakeet.base import Json
from lorakeet.data import Dataset
from lorakeet.uris import without_query
from lorakeet_trainer.data import refusals, suggestions
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.image_sources import Source, sources_in
from lorakeet_trainer.data.markers import has_parts, placed
from lorakeet_trainer.data.media_columns import image_columns
from lorakeet_trainer.data.messages import as_turns
from lorakeet_trainer.data.parsed_row import ParsedRow
from lorakeet_trainer.data.row_filter import RowFilter
from lorakeet_trainer.data.row_template import RowTemplate
from lorakeet_trainer.data.text_rows import Fields, read_text_row
from lorakeet_trainer.data.token_rows import TOKEN_FIELDS, read_tokens
from lorakeet_trainer.data.unused import Unused, has_value
from lorakeet_trainer.data.values import folded

# The shapes are tried in this order, and each needs these fields.
_SHAPES = {
    "tokens": ("input_ids",),
    "conversation": ("messages",),
    "pair": ("prompt", "completion"),
    "instruction": ("instruction", "output"),
    "text": ("text",),
}
_OTHER_NAMES = {
    "messages": ("conversations", "conversation"),
    "system": ("system_prompt", "system_message", "system_instruction", "systeminstruction"),
    "tools": ("functions", "toolconfig"),
    "output": ("response",),
    "input": ("context",),
    "assistant_masks": ("assistant_mask", "assistant_tokens_mask"),
    "input_ids": ("inputids",),
    "chosen": ("preferred_output", "preferredoutput", "chosen_response", "response_chosen"),
    "rejected": ("non_preferred_output", "nonpreferredoutput", "rejected_response", "response_rejected"),
    "desirable": ("kto_tag", "ktotag", "label"),
}
_FIELDS = (
    *(field for fields in _SHAPES.values() for field in fields),
    *("system", "tools", "input", "history", "chat_template_kwargs"),
    *TOKEN_FIELDS,
    *("chosen", "rejected", "desirable", "images"),
)
_OPTIONAL = ("system", "tools", "images")


class RowReader:
    """A reader parses the rows of one data set, by its `columns`, its `template` or the usual column names."""

    refuses_bad_answers = True
    blindness: str | None = None  # Where the model takes no images, this says why, and rows with any are refused.

    def __init__(self, dataset: Dataset, notify: Callable[[str, str], None]) -> None:
        self._uri = without_query(dataset.uri)
        self._notify = notify
        self._template = RowTemplate(dataset.template, bool(dataset.columns.images)) if dataset.template else None
        self._filter = RowFilter(dataset.where) if dataset.where else None
        self._named: dict[str, str] = dataset.columns.model_dump(exclude_none=True)
        self._named_shape = next((shape for shape, fields in _SHAPES.items() if self._named.keys() & fields), None)
        self.unseen = set(self._named)  # No row so far has had the columns that are named for these fields.
        self._used: dict[str, str] = {}  # It has the column of each field that any row was read from.
        self._sample: Json = {}  # It has a value of each of those columns.
        self.image_column: str | None = None  # The last row with a column of images had them in this one.
        self._unread_images: str | None = None  # This column seems to hold images, and is not read.
        self._unused = Unused()
        self._recognise = lru_cache(maxsize=64)(self._recognise_afresh)

    def shape_of(self, names: list[str]) -> str | None:
        """Returns the shape of a row with these columns, or None if it has no known one."""
        return self._recognise(tuple(names))[0]

    def is_header(self, names: list[str]) -> bool:
        """Returns whether a table with these column names would be usable."""
        if not self._template:
            return self.shape_of(names) is not None
        return bool(self._template.columns & set(map(folded, names)))

    def _recognise_afresh(self, names: tuple[str, ...]) -> tuple[str | None, dict[str, str]]:
        """Returns the shape, and for each field its column."""
        present = {folded(name): name for name in names} | {name: name for name in names}
        taken = {folded(name) for name in self._named.values()}
        columns = {}
        for field in _FIELDS:
            if field in self._named:
                spellings = [self._named[field], folded(self._named[field])]
            else:
                spellings = [name for name in (field, *_OTHER_NAMES.get(field, ())) if name not in taken]
            if found := next((present[spelling] for spelling in spellings if spelling in present), None):
                columns[field] = found
        shapes = [self._named_shape] if self._named_shape else list(_SHAPES)
        return next((shape for shape in shapes if all(field in columns for field in _SHAPES[shape])), None), columns

    def keeps(self, row: Any) -> bool:
        """Returns whether `where` keeps the row, or raises BadRow. What is not a row is kept, for `read` to refuse."""
        return not self._filter or not isinstance(row, dict) or self._filter.keeps(row)

    def read(self, row: Any, added: Sequence[Source] = ()) -> ParsedRow:
        """Parses one row, or raises BadRow with what to change. The `added` images come after the row's own."""
        if not isinstance(row, dict):
            raise BadRow('the row is not an object; write rows such as {"prompt": "...", "completion": "..."}')
        self._unused.repeats(row, "a row")
        if self._template:
            parsed = self._by_template(row, self._template.render(row))
            self._account(row, [name for name in row if not self._template.reads(name)], parsed, {})
        else:
            parsed = self._by_columns(row)
        if not (parsed.sources or added or has_parts(parsed)):
            return parsed
        if self.blindness:
            raise refusals.unseen_images(self.blindness, None)
        return placed(parsed, added)

    def take_images(self, row: Json, others: list[str], parsed: ParsedRow) -> list[str]:
        """Gives the parsed row the images of its column, and returns the `others` without that column."""
        if is_named := "images" in self._named:
            column = self._recognise(tuple(row))[1].get("images")
            self.unseen -= {"images"} if column else set()
        # Once a column has given an image, each of its values is one, whatever it looks like.
        elif not (column := next(iter(image_columns(row, others)), self.image_column)) or column not in others:
            return others
        elif self._template or parsed.kind == "text":
            self._unread_images = column
            return others
        if column and has_value(row[column]):
            if self.blindness:
                raise refusals.unseen_images(self.blindness, column, is_named)
            parsed.sources = sources_in(row[column], repr(column), self._unused)
            self.image_column = column
        return [name for name in others if name != column]

    def _by_template(self, row: Json, parts: dict[str, str]) -> ParsedRow:
        fields = Fields(parts, {part: part for part in parts}, self._unused, literal=True)
        return read_text_row("text" if "text" in parts else "pair", fields)

    def _by_columns(self, row: Json) -> ParsedRow:
        shape, columns = self._shape(row)
        values = {field: row[column] for field, column in columns.items()}
        if shape == "tokens":
            parsed = read_tokens(values, columns, self._unused)
            used = {field: column for field, column in columns.items() if field in TOKEN_FIELDS}
        else:
            fields = Fields(values, columns, self._unused)
            parsed = read_text_row(shape, fields)
            used = fields.used
        if not used.keys() <= self._used.keys():
            self._used |= used
            self._sample |= {column: row[column] for column in used.values()}
        if len(used) < len(row):
            self._account(row, [name for name in row if name not in used.values()], parsed, used)
        return parsed

    def _filled(self, row: Json) -> tuple[str | None, dict[str, str]]:
        """Returns the row's shape and the column of each field that has a value. It raises if a named one is absent."""
        declared = self._recognise(tuple(row))[1]
        self.unseen -= declared.keys()
        if absent := [name for field, name in self._named.items() if field not in declared and field not in _OPTIONAL]:
            raise BadRow(f"`columns` names {absent[0]!r}, and the row has {suggestions.listed(row)}")
        # A table that mixes shapes has nulls in the other shapes' columns.
        return self._recognise(tuple(name for name, value in row.items() if value is not None))

    def _shape(self, row: Json) -> tuple[str, dict[str, str]]:
        """Returns the same for a row that must have a shape, or raises BadRow."""
        shape, columns = self._filled(row)
        declared_shape, declared = self._recognise(tuple(row))
        if not self._named_shape:
            refusals.refuse_preferences(row)
            # This is Vertex's name for a conversation, and other tools' name for a document.
            if shape is None and as_turns(row.get("contents")):
                return "conversation", columns | {"messages": "contents"}
        # A `text` beside a null answer is a broken pair, and not a text row.
        if shape is None or (shape == "text" and declared_shape != "text" and columns.keys() & _SHAPES["pair"]):
            if declared_shape:
                empty = next(declared[field] for field in _SHAPES[declared_shape] if field not in columns)
                raise BadRow(f"{empty!r} has no value")
            is_pair = declared.keys() >= {"chosen", "rejected"}
            hint = "to learn from both answers, add to the spec `method: {dpo: {}}`; otherwise it is an " * is_pair
            raise BadRow(hint + suggestions.unrecognised(row))
        return shape, columns

    def _is_read_elsewhere(self, column: str) -> bool:
        return bool(self._filter and self._filter.reads(column))

    def _account(self, row: Json, others: list[str], parsed: ParsedRow, used: dict[str, str]) -> None:
        """Refuses the row for one of the `others`, which are the columns that it was not read from, or notes them."""
        known = len(self._unused.columns)
        # The user has said what the answer is, so a `label` beside it may well be a class.
        trust_label = folded(self._named.get("completion", "completion")) == "completion"
        trust_label &= not self._template or self._template.reads("completion")
        for name in self.take_images(row, others, parsed):
            if not has_value(row[name]):
                continue
            if parsed.kind != "text" and not self._template:
                refusals.refuse_media(name, row)
            if self._is_read_elsewhere(name):
                continue
            if self.refuses_bad_answers and parsed.kind != "text" and refusals.marks_bad_answer(name, row[name]):
                refusals.refuse_bad_answer(name, row[name], trust_label and parsed.kind != "tokens")
                fix = f"set `method: {{kto: {{}}}}`, or leave them out with: {suggestions.filter_on(name)}"
                fix = f"if {name!r} marks bad answers, {fix}"
                self._unused.doubt(fix)
            # Many data sets repeat the first turn as `prompt`, and such a column loses nothing.
            if not any(turn["content"] == row[name] for turn in parsed.messages):
                self._unused.column(name)
        unanswered = parsed.kind == "conversation" and all(turn["role"] != "assistant" for turn in parsed.messages)
        if unanswered and "completion" in (guess := suggestions.guess_columns(row)):
            fix = suggestions.setting("columns", guess)
            raise BadRow(f"the conversation has no assistant turn; to add the answer, set in the data set: {fix}")
        if len(self._unused.columns) > known and not self._template:
            self._unused.used |= dict.fromkeys(used.values())
            self._unused.likeliest = suggestions.answer_column(row)
            self._unused.fix = self._fix(row, parsed, used) or self._unused.fix

    def _fix(self, row: Json, parsed: ParsedRow, used: dict[str, str]) -> str:
        """Returns what to set so that the row's answers are trained on, where they seem to be unused."""
        unanswered = "messages" in used and parsed.messages and parsed.messages[-1]["role"] != "assistant"
        if self._named_shape or not (parsed.kind == "text" or unanswered):
            return ""
        guess = suggestions.guess_columns(row)
        if "completion" in guess or (parsed.kind == "text" and "messages" in guess):
            return f"to train on answers, add to the data set: {suggestions.setting('columns', guess)}"
        tables = [name for name in self._unused.columns if name in suggestions.tables(row)]
        return suggestions.rows_inside(tables[0]) if tables else ""

    def suggested_template(self) -> dict[str, str]:
        """Returns a template that keeps all that the rows so far gave, and adds the columns that belong in a prompt."""
        return suggestions.guess_template(self._sample, self._used, list(self._unused.columns))

    def report(self) -> None:
        """Warns of all that the rows so far held and was not used."""
        if template := self.suggested_template():
            instead = "in place of `columns`" if self._named else "in the data set"
            self._unused.fix = f"to add to the prompt, set {instead}: {suggestions.setting('template', template)}"
            if self.image_column:  # Beside a template, images are read only from a column that is named.
                self._unused.fix += f", {suggestions.setting('columns', {'images': self.image_column})}"
        if self._unread_images in self._unused.columns and self._unread_images and not self.blindness:
            needs = "" if self._template else " and a `template` with a prompt and a completion"
            images = f"to train on the images in {self._unread_images[:60]!r}, set `columns.images`{needs}"
            self._unused.fix = f"{images}; {self._unused.fix}"
        if self.image_column and self.image_column in self._unused.columns:
            cause = f"before the first image, {self.image_column[:60]!r} has values that look like no file"
            self._unused.fix = f"{cause}, whose rows are trained as text; to read them too, set `columns.images`"
        self._unused.report(self._uri, self._notify)


def names_a_pair(names: list[str]) -> bool:
    """Returns whether the columns seem to hold a prompt and an answer."""
    return any(map(suggestions.is_likely_prompt, names)) and any(map(suggestions.is_likely_answer, names))
