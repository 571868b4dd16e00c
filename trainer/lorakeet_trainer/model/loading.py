"""Loads the base model one tensor at a time, and puts each where it belongs, in its stored form, as it arrives."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from lorakeet.errors import Failure, Reason
from lorakeet.placement import Placement
from lorakeet.recipe import BaseModelSpec
from lorakeet_trainer.device import Device
from lorakeet_trainer.model.inputs import Inputs
from lorakeet_trainer.model.layers.blocks import pass_between_devices
from lorakeet_trainer.model.layers.experts import (
    EXPERT_TENSORS,
    is_fused_experts,
    is_transposed,
    use_stored_experts,
    weights_its_inputs,
)
from lorakeet_trainer.model.layers.linear import PLAIN_LINEARS, freeze_linears, transposed_if_conv1d, use_stored_weight
from lorakeet_trainer.model.skeleton import BUILT_IN_KERNELS, auto_class, blocks_of, is_linear, is_text
from lorakeet_trainer.model.weights.formats import FORMATS, StoredWeight, stand_in
from lorakeet_trainer.model.weights.offload import Disk, Offload, Prefetcher
from lorakeet_trainer.model.weights.sharding import Shares


def _is_inside(name: str, outer: str) -> bool:
    return f"{name}.".startswith(f"{outer}.")


def storable(block_name: str, block: nn.Module, trained_whole: set[str]) -> dict[str, nn.Module]:
    """Returns the modules of a block whose weights can be quantized and offloaded."""
    return {
        name: module
        for name, module in block.named_modules(prefix=block_name)
        if (is_fused_experts(module) or (type(module) in PLAIN_LINEARS and is_linear(name, module)))
        and not any(_is_inside(name, whole) for whole in trained_whole)
    }


class Loader:
    """Loads a model once.

    transformers reads the files, as it knows each architecture's renamed and merged tensors. A hook takes each tensor
    as it is assigned, and leaves a stand-in of no size where the weight goes elsewhere.
    """

    def __init__(
        self,
        spec: BaseModelSpec,
        inputs: Inputs,
        placement: Placement,
        devices: list[Device],
        shares: Shares | None,
        trained_whole: set[str],
        scratch: Path,
        beat: Callable[[], None],
    ) -> None:
        """Takes `shares` under `shard`. The modules in `trained_whole` stay as they are, since peft copies them."""
        self._spec = spec
        self._inputs = inputs
        self._first_device = devices[0]
        self._shares = shares
        self._trained_whole = trained_whole
        self._beat = beat
        self._files = {str(path.resolve()) for path in inputs.source.folder.glob("*.safetensors")}
        self._block_devices: dict[str, Device] = {}
        # These are the modules whose weights are stored, each with where it is offloaded to, if anywhere.
        self._offloads: dict[str, Offload | None] = {}
        prefetchers = {device: Prefetcher(device) for device in devices}
        disk = Disk(scratch) if any(tier == "disk" for _, tier in placement.blocks) else None
        for (name, block), (index, tier) in zip(blocks_of(inputs.skeleton).items(), placement.blocks, strict=True):
            device = devices[index]
            self._block_devices[name] = device
            offload = None if tier == "device" else Offload(prefetchers[device], disk if tier == "disk" else None)
            for inner, module in storable(name, block, trained_whole).items():
                if spec.quantization != "none" or offload or weights_its_inputs(module):
                    self._offloads[inner] = offload
        self._model: Any = None
        self._stored: dict[nn.Module, dict[str, Any]] = {}

    def load(self, dtype: torch.dtype, attention: str | None) -> Any:
        """Returns the frozen model, with Lorakeet's layers. Under `shard`, it runs only after `Shares.shard`."""
        model = self._read(dtype, attention)
        model.requires_grad_(False)
        for name, module in model.named_modules():
            for attribute, buffer in module.named_buffers(recurse=False) if is_text(name) else ():
                setattr(module, attribute, buffer.to(self._device_of(name)))
        self._replace_stand_ins(model)
        freeze_linears(model, dtype)
        if any(device is not self._first_device for device in self._block_devices.values()):
            blocks = [model.get_submodule(name) for name in self._block_devices]
            devices = [device.torch_device for device in self._block_devices.values()]
            pass_between_devices(blocks, devices, self._first_device.torch_device)
        return model

    def _read(self, dtype: torch.dtype, attention: str | None) -> Any:
        # Reading ahead in threads would hold every tensor at once.
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
        with (
            self._first_device.loading(),
            register_module_module_registration_hook(self._notice_model),
            register_module_parameter_registration_hook(self._take),  # type: ignore[arg-type]
        ):
            model, found = auto_class(self._inputs.config).from_pretrained(
                self._inputs.source.folder,
                config=self._inputs.config,
                dtype=dtype,
                use_safetensors=True,
                use_kernels=False,  # On a GPU it would otherwise fetch unpinned code from the Hub, and run it.
                trust_remote_code=self._spec.trust_remote_code,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **BUILT_IN_KERNELS | {"attn_implementation": attention},
            )
        if lacking := sorted(filter(is_text, {*found["missing_keys"], *(key[0] for key in found["mismatched_keys"])})):
            message = f"{self._spec.uri} does not match its config.json: {lacking[0]} is missing or has another shape"
            raise Failure(Reason.MODEL_NOT_FOUND, message)
        return model

    def _notice_model(self, parent: nn.Module, *_: Any) -> None:
        if type(parent).__name__ == type(self._inputs.skeleton).__name__:
            self._model = parent

    @cached_property
    def _names(self) -> dict[nn.Module, str]:
        return {module: name for name, module in self._model.named_modules()}

    def _device_of(self, name: str) -> torch.device:
        found = (device for block, device in self._block_devices.items() if _is_inside(name, block))
        return next(found, self._first_device).torch_device

    def _is_sharded(self, name: str) -> bool:
        in_block = any(_is_inside(name, block) for block in self._block_devices)
        return in_block and not any(_is_inside(name, whole) for whole in self._trained_whole)

    def _take(self, module: nn.Module, attribute: str, weight: nn.Parameter | None) -> nn.Parameter | None:
        """Returns the parameter that the module gets instead of `weight`, or None to leave it."""
        if weight is None or weight.is_meta or self._model is None or module not in self._names:
            return None
        name = self._names[module]
        # A tied weight is assigned a second time. A vision tower is never run, so it stays mapped from the file.
        if getattr(weight, "placed", False) or not is_text(name):
            return None
        self._beat()
        if name in self._offloads and attribute in ("weight", *EXPERT_TENSORS):
            if attribute == "weight":
                stored: nn.Module = self._store(name, transposed_if_conv1d(module, weight.data))
            else:
                matrices = weight.data.mT if is_transposed(module) else weight.data
                stored = nn.ModuleList(self._store(name, matrix) for matrix in matrices)
            self._stored.setdefault(module, {})[attribute] = stored
            data = stand_in(weight.shape, weight.dtype, self._device_of(name))
        elif self._shares and weight.ndim and self._is_sharded(name):
            data = self._shares.keep(module, attribute, weight.data)
        else:
            data = weight.data.to(self._device_of(name), copy=True)
        self._first_device.release_files(self._files)
        result = nn.Parameter(data, requires_grad=False)
        # By these marks transformers knows that a weight was loaded and must not be initialized.
        vars(result).update(vars(weight), placed=True)
        return result

    def _store(self, name: str, matrix: Tensor) -> StoredWeight:
        stored = FORMATS[self._spec.quantization](matrix, self._spec, self._device_of(name), self._offloads[name])
        if self._shares:
            stored.packed = nn.Parameter(self._shares.keep(stored, "packed", stored.packed.data), requires_grad=False)
        self._first_device.release_files(self._files)
        return stored

    def _replace_stand_ins(self, model: nn.Module) -> None:
        parents = {child: parent for parent in model.modules() for child in parent.children()}
        for module, stored in self._stored.items():
            if "weight" in stored:
                use_stored_weight(module, stored["weight"])
            else:
                use_stored_experts(module, parents[module], stored)
