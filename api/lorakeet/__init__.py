"""This package defines the FineTuneJob API. The CRD, the JSON schema and the field reference are generated from it."""

from lorakeet.errors import Failure, Reason
from lorakeet.job import FineTuneJob, Spec
from lorakeet.manifest import load_manifest
from lorakeet.status import Status
from lorakeet.version import __version__

__all__ = ["Failure", "FineTuneJob", "Reason", "Spec", "Status", "__version__", "load_manifest"]
