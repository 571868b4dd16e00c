"""Adapts libraries to the null GPU, each when it is imported. Nothing of Lorakeet's is patched."""

import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from hack.nullgpu import graphs

Patch = Callable[[Any], None]


class _PatchingFinder:
    """An import hook that calls a function on a module once the module has run."""

    def __init__(self, patches: dict[str, Patch]) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self._patches else None
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            self._patches[name](module)

        loader.exec_module = execute_and_patch
        return spec


def _switch_off_cudnn(torch: Any) -> None:
    """Keeps convolutions away from cuDNN, which needs a real driver. Its attention is the program's to switch off."""
    torch.backends.cudnn.enabled = False


def _replace_nccl(torch: Any) -> None:
    """Gives gloo the collectives that were meant for NCCL."""
    connect = torch.distributed.init_process_group

    def connect_with_gloo(backend: str | None = None, *args: Any, **options: Any) -> None:
        options.pop("device_id", None)
        connect((backend or "gloo").replace("nccl", "gloo"), *args, **options)

    torch.distributed.init_process_group = connect_with_gloo


def _patch_torch(torch: Any) -> None:
    _switch_off_cudnn(torch)
    _replace_nccl(torch)
    graphs.install(torch)
    if os.environ.get("NULLGPU_VALUES"):
        from hack.nullgpu.values import compute_values

        compute_values()
    elif os.environ.get("NULLGPU_INTEGERS"):
        from hack.nullgpu.integers import compute_integers

        compute_integers()


def _pretend_host_memory(psutil: Any) -> None:
    """Makes psutil report NULLGPU_HOST_MIB of memory, all of it free."""
    measure = psutil.virtual_memory

    def pretended() -> Any:
        if not (mebibytes := os.environ.get("NULLGPU_HOST_MIB")):
            return measure()
        size = int(mebibytes) << 20
        return measure()._replace(total=size, available=size, free=size, used=0, percent=0.0)

    psutil.virtual_memory = pretended


def install() -> None:
    """Arranges for the patches of the mode that `nullgpu` has chosen."""
    patches: dict[str, Patch] = {"torch": _patch_torch}
    if os.environ.get("NULLGPU_SHAPES"):
        patches["psutil"] = _pretend_host_memory
    sys.meta_path.insert(0, _PatchingFinder(patches))
