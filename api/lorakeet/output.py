"""The spec's `output`: where runs are stored, what is made of them, and where that is published."""

import re
from typing import Annotated, Literal

from pydantic import Field

from lorakeet.base import Count, Rule, SpecModel
from lorakeet.uris import IMAGE_URI, OutputUri, SecretRef, TargetUri, join_uri, split_image

MAX_TARGETS = 8
Quantization = Literal["f16", "q8_0", "q4_0"]
_IS_IMAGE = "self.uri.startsWith('oci://')"
_LONGEST_VERSIONED_TAG = 55  # A tag has at most 128 characters, and a hyphen and a run id take up to 73.


class Publication(SpecModel):
    uri: TargetUri
    """A folder, a Hub repository, which is created private, or `oci://registry/repository:tag`."""
    content: Literal["adapter", "merged", "gguf"] = "adapter"
    """`merged` implies `merge`, and `gguf` implies `gguf`."""
    path: Annotated[str, Field(max_length=128, pattern=r"^(/|(/[A-Za-z0-9_][A-Za-z0-9_.-]*)+/?)$")] = "/models"
    """The folder of the files in an image."""
    plain_http: bool = False
    """Reach the image's registry without TLS."""
    versioned: bool = False
    """Write to `<uri>/<run id>/`, or to a tag that ends in the run id, and never change it. Else each run replaces
    the last."""
    overwrite: bool = False
    """Allow replacing files, or an image, that Lorakeet did not write. The job's inputs are never replaced."""
    secret_ref: SecretRef | None = None
    """`{name}` of a Secret with credentials for this URI alone. Changing it keeps the run."""

    rules = (
        Rule(
            f"!{_IS_IMAGE} || self.uri.matches(r'{IMAGE_URI}')",
            lambda target: not target.is_image or re.fullmatch(IMAGE_URI, target.uri),
            "write an image as oci://registry/repository:tag, with the repository in lower case and no digest",
        ),
        Rule(
            f"{_IS_IMAGE} || ((!has(self.path) || self.path == '/models') && !(has(self.plainHttp) && self.plainHttp))",
            lambda target: target.is_image or (target.path == "/models" and not target.plain_http),
            "path and plainHttp need an oci:// uri",
        ),
        Rule(
            "!(has(self.versioned) && self.versioned && self.uri.startsWith('hf://'))",
            lambda target: not (target.versioned and target.uri.startswith("hf://")),
            "the Hub keeps each run as a commit, so remove versioned and serve a revision",
        ),
        Rule(
            f"!(has(self.versioned) && self.versioned && {_IS_IMAGE}"
            f" && self.uri.matches(':[^:/]{{{_LONGEST_VERSIONED_TAG + 1}}}[^:/]*$'))",
            lambda target: (
                not (target.versioned and target.is_image) or len(split_image(target.uri)[2]) <= _LONGEST_VERSIONED_TAG
            ),
            f"a versioned image's tag may have {_LONGEST_VERSIONED_TAG} characters, as the run id is added to it",
        ),
    )

    @property
    def is_image(self) -> bool:
        return self.uri.startswith("oci://")

    def uri_for(self, run_id: str) -> str:
        """Returns the URI that this run is published at."""
        if not self.versioned:
            return self.uri
        if self.is_image:
            return f"{self.uri}{'-' if split_image(self.uri)[2] else ':'}{run_id}"
        return join_uri(self.uri, run_id)


class Gguf(SpecModel):
    quantization: Quantization = "q8_0"
    """The type of the matrices."""


class Output(SpecModel):
    uri: OutputUri
    """Each run gets a folder under this one."""
    secret_ref: SecretRef | None = None
    """`{name}` of a Secret with credentials for this URI alone. Changing it keeps the run."""
    merge: bool = False
    """Also write the base model with the adapter folded in, in 16 bits, to `<run id>/merged/`."""
    gguf: Gguf | None = None
    """Also write it for llama.cpp and Ollama, to `<run id>/gguf/<job name>.gguf`; `{}` switches it on."""
    publish: list[Publication] = Field(default=[], max_length=MAX_TARGETS)
    """Stable locations to serve from."""
    keep_runs: Count | None = None
    """How many of this job's newest finished runs to keep; all when unset. A run that is in use stays too."""

    rules = (
        Rule(
            "!has(self.publish) || self.publish.all(a, self.publish.exists_one(b, a.uri == b.uri))",
            lambda output: len({target.uri.rstrip("/") for target in output.publish}) == len(output.publish),
            "give each entry of publish a uri of its own",
        ),
    )

    @property
    def merges(self) -> bool:
        return self.merge or any(target.content == "merged" for target in self.publish)

    @property
    def gguf_quantization(self) -> Quantization | None:
        """Returns the type of the GGUF file that is asked for, if one is."""
        is_published = any(target.content == "gguf" for target in self.publish)
        return (self.gguf or Gguf()).quantization if self.gguf or is_published else None

    @property
    def reads_base(self) -> bool:
        """Says whether the export reads the base model's weights."""
        return self.merges or self.gguf_quantization is not None


def gguf_name(run_id: str) -> str:
    """Returns the name of a run's GGUF file, which stays the same from one run of a job to the next."""
    return f"{run_id.rpartition('-')[0]}.gguf"
