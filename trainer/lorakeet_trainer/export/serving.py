"""The check's warning about adapters that vLLM cannot load."""

from collections.abc import Iterable

from lorakeet.job import Spec
from lorakeet.recipe import Lora
from lorakeet_trainer.results.serving_command import vllm_obstacles


def unmerged_serving_problem(spec: Spec, lora: Lora, trains_rows: bool, layers: Iterable[str]) -> str | None:
    """Returns a warning if vLLM could not load the adapter, and the spec asks for no merged model."""
    found = " and ".join(vllm_obstacles(lora.rank, trains_rows, bool(lora.modules_to_save), lora.dora, layers))
    if found and not spec.output.merges:
        return f"vLLM cannot load an adapter with {found}; to serve it there, set output.merge, now or after the run"
    return None
