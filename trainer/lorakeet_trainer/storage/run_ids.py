"""This module computes the hash in a run's id, and tells from it which job a stored run belongs to."""

from typing import Any

from lorakeet.base import digest
from lorakeet.errors import Failure
from lorakeet.job import GROUP, KIND, VERSION, FineTuneJob
from lorakeet.manifest import parse_job
from lorakeet.reports import run_id
from lorakeet.uris import without_queries
from lorakeet_trainer.storage.run_folder import Result

# Raise it when the same recipe and inputs would give a different adapter, by more than rounding.
RECIPE_VERSION = 1


def run_hash(job: FineTuneJob, contents: dict[str, Any]) -> str:
    """Returns the hash in a run's id. It covers what the inputs hold, not where they are or how they were read."""
    recipe = job.spec.recipe()
    if job.spec.grpo:
        recipe["method"] = without_queries(recipe["method"])
        for reward in recipe["method"]["grpo"]["rewards"]:
            reward.pop("timeoutSeconds", None)
    del recipe["datasets"]
    locations = {
        "model": ("uri", "revision"),
        "tokenizer": ("chatTemplateFrom",),
        "lora": ("initFrom",),
        "evaluation": ("datasets",),
    }
    recipe = {
        section: {name: value for name, value in fields.items() if name not in locations.get(section, ())}
        for section, fields in recipe.items()
    }
    recipe = {section: fields for section, fields in recipe.items() if fields}
    return digest([RECIPE_VERSION, job.metadata.namespace, job.metadata.name, recipe, contents])[:8]


def is_run_of(namespace: str, name: str, result: Result) -> bool:
    """Says whether a run is this job's. Only the hash tells it from that of a namesake in another namespace."""
    document = {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "metadata": {"namespace": namespace, "name": name}}
    try:
        job = parse_job(document | {"spec": result.recipe | {"output": {"uri": "."}}})
    except Failure:
        return False
    contents = {key: value for key, value in result.inputs.items() if key != "modelCommit"}
    return run_id(name, run_hash(job, contents)) == result.run_id
