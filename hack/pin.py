"""Writes requirements/*.txt from what is installed: each extra of the project, with all that it depends on.

It needs the CUDA build of torch, whose libraries go to cuda.txt, so `make pin` runs it on the null GPU.
"""

from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
# The versions of torch and torchvision are in hack/install-torch, because their builds depend on the machine.
NOT_PINNED = {"lorakeet", "torch", "torchvision"}
CUDA_PREFIXES = ("nvidia-", "cuda-", "triton")


def closure(name: str, extras: set[str], seen: set[tuple[str, str]]) -> set[str]:
    """Returns a package's name, with the names of all that it needs with these extras."""
    names: set[str] = {canonicalize_name(name)}
    for extra in {"", *extras}:
        if (name, extra) not in seen:
            seen.add((name, extra))
            for requirement in map(Requirement, metadata.requires(name) or []):
                if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
                    names |= closure(requirement.name, requirement.extras, seen)
    return names


def main() -> None:
    names = {extra: closure("lorakeet", {extra}, set()) for extra in ("operator", "trainer", "dev")}
    names["trainer"] |= closure("lorakeet", {"tracking"}, set())  # the trainer image has the trackers' clients
    names["dev"] -= names["operator"] | names["trainer"]
    names["cuda"] = {name for name in names["trainer"] if name.startswith(CUDA_PREFIXES)}
    if not names["cuda"]:
        raise SystemExit("this is not the CUDA build of torch; run `make pin`")
    names["trainer"] -= names["cuda"]
    for extra, needed in names.items():
        pins = [f"{name}=={metadata.version(name)}\n" for name in sorted(needed - NOT_PINNED)]
        (ROOT / "requirements" / f"{extra}.txt").write_text("# Written by `make pin`.\n" + "".join(pins))


if __name__ == "__main__":
    main()
