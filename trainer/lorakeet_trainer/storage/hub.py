"""This module makes clients for the Hugging Face Hub, and explains its refusals."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import HfApi, constants, errors

from lorakeet.errors import Failure, Reason
from lorakeet.uris import SecretRef
from lorakeet_trainer.storage.credentials import variables_of
from lorakeet_trainer.storage.store import StoreUnavailable


def hub_client(secret: SecretRef | None) -> HfApi:
    """Returns a client with the Secret's endpoint and token, or with the process's own where there is no Secret."""
    own = variables_of(secret)
    # False sends no token, because the pod's own is not meant for this URI's endpoint.
    return HfApi(endpoint=own.get("HF_ENDPOINT"), token=own.get("HF_TOKEN", False) if own else None)


@contextmanager
def hub_errors(uri: str, revision: str | None, missing: Reason) -> Iterator[None]:
    """Turns the Hub's errors into Failures and StoreUnavailable. `missing` is the reason for what is not there."""
    what = f"{uri} at revision {revision}" if revision else uri
    try:
        yield
    except errors.HFValidationError:
        raise Failure(missing, f"{uri} is not a Hub name; write hf://<owner>/<name>") from None
    except (errors.HTTPError, OSError) as error:
        # A download reports any failure as a missing cache entry, with the Hub's answer as its cause.
        answer = next((e for e in (error, error.__cause__) if isinstance(e, errors.HfHubHTTPError)), None)
        status = answer.response.status_code if answer else None
        token = "set HF_TOKEN (in a pod: pod.envFrom or secretRef)"
        if isinstance(answer, errors.GatedRepoError):
            raise Failure(Reason.ACCESS_DENIED, f"{uri} is gated; accept its terms on the Hub and {token}") from None
        if isinstance(answer, errors.RepositoryNotFoundError) or status == 404:
            raise Failure(missing, f"the Hub has no {what}; check the name or, if it is private, {token}") from None
        if status in (401, 403):
            raise Failure(
                Reason.ACCESS_DENIED, f"the Hub denies access to {what}; check the name, and {token}"
            ) from None
        if constants.HF_HUB_OFFLINE:
            fix = "copy it into the cache with `hf download`, or to a store"
            raise Failure(missing, f"HF_HUB_OFFLINE is set, and {what} is not at hand; {fix}") from None
        if isinstance(error, errors.HTTPError | errors.LocalEntryNotFoundError | ConnectionError):
            brief = str(error).partition("\n")[0]
            raise StoreUnavailable(f"cannot reach the Hub for {what}: {brief}") from None
        raise
