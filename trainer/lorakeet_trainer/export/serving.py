"""This module knows which adapters vLLM can load, from its `PEFTHelper` and `LoRAConfig`."""

from lorakeet.job import Spec
from lorakeet.recipe import Lora

_LARGEST_RANK = 512


def unmerged_serving_problem(spec: Spec, lora: Lora, trains_rows: bool) -> str | None:
    """Returns a warning if vLLM could not load the adapter, and the spec asks for no merged model."""
    causes = {
        "trained embedding rows for new tokens": trains_rows,
        "modulesToSave": lora.modules_to_save,
        "DoRA": lora.dora,
        f"a rank over {_LARGEST_RANK}": lora.rank > _LARGEST_RANK,
    }
    found = " and ".join(cause for cause, applies in causes.items() if applies)
    if found and not spec.output.merges:
        return f"vLLM cannot load an adapter with {found}; to serve it there, set output.merge, now or after the run"
    return None
