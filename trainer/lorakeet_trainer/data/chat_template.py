"""This module reads a model's chat templates, and runs one as `apply_chat_template` does."""

import json
from datetime import datetime
from functools import cache
from pathlib import Path

from jinja2 import TemplateSyntaxError, nodes

from lorakeet.base import Json
from lorakeet.errors import Failure, Reason
from lorakeet_trainer.compat import compile_chat_template
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.sandbox import BoundedTemplate
from lorakeet_trainer.storage.source import NAMED_TEMPLATES

# Some templates print today's date. The tokens, and so the run id, must not change at midnight.
FIXED_DATE = datetime(2025, 1, 1)
# The renderer gives these itself, and the tokenizer's special tokens too, so no argument can.
SUPPLIED = frozenset({"messages", "tools", "add_generation_prompt", "strftime_now"})

# It gives each template's text by its name. Most models have only `default`.
Templates = dict[str, str]


def named(stated: str | dict[str, str] | list[Json] | None) -> Templates:
    """Returns the templates by name, from any of the forms in which transformers keeps them."""
    if isinstance(stated, list):
        return {entry["name"]: entry["template"] for entry in stated}
    if isinstance(stated, dict):
        return stated
    return {"default": stated} if stated else {}


def read_templates(folder: Path, uri: str) -> Templates:
    """Returns the templates in a model's folder. The tokenizer's come before the processor's."""
    files = {path.stem: path for path in sorted((folder / NAMED_TEMPLATES).glob("*.jinja"))}
    files["default"] = folder / "chat_template.jinja"
    try:
        templates = {name: path.read_text(encoding="utf-8") for name, path in files.items() if path.exists()}
        for name in ("tokenizer_config.json", "chat_template.json", "processor_config.json"):
            if not templates and (folder / name).exists():
                templates = named(json.loads((folder / name).read_bytes()).get("chat_template"))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        fix = "copy its files again, or set tokenizer.chatTemplate"
        raise Failure(Reason.MODEL_NOT_FOUND, f"the chat template of {uri} is damaged ({error}); {fix}") from None
    return templates


@cache
def _compiled(source: str) -> BoundedTemplate:
    """Compiles a template as `apply_chat_template` does. That function has no limits, and only the real clock."""
    try:
        return BoundedTemplate(compile_chat_template("").environment, source, "the chat template")
    except TemplateSyntaxError as error:
        cause = f"Jinja refuses the chat template, line {error.lineno}: {error.message}"
        raise Failure(Reason.INVALID_SPEC, f"{cause}; set tokenizer.chatTemplate to a valid one") from None


def apply_template(source: str, variables: Json) -> str:
    """Returns what the template prints, or raises BadRow."""
    try:
        return _compiled(source).render({"documents": None, "strftime_now": FIXED_DATE.strftime} | variables)
    except Failure:
        raise
    except Exception as error:  # A template can raise anything.
        raise BadRow(f"the chat template refuses the conversation: {error}") from None


@cache
def variables_read(source: str) -> frozenset[str]:
    """Returns the names that the template reads."""
    return frozenset(name.name for name in _compiled(source).tree.find_all(nodes.Name) if name.ctx == "load")


def with_defaults(source: str, args: Json) -> str:
    """Returns a template that takes these arguments where its caller gives no others."""
    # Jinja removes the line break after each of these blocks, so the template prints what it did before.
    lines = [
        f"{{% if {name} is not defined or {name} is none %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
        for name, value in args.items()
        if name in variables_read(source)
    ]
    return "".join(lines) + source
