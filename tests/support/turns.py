"""Conversations, and how `lorakeet preview` shows them under the test models' template: targets in ⟦brackets⟧."""

import re

import yaml

from tests.support.project import jsonl


def chat(*turns):
    def turn(role, text):
        return f"<|im_start|>{role}\n" + (f"⟦{text}<|im_end|>⟧\n" if role == "assistant" else f"{text}<|im_end|>\n")

    return "<s>" + "".join(turn(*pair) for pair in turns)


def shown(project, row, plain=False, tokenizer=None, **data):
    project.write("rows.jsonl", row + "\n" if isinstance(row, str) else jsonl([row]))
    (text,) = project.texts(base=project.models(chat=not plain), data=data, tokenizer=tokenizer or {})
    return text


def messages(*pairs, role="role", content="content"):
    return [{role: who, content: what} for who, what in pairs]


def suggested(message):
    """The data set's fields that a message says to add, read as a user's YAML would be."""
    fields = re.search(r"\b(columns: \{|template: \{|where: \"|format: json).*", message)[0]
    return yaml.safe_load("{" + fields.partition("; if this is one row")[0] + "}")
