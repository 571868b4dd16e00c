"""Loads the weights one tensor at a time, and puts each in its place, in its stored form, as it arrives."""

import os
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from lorakeet.errors import Failure, Reason
from lorakeet.placement import Placement
from lorakeet.recipe import BaseModelSpec
from lorakeet_trainer.model.cpu.malloc import release_mapped, tensors_outside_the_heap
from lorakeet_trainer.model.layers.experts import (
    EXPERT_TENSORS,
    is_fused_experts,
    is_llama4,
    is_transposed,
    use_stored_experts,
)
from lorakeet_trainer.model.skeleton import auto_class, blocks_of, is_linear, is_text
from lorakeet_trainer.model.weights.offload import Prefetcher
from lorakeet_trainer.model.weights.stored import FROZEN_CLASSES, Disk, StoredMatrix

CPU = torch.device("cpu")


def storable(block_name: str, block: nn.Module, trained_whole: set[str]) -> dict[str, nn.Module]:
    """The modules of a block whose weights can be quantized and offloaded."""
    return {
        name: module
        for name, module in block.named_modules(prefix=block_name)
        if (is_fused_experts(module) or (type(module) in FROZEN_CLASSES and is_linear(name, module)))
        and not any(f"{name}.".startswith(f"{whole}.") for whole in trained_whole)
    }


class Loader:
    """transformers reads the files, as it knows each architecture's renamed and merged tensors. A hook takes each
    tensor as it is assigned, and leaves a stand-in of no size where the weight goes elsewhere."""

    def __init__(
        self,
        spec: BaseModelSpec,
        skeleton: Any,
        placement: Placement,
        devices: list[torch.device],
        trained_whole: set[str],
        scratch: Path,
        beat: Callable[[], None],
    ) -> None:
        self._spec, self._devices, self._scratch, self._beat = spec, devices, scratch, beat
        self._class, self._sharded = type(skeleton), placement.strategy == "shard"
        self._block_devices: dict[str, torch.device] = {}
        self._places: dict[str, str] = {}
        for (name, block), (device, place) in zip(blocks_of(skeleton).items(), placement.blocks, strict=True):
            self._block_devices[name] = devices[device]
            for inner, module in storable(name, block, trained_whole).items():
                if spec.quantization != "none" or place != "device" or is_llama4(module):
                    self._places[inner] = place
        self._prefetchers = {
            devices[index]: Prefetcher(devices[index]) for index, at in placement.blocks if at != "device"
        }
        self._model: Any = None
        self._stored: dict[nn.Module, dict[str, nn.Module]] = {}
        self._files: set[str] = set()

    def load(self, folder: Path, config: Any, dtype: torch.dtype, attention: str | None) -> Any:
        # Reading ahead in threads would hold every tensor at once.
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
        self._files = {str(path.resolve()) for path in folder.glob("*.safetensors")}
        with (
            tensors_outside_the_heap(),
            register_module_module_registration_hook(self._notice_model),
            register_module_parameter_registration_hook(self._take),  # type: ignore[arg-type]
        ):
            model, found = auto_class(config).from_pretrained(
                folder,
                config=config,
                dtype=dtype,
                attn_implementation=attention,
                use_safetensors=True,
                use_kernels=False,  # or on a GPU it would fetch unpinned code from the Hub, and run it
                trust_remote_code=self._spec.trust_remote_code,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
        if lacking := sorted(filter(is_text, {*found["missing_keys"], *(key[0] for key in found["mismatched_keys"])})):
            message = f"{self._spec.uri} does not match its config.json: {lacking[0]} is missing or has another shape"
            raise Failure(Reason.MODEL_NOT_FOUND, message)
        model.requires_grad_(False)
        for name, module in model.named_modules():
            for attribute, buffer in module.named_buffers(recurse=False) if is_text(name) else ():
                module._buffers[attribute] = buffer.to(self._device_of(name))
        if len(set(self._block_devices.values()) | {self._devices[0]}) > 1:
            self._pass_between_devices(model)
        return model

    def _notice_model(self, parent: nn.Module, *_: Any) -> None:
        if type(parent).__name__ == self._class.__name__:
            self._model = parent

    @cached_property
    def _names(self) -> dict[nn.Module, str]:
        return {module: name for name, module in self._model.named_modules()}

    @cached_property
    def _disk(self) -> Disk:
        return Disk(self._scratch)

    def _device_of(self, name: str) -> torch.device:
        found = (device for block, device in self._block_devices.items() if f"{name}.".startswith(f"{block}."))
        return next(found, self._devices[0])

    def _take(self, module: nn.Module, attribute: str, weight: nn.Parameter | None) -> nn.Parameter | None:
        if weight is None or weight.is_meta or self._model is None or module not in self._names:
            return None
        if getattr(weight, "placed", False):
            return None  # a tied weight, assigned a second time
        self._beat()
        name = self._names[module]
        device = self._device_of(name)
        if name in self._places and attribute in ("weight", *EXPERT_TENSORS):
            self._store(module, attribute, weight.data, device, self._places[name])
            return _with_data(weight, torch.zeros((), dtype=weight.dtype, device=device).expand(weight.shape))
        # A vision tower is never run, and FSDP takes its share later: both stay mapped from the file.
        if is_text(name) and not (self._sharded and any(name.startswith(block) for block in self._block_devices)):
            weight = _with_data(weight, weight.data.to(device, copy=True))
            release_mapped(self._files)
        return weight

    def _store(self, module: nn.Module, attribute: str, weight: Tensor, device: torch.device, place: str) -> None:
        home = self._disk if place == "disk" else CPU if place == "cpu" or self._sharded else device
        prefetcher = None if place == "device" else self._prefetchers[device]

        def stored(matrix: Tensor, transposed: bool) -> StoredMatrix:
            result = StoredMatrix(matrix.T if transposed else matrix, self._spec, device, home, prefetcher)
            release_mapped(self._files)
            return result

        if attribute == "weight":
            matrices: nn.Module = stored(weight, not isinstance(module, nn.Linear))
        else:
            matrices = nn.ModuleList(stored(expert, is_transposed(module)) for expert in weight)
        self._stored.setdefault(module, {})[attribute] = matrices

    def install(self, model: nn.Module) -> None:
        """Switches the stand-ins for the stored weights."""
        parents = {child: parent for parent in model.modules() for child in parent.children()}
        for module, stored in self._stored.items():
            if "weight" in stored:
                del module.weight
                module.stored, module.__class__ = stored["weight"], FROZEN_CLASSES[type(module)]
            else:
                module.stored = nn.ModuleDict(stored)
                use_stored_experts(module, parents[module])
        self._stored = {}

    def _pass_between_devices(self, model: Any) -> None:
        def arrive(device: torch.device, _: nn.Module, args: Any, kwargs: Any) -> Any:
            return send_to_device((args, kwargs), device)

        for name, device in self._block_devices.items():
            block = model.get_submodule(name)
            block.register_forward_pre_hook(partial(arrive, device), with_kwargs=True)
        block.register_forward_hook(lambda _, __, output: send_to_device(output, self._devices[0]))


def _with_data(weight: nn.Parameter, data: Tensor) -> nn.Parameter:
    """Keeps the marks by which transformers knows that a weight was loaded and must not be initialized."""
    result = nn.Parameter(data, requires_grad=False)
    vars(result).update(vars(weight), placed=True)
    return result
