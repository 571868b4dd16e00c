"""Gives the null GPU its numbers.

Each operation runs twice: through torch's CUDA code, which checks it and allocates its results, and then on CPU tensors
that alias the same memory.
"""

import threading
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from hack.nullgpu import driver, graphs
from hack.nullgpu.attention import attention, is_attention

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_CPU = torch.device("cpu")
# These launch no kernel, so the driver does all that they need.
_WITHOUT_KERNELS = {
    "_local_scalar_dense",
    "_pin_memory",
    "_unsafe_view",
    "empty",
    "empty_like",
    "empty_strided",
    "is_pinned",
    "new_empty",
    "new_empty_strided",
    "record_stream",
    "resize_",
    "resize_storage_bytes_",
    "set_",
}
# The CUDA code of these reads a kernel's result to size its own, so they run on the CPU alone.
_SIZED_BY_DATA = {
    "_unique2",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
    "repeat_interleave",
    "unique_consecutive",
}
# torch builds the kernels of these when they are first used, through calls that the driver lacks.
_BUILT_ON_USE = {"prod"}
# The CPU lacks these, or wants other tensors from the forward pass, so torch's own formulas take their place.
_DECOMPOSED = {"_fused_rms_norm_backward", "log_sigmoid_backward", "native_layer_norm_backward"}
INDEXING = {"_index_put_impl_", "index", "index_put", "index_put_"}


def _is_cuda(value: Any) -> bool:
    return value.is_cuda if isinstance(value, Tensor) else isinstance(value, torch.device) and value.type == "cuda"


def on_host(value: Any) -> Any:
    """Turns a CUDA tensor into a CPU tensor with the same memory, and a CUDA device into the CPU."""
    if not _is_cuda(value):
        return value
    if isinstance(value, torch.device):
        return _CPU
    storage = value.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
    empty: Any = torch.empty(0, dtype=value.dtype, device=_CPU)
    result = empty.set_(alias, value.storage_offset(), value.shape, value.stride())
    # A conjugate or a negation may be only a flag on the tensor, as in the gradient of complex rotary embeddings.
    torch._C._set_conj(result, value.is_conj())
    torch._C._set_neg(result, value.is_neg())
    return result


def on_device(value: Tensor, device: torch.device) -> Tensor:
    """Returns a CUDA tensor with a CPU tensor's numbers, also in `shapes`, where the driver skips a large copy."""
    result = value.to(device)
    on_host(result).copy_(value)
    return result


def _compute(operation: Any, args: Args, kwargs: Kwargs) -> Any:
    """Runs an operation on the CPU, allowing for the forms that only CUDA takes."""
    name = operation._opname
    args, kwargs = tree_map(on_host, (args, kwargs))
    if is_attention(name):
        names = (argument.name for argument in operation._schema.arguments)
        return attention(dict(zip(names, args, strict=False)) | kwargs)
    if name in ("_softmax", "_log_softmax") and args[2]:
        return operation(args[0].float(), args[1], False)
    if name in ("_softmax_backward_data", "_log_softmax_backward_data"):
        return operation(*args[:3], args[0].dtype)
    if operation is torch.ops.aten.mm.dtype:
        return torch.mm(args[0].float(), args[1].float())
    if name == "log_sigmoid_forward":
        return operation(*args)[:1]  # Only the CPU keeps a second result for the backward pass.
    if name in _DECOMPOSED:
        return get_decompositions([operation])[operation](*args)
    if name == "histc":
        return operation(args[0].float(), *args[1:], **kwargs)
    return operation(*args, **kwargs)


def _is_sized_by_data(name: str, args: Args) -> bool:
    masked = name in INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1])
    return masked or name in _SIZED_BY_DATA


def _run_collective(operation: Any, args: Args, kwargs: Kwargs) -> Any:
    """Runs a collective on gloo, to its end."""
    result = _compute(operation, args, kwargs)
    work = result[-1] if isinstance(result, tuple) else result
    torch.distributed.Work.unbox(work).wait()
    return (args[0], work) if isinstance(result, tuple) else work


def _run_on_host(operation: Any, args: Args, kwargs: Kwargs, device: torch.device) -> Any:
    driver.count_wait()
    result = _compute(operation, args, kwargs)
    if operation._schema.is_mutable:
        if graph := graphs.recording():  # A real card fills a mask with one number without a wait.
            graph.operations.append(partial(_compute, operation, args, kwargs))
        return args[0]
    return tree_map(lambda value: on_device(value, device) if isinstance(value, Tensor) else value, result)


def _run_twice(operation: Any, args: Args, kwargs: Kwargs) -> Any:
    with driver.dry_run():
        result = operation(*args, **kwargs)
    if graph := graphs.recording():
        # A tensor may be given another shape later, and a kernel keeps the one that it was launched with.
        launch = tree_map(lambda one: one.detach() if isinstance(one, Tensor) else one, (args, kwargs, result))
        graph.operations.append(partial(_fill, operation, *launch))
    else:
        _fill(operation, args, kwargs, result)
    return result


def _fill(operation: Any, args: Args, kwargs: Kwargs, result: Any) -> None:
    """Writes an operation's numbers into its results."""
    values = _compute(operation, args, kwargs)
    # An attention kernel has more results than are computed here, which only its backward kernel would read.
    for output, value in zip(tree_leaves(result), tree_leaves(values), strict=False):
        if isinstance(output, Tensor) and value is not None and output.data_ptr() != value.data_ptr():
            on_host(output).copy_(value.reshape(output.shape))


class Values(TorchDispatchMode):
    """A dispatch mode that computes the results of CUDA operations on the CPU."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        name = operation._opname
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # It comes back here as operations on its local tensors.
        if name in _WITHOUT_KERNELS or operation.is_view or torch.Tag.inplace_view in operation.tags:
            return operation(*args, **kwargs)
        first = next(filter(_is_cuda, tree_leaves((args, kwargs))), None)
        if first is None:
            return operation(*args, **kwargs)
        if "cudnn" in name:
            raise NotImplementedError(f"the null GPU has no cuDNN, which {name} needs")
        if operation.namespace == "lorakeet":
            return self._run_its_code(operation, args, kwargs)
        if operation.namespace == "c10d":
            return _run_collective(operation, args, kwargs)
        if _is_sized_by_data(name, args):
            return _run_on_host(operation, args, kwargs, first.device)
        if name in _BUILT_ON_USE:
            return on_device(_compute(operation, args, kwargs), first.device)
        return _run_twice(operation, args, kwargs)

    def _run_its_code(self, operation: Any, args: Args, kwargs: Kwargs) -> Any:
        """Runs an operator that is written in Python. Autograd's layer takes its composite operations apart."""
        keys: Any = torch.DispatchKey
        with self, torch.no_grad(), torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False):
            return operation.redispatch(torch.DispatchKeySet(keys.CUDA), *args, **kwargs)


def _print_from_host() -> None:
    """Formats tensors on the CPU. torch leaves every dispatch mode to print, and would size its work by garbage."""
    printing: Any = torch._tensor_str
    formatted = printing._tensor_str
    printing._tensor_str = lambda tensor, indent: formatted(on_host(tensor), indent)


def compute_values() -> None:
    """Gives numbers to the operations of this thread, and of each thread that starts later."""
    _print_from_host()
    Values().__enter__()
    thread: Any = threading.Thread
    bootstrap = thread._bootstrap_inner

    def bootstrap_with_values(self: threading.Thread) -> None:
        torch._C._push_on_torch_dispatch_stack(Values())
        try:
            bootstrap(self)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    thread._bootstrap_inner = bootstrap_with_values
