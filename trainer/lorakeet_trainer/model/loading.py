"""Loads the base model one tensor at a time, and puts each where it belongs, in its stored form, as it arrives."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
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
from lorakeet_trainer.device import Device, device_of
from lorakeet_trainer.model.fallback import Notify
from lorakeet_trainer.model.file_layouts import refuse_unstated_quantization
from lorakeet_trainer.model.layers.blocks import pass_between_devices
from lorakeet_trainer.model.layers.expanding import use_expanding_weights
from lorakeet_trainer.model.layers.experts import use_stored_experts
from lorakeet_trainer.model.layers.grouping import choose_groupings
from lorakeet_trainer.model.layers.linear import freeze_linears, use_stored_weight
from lorakeet_trainer.model.layers.one_type import keep_one_type
from lorakeet_trainer.model.layers.storable import (
    by_output,
    is_fused_experts,
    is_plain_linear,
    matrix_names,
    storable,
    weights_its_inputs,
)
from lorakeet_trainer.model.lora import left_alone
from lorakeet_trainer.model.quantized_checkpoint import QuantizedCheckpoint
from lorakeet_trainer.model.run_config import RunConfig
from lorakeet_trainer.model.skeleton import (
    BUILT_IN_KERNELS,
    auto_class,
    blocks_of,
    is_inside,
    text_parameters,
)
from lorakeet_trainer.model.stand_ins import stand_in
from lorakeet_trainer.model.weights.formats import FORMATS, Destination, StoredWeight, share_allocations
from lorakeet_trainer.model.weights.offload import Disk, Offload, Prefetcher
from lorakeet_trainer.model.weights.sharding import Shares
from lorakeet_trainer.model.weights.stacks import Stack, in_groups

log = logging.getLogger(__name__)


class Loader:
    """Loads a model once.

    transformers reads the files, as it knows each architecture's renamed and merged tensors. A hook takes each tensor
    as it is assigned, and leaves a stand-in of no size where the weight goes elsewhere.
    """

    def __init__(
        self,
        config: RunConfig,
        placement: Placement,
        devices: list[Device],
        shares: Shares | None,
        scratch: Path,
        beat: Callable[[], None],
        notify: Notify,
    ) -> None:
        """Takes `shares` under `shard`."""
        inputs = config.inputs
        self._spec = config.spec.model
        self._inputs = inputs
        self._dtype = config.dtype
        self._first_device = devices[0]
        self._shares = shares
        self._left_alone = left_alone(inputs.skeleton, config.lora)
        self._beat = beat
        self._files = {str(path.resolve()) for path in inputs.source.folder.glob("*.safetensors")}
        self._block_devices: dict[str, Device] = {}
        offloads: dict[str, Offload | None] = {}
        prefetchers = {device: Prefetcher(device, config.spec.runtime.pinned_memory) for device in devices}
        disk = Disk(scratch) if any(tier == "disk" for _, tier in placement.blocks) else None
        for (name, block), (index, tier) in zip(blocks_of(inputs.skeleton).items(), placement.blocks, strict=True):
            device = devices[index]
            self._block_devices[name] = device
            offload = None if tier == "device" else Offload(prefetchers[device], disk if tier == "disk" else None)
            offloads |= dict.fromkeys(storable(name, block, self._left_alone), offload)
        modules = {name: inputs.skeleton.get_submodule(name) for name in offloads}
        tensors = {name: [f"{name}.{own}" for own in matrix_names(module)] for name, module in modules.items()}
        self._checkpoint = None
        if inputs.prequantization:
            self._checkpoint = QuantizedCheckpoint(inputs, config.dtype, set().union(*tensors.values()))
        self._kept = self._checkpoint.kept if self._checkpoint else {}
        # These are the parameters that become stored weights, each with its format and where it is offloaded to.
        self._plans: dict[str, tuple[str, Offload | None]] = {}
        dense = set(config.selection.dense)
        for name, offload in offloads.items():
            kind = "none" if self._checkpoint or name in dense else self._spec.quantization
            is_kept = any(tensor in self._kept for tensor in tensors[name])
            if kind != "none" or is_kept or offload or weights_its_inputs(modules[name]):
                self._plans |= dict.fromkeys(tensors[name], (kind, offload))
        experts = {name: module for name, module in modules.items() if is_fused_experts(module)}
        placed = {module: device_of(self._device_of(name)) for name, module in experts.items()}
        groupings = choose_groupings(config.spec.runtime, placed, config.dtype, notify)
        self._groupings = {name: groupings[module] for name, module in experts.items() if module in groupings}
        self._model: Any = None
        self._stored: dict[nn.Module, dict[str, Any]] = {}

    def load(self, attention: str | None) -> Any:
        """Returns the frozen model, with Lorakeet's layers. Under `shard`, it runs only after `Shares.shard`."""
        model = self._read(attention)
        self._log_quantized_share()
        model.requires_grad_(False)
        for name, module in model.named_modules():
            buffers = list(module.named_buffers(recurse=False))
            for attribute, buffer in buffers if buffers and self._inputs.runs(name) else ():
                setattr(module, attribute, buffer.to(self._device_of(name)))
        for name, grouping in self._groupings.items():
            model.get_submodule(name).grouping = grouping
        keep_one_type(model)
        self._replace_stand_ins(model)
        self._put_towers_last(model)
        freeze_linears(model, self._dtype)
        if any(device is not self._first_device for device in self._block_devices.values()):
            blocks = [model.get_submodule(name) for name in self._block_devices]
            devices = [device.torch_device for device in self._block_devices.values()]
            pass_between_devices(blocks, devices, self._first_device.torch_device)
        return model

    def _put_towers_last(self, model: nn.Module) -> None:
        """A model takes its first parameter's device for its own, and a tower that never runs stays on the host."""
        for prefix, parent in list(model.named_modules()):
            for name, child in list(parent.named_children()) if self._inputs.runs(prefix) else ():
                if not self._inputs.runs(f"{prefix}.{name}".lstrip(".")):
                    delattr(parent, name)
                    parent.add_module(name, child)

    def _log_quantized_share(self) -> None:
        skeleton = self._inputs.skeleton
        quantized = [name for name, (kind, _) in self._plans.items() if kind != "none" or name in self._kept]
        share = sum(skeleton.get_parameter(name).numel() for name in quantized) / text_parameters(skeleton)
        if stored := self._inputs.prequantization:
            log.info("%s", f"{share:.1%} of the text model's parameters are quantized, as stored in {stored.kind}")
        elif self._spec.quantization != "none":
            log.info("%s", f"{share:.1%} of the text model's parameters are quantized to {self._spec.quantization}")

    def _read(self, attention: str | None) -> Any:
        inputs = self._inputs
        # Reading ahead in threads would hold every tensor at once.
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
        options = BUILT_IN_KERNELS | {
            "dtype": self._dtype,
            "use_kernels": False,  # On a GPU it would otherwise fetch unpinned code from the Hub, and run it.
            "output_loading_info": True,
            "ignore_mismatched_sizes": True,
            "attn_implementation": attention,
        }
        with (
            self._first_device.loading(),
            register_module_module_registration_hook(self._notice_model),
            register_module_parameter_registration_hook(self._take),  # type: ignore[arg-type]
        ):
            if self._checkpoint:
                model, found = self._checkpoint.load(**options)
            else:
                files = [inputs.source.folder / file for file in inputs.source.weight_files()]
                refuse_unstated_quantization(self._spec.uri, files)
                options |= {"use_safetensors": True, "trust_remote_code": self._spec.trust_remote_code}
                model, found = auto_class(inputs.config).from_pretrained(
                    inputs.source.folder, config=inputs.config, **options
                )
        if lacking := sorted(
            filter(inputs.needs, {*found["missing_keys"], *(key[0] for key in found["mismatched_keys"])})
        ):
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
        found = (device for block, device in self._block_devices.items() if is_inside(name, block))
        return next(found, self._first_device).torch_device

    def _is_sharded(self, name: str) -> bool:
        in_block = any(is_inside(name, block) for block in self._block_devices)
        return in_block and not any(is_inside(name, whole) for whole in self._left_alone)

    def _take(self, module: nn.Module, attribute: str, weight: nn.Parameter | None) -> nn.Parameter | None:
        """Returns the parameter that the module gets instead of `weight`, or None to leave it."""
        if weight is None or weight.is_meta or self._model is None or module not in self._names:
            return None
        name = self._names[module]
        # A tied weight is assigned a second time. A tower that is never run stays mapped from the file.
        is_placed = getattr(weight, "placed", False) and weight.device == self._device_of(name)
        if is_placed or not self._inputs.runs(name):
            return None
        self._beat()
        if (tensor := f"{name}.{attribute}") in self._plans:
            stored = list(self._store(tensor, by_output(module, weight.data)))
            if weight.ndim == 3 and not self._shares:
                share_allocations(stored)
            self._stored.setdefault(module, {})[attribute] = Stack(stored) if weight.ndim == 3 else stored[0]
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

    def _store(self, name: str, weight: Tensor) -> Iterator[StoredWeight]:
        """Yields each of a parameter's matrices in its stored form, or each group of them."""
        kind, offload = self._plans[name]
        destination = Destination(weight.dtype, self._device_of(name), offload)
        if self._checkpoint and name in self._kept:
            matrices: Iterable[StoredWeight] = self._checkpoint.stored(name, destination)
        else:
            matrices = self._quantize(weight, kind, destination)
        grouping = self._groupings.get(name.rpartition(".")[0])
        for stored in in_groups(matrices, grouping.size) if grouping else matrices:
            for part in stored.modules():
                if self._shares and isinstance(packed := getattr(part, "packed", None), Tensor):
                    part.packed = nn.Parameter(self._shares.keep(part, "packed", packed.data), requires_grad=False)
            yield stored

    def _quantize(self, weight: Tensor, kind: str, destination: Destination) -> Iterator[StoredWeight]:
        for matrix in weight if weight.ndim == 3 else [weight]:
            stored = FORMATS[kind].of(matrix, self._spec, destination)
            self._first_device.release_files(self._files)
            yield stored

    def _replace_stand_ins(self, model: nn.Module) -> None:
        parents = {child: parent for parent in model.modules() for child in parent.children()}
        for module, stored in self._stored.items():
            if is_fused_experts(module):
                use_stored_experts(module, parents[module], stored)
            elif is_plain_linear(module):
                use_stored_weight(module, stored["weight"])
            else:
                use_expanding_weights(module, parents[module], stored)
