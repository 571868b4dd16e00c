"""Writes requirements/*.txt from what is installed: each extra of the project, with all that it depends on."""

from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
# torch has a file of its own, because its build depends on the machine. It pins its CUDA libraries itself.
NOT_PINNED = ("lorakeet", "torch", "nvidia-", "cuda-", "triton")


def closure(name: str, extras: set[str], seen: set[tuple[str, str]]) -> set[str]:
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
    for extra, needed in names.items():
        pins = [f"{name}=={metadata.version(name)}\n" for name in sorted(needed) if not name.startswith(NOT_PINNED)]
        (ROOT / "requirements" / f"{extra}.txt").write_text("# Written by `make pin`.\n" + "".join(pins))


if __name__ == "__main__":
    main()
