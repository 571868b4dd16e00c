"""This module reads a manifest as kubectl would, and explains what is wrong with it."""

from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from lorakeet.errors import Failure, Reason
from lorakeet.job import KIND, FineTuneJob

MAX_MANIFEST_BYTES = 1 << 20


class _Loader(yaml.SafeLoader):
    """This loader refuses a repeated key, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# Kubernetes has no dates in YAML: `revision: 2024-08-26` is text.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def load_manifest(path: str | Path) -> FineTuneJob:
    """Returns the one FineTuneJob in a YAML or JSON file, which may hold other objects too."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_MANIFEST_BYTES + 1)
        if len(content) > MAX_MANIFEST_BYTES:
            raise Failure(Reason.INVALID_SPEC, f"{path} is over the limit of 1 MiB for a manifest; is it a data file?")
        documents = list(yaml.load_all(content, _Loader))
    except OSError as error:
        raise Failure(Reason.INVALID_SPEC, f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        # The error's own text is not used, because it quotes the line, which may be a Secret's.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; indent with spaces, not tabs" if "'\\t'" in (error.problem or "") else ""
        raise Failure(Reason.INVALID_SPEC, f"{path}, line {line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise Failure(Reason.INVALID_SPEC, f"{path} is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise Failure(Reason.INVALID_SPEC, f"{path} is nested too deeply to be a manifest") from None
    jobs = [document for document in documents if isinstance(document, dict) and document.get("kind") == KIND]
    if len(jobs) != 1:
        raise Failure(Reason.INVALID_SPEC, f"{path} must hold one object with `kind: {KIND}`, and holds {len(jobs)}")
    if stray := jobs[0].keys() - {"apiVersion", "kind", "metadata", "spec", "status"}:
        raise Failure(Reason.INVALID_SPEC, f"unknown field {min(map(str, stray))!r}; should it be indented under spec?")
    return parse_job(jobs[0])


def parse_job(document: object) -> FineTuneJob:
    """Validates a document, or raises a Failure that names the first ten wrong fields."""
    try:
        return FineTuneJob.model_validate(document)
    except ValidationError as error:
        raise Failure(Reason.INVALID_SPEC, "\n".join(_explain(problem) for problem in error.errors()[:10])) from None


def _explain(problem: ErrorDetails) -> str:
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"]).lstrip(".")
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "string_type" and isinstance(problem["input"], int | float):
        message += "; put it in quotes"
    elif problem["type"] == "model_type":
        message = "Input should be a mapping of fields"
    elif path == "metadata.name" and problem["type"] == "string_pattern_mismatch":
        message = "use lower-case letters, digits, '-' and '.', and start and end with a letter or digit"
    return f"{path}: {message}"
