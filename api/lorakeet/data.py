"""These fields of the spec say where rows come from, and which tokens they become."""

from typing import Annotated, Literal

from pydantic import Field
from pydantic.alias_generators import to_camel

from lorakeet.base import Count, Json, Name, Number, Rule, SpecModel, exclusive
from lorakeet.recipe import Pretrained
from lorakeet.uris import REVISION_NEEDS_HUB, DataUri, ModelUri, SecretRef

Jinja = Annotated[str, Field(min_length=1, max_length=65536)]
Token = Annotated[str, Field(min_length=1, max_length=256)]
INCOMPLETE_TEMPLATE = "set prompt and completion (and optionally system), or text alone"
Format = Literal["jsonl", "json", "csv", "parquet", "arrow", "xlsx", "text", "document"]


class TemplateSource(Pretrained):
    uri: ModelUri
    """A Hub repository or a folder with a tokenizer's or a processor's chat template. It needs no weights."""


class Tokenizer(SpecModel):
    add_tokens: list[Token] = Field(default=[], max_length=4096)
    """Ordinary tokens to add, or known ones to teach. Their embedding rows are trained and shipped."""
    pad_token: Token | None = None
    """The pad token of the shipped tokenizer; added when unknown."""
    eos_token: Token | None = None
    """The token that ends an answer; added when unknown, and written to the generation config."""
    chat_template: Jinja | None = None
    """A Jinja chat template to use and ship instead of the model's."""
    chat_template_from: TemplateSource | None = None
    """Another model, whose chat template to use and ship instead."""
    chat_template_args: Json = Field(default={})
    """Variables for the chat template, such as `enable_thinking`. A row's `chat_template_kwargs` wins."""

    rules = (exclusive("chat_template", "chat_template_from"),)


class Columns(SpecModel):
    prompt: Name | None = None
    """The column with the prompt."""
    completion: Name | None = None
    """The column with the answer."""
    system: Name | None = None
    """The column with the system prompt."""
    messages: Name | None = None
    """The column with an OpenAI or ShareGPT conversation."""
    tools: Name | None = None
    """The column with tool definitions."""
    text: Name | None = None
    """The column with plain text."""
    input_ids: Name | None = None
    """The column with token ids."""
    labels: Name | None = None
    """The column with labels for the token ids: -100 where not trained, not shifted."""
    chosen: Name | None = None
    """For DPO and KTO: the column with the better answer."""
    rejected: Name | None = None
    """For DPO and KTO: the column with the worse answer."""
    desirable: Name | None = None
    """For KTO: the column that says whether the answer is good."""
    images: Name | None = None
    """The column with the row's image or images. It alone may be set beside a `template`."""

    rules = (
        Rule(
            "[has(self.prompt) || has(self.completion), has(self.messages), has(self.text),"
            " has(self.inputIds) || has(self.labels)].filter(x, x).size() <= 1",
            lambda c: sum(map(bool, (c.prompt or c.completion, c.messages, c.text, c.input_ids or c.labels))) <= 1,
            "name the columns of one shape: prompt and completion, messages, text, or inputIds and labels",
        ),
    )


class Template(SpecModel):
    system: Jinja | None = None
    """Renders the system prompt."""
    prompt: Jinja | None = None
    """Renders the prompt."""
    completion: Jinja | None = None
    """Renders the answer."""
    text: Jinja | None = None
    """Renders the whole text, instead of the three above."""
    chosen: Jinja | None = None
    """For DPO and KTO: renders the better answer, instead of `completion`."""
    rejected: Jinja | None = None
    """For DPO and KTO: renders the worse answer."""
    desirable: Jinja | None = None
    """For KTO: renders whether the answer is good, as true or false."""

    rules = (
        Rule(
            "has(self.text) ? !has(self.system) && !has(self.prompt) && !has(self.completion) && !has(self.chosen)"
            " : has(self.prompt)",
            lambda t: not (t.system or t.prompt or t.completion or t.chosen) if t.text else t.prompt,
            INCOMPLETE_TEMPLATE,
        ),
        Rule(
            "has(self.chosen) == has(self.rejected) && !(has(self.chosen) && has(self.completion))",
            lambda t: bool(t.chosen) == bool(t.rejected) and not (t.chosen and t.completion),
            "set chosen and rejected together, in place of completion",
        ),
    )


class Images(SpecModel):
    fetch: bool = False
    """Whether the check downloads the images that rows name by an `http` or `https` URL."""
    max_pixels: Annotated[Count, Field(ge=1024)] | None = None
    """Larger images are scaled down to this many pixels, before the model's processor gets them."""


class Dataset(SpecModel):
    uri: DataUri
    """A file, folder, glob, Hub data set or `save_to_disk` folder."""
    secret_ref: SecretRef | None = None
    """`{name}` of a Secret with credentials for this URI alone. Changing it keeps the run."""
    format: Literal["auto", Format] = "auto"
    """The files' format. `auto` goes by the file name, `csv` covers TSV too, and a `document` is one text row."""
    json_key: Name | None = None
    """The key of a JSON file that holds the rows."""
    sheet: Name | None = None
    """The sheet of an Excel workbook that holds the rows."""
    subset: Name | None = None
    """The configuration of a Hub data set, or the subfolder of a folder."""
    split: Name | None = None
    """The split of a Hub data set or folder; `train` when unset."""
    revision: Name | None = None
    """The branch, tag or commit of a Hub data set."""
    limit: Count | None = None
    """Read only the first rows that pass `where`, counted before validation and hold-out."""
    where: Jinja | None = None
    """A sandboxed Jinja expression over a row, such as `score >= 4`. Rows for which it is false are left out."""
    weight: Annotated[Number, Field(gt=0, le=100)] = 1
    """The passes over this data set in each epoch, after the hold-out. It may be fractional."""
    columns: Columns = Columns()
    """The names of your columns, where they are not recognised."""
    images: Images = Images()
    """How the rows' images are read."""
    template: Template | None = None
    """Sandboxed Jinja over a row, which sees each column as a variable."""
    response_marker: Token | None = None
    """The string that separates prompt and response in text rows. Its last occurrence counts."""
    chat: Literal["auto", "always", "never"] = "auto"
    """Whether to wrap prompt and completion in the chat template; `auto` does if there is one."""
    train_on: Literal["auto", "responses", "lastResponse", "all"] = "auto"
    """The tokens that count in the loss; `auto` means the responses, or all of an unmarked text."""
    max_prompt_length: Count | None = None
    """Keep this many tokens of each prompt or user turn, before chat wrapping."""
    max_completion_length: Count | None = None
    """Keep this many tokens of each answer. An answer that is cut gets no end token."""
    on_too_long: Literal["auto", "truncate", "split", "skip", "fail"] = "auto"
    """What to do with a row over `training.maxLength`. `auto` splits plain text and truncates the rest."""
    on_invalid: Literal["fail", "skip"] = "fail"
    """What to do with a row that cannot be read."""

    rules = (
        Rule(
            "!has(self.template) || !has(self.columns) || !("
            + " || ".join(f"has(self.columns.{to_camel(name)})" for name in Columns.model_fields if name != "images")
            + ")",
            lambda d: not (d.template and d.columns.model_fields_set - {"images"}),
            "set template or columns, not both",
        ),
        REVISION_NEEDS_HUB,
    )


class Evaluation(SpecModel):
    fraction: Annotated[Number, Field(gt=0, lt=1)] | None = None
    """The share of the rows of `datasets` to hold out."""
    datasets: list[Dataset] = Field(default=[], max_length=32)
    """Separate data to evaluate on."""
    every_steps: Count | None = None
    """The steps between evaluations; a tenth of the run when unset. One runs before training, and one after it."""
    keep_best: bool = False
    """Ship the adapter with the lowest evaluation loss instead of the last."""
    patience: Count | None = None
    """Stop after this many evaluations without improvement."""

    rules = (
        Rule(
            "!(has(self.fraction) && has(self.datasets) && size(self.datasets) > 0)",
            lambda e: not (e.fraction and e.datasets),
            "set fraction or datasets, not both",
        ),
        Rule(
            "has(self.fraction) || (has(self.datasets) && size(self.datasets) > 0)"
            " || !(has(self.everySteps) || has(self.patience) || (has(self.keepBest) && self.keepBest))",
            lambda e: e.fraction or e.datasets or not (e.every_steps or e.patience or e.keep_best),
            "everySteps, keepBest and patience need fraction or datasets",
        ),
    )
