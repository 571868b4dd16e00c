"""The FineTuneJob API: the one source of the CRD, the JSON schema and the field reference."""

from lorakeet.errors import Failure, Reason
from lorakeet.job import FineTuneJob, Spec
from lorakeet.manifest import load_manifest
from lorakeet.status import Status
from lorakeet.version import __version__

__all__ = ["Failure", "FineTuneJob", "Reason", "Spec", "Status", "__version__", "load_manifest"]
