"""This module words the refusal of a model that a GGUF file cannot carry."""

from lorakeet.errors import Failure, Reason

_MERGE_INSTEAD = "remove `gguf` from output and its publish entries, and serve the adapter or the merged model"


def refusal(cause: str, fix: str = _MERGE_INSTEAD) -> Failure:
    return Failure(Reason.INVALID_SPEC, f"cannot export to GGUF: {cause}; {fix}")
