"""Models the time of a step on an H100 SXM, by adding up its operations at assumed rates. Nothing here is measured."""

from collections import Counter
from typing import Any

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hack.nullgpu import driver

PRODUCT_RATE = 680e12  # These three are in operations a second.
ATTENTION_FORWARD_RATE = 330e12
ATTENTION_BACKWARD_RATE = 280e12
BYTES_A_SECOND = 2.6e12
LAUNCH_SECONDS = 3e-6
_LARGEST_RANK = 64  # A product with a side that is no longer than this is taken to be an adapter's.


class Roofline(TorchDispatchMode):
    """A context that charges each operation for its arithmetic, its bytes or its launch, whichever takes longest."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: Counter[str] = Counter()
        self._run_compiled = CachingAutotuner.run

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> Any:
        # Compiled kernels do not pass through the dispatcher.
        def run_and_charge(kernel: Any, *args: Any, **options: Any) -> Any:
            self._charge("compiled element-wise", args)
            return self._run_compiled(kernel, *args, **options)

        CachingAutotuner.run = run_and_charge  # type: ignore[method-assign, assignment]
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        CachingAutotuner.run = self._run_compiled  # type: ignore[method-assign]
        super().__exit__(*details)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = driver.read("launches")
        result = operation(*args, **kwargs or {})
        name = operation._opname
        if name in ("mm", "addmm", "addmm_"):
            rows, inner = args[-2].shape
            columns = args[-1].shape[1]
            kind = "adapter products" if min(rows, inner, columns) <= _LARGEST_RANK else "frozen products"
            self._charge(kind, (args, result), 2 * rows * inner * columns / PRODUCT_RATE)
        elif name == "_varlen_attn":
            self._charge("attention", (args, result), 2 * args[0].numel() * args[5] / ATTENTION_FORWARD_RATE)
        elif name == "_varlen_attn_backward":
            self._charge("attention", (args, result), 5 * args[0].numel() * args[8] / ATTENTION_BACKWARD_RATE)
        elif driver.read("launches") > before or name in ("clone", "copy_"):
            self._charge("element-wise", (args, result))
        return result

    def _charge(self, kind: str, operands: Any, arithmetic_seconds: float = 0) -> None:
        tensors = [leaf for leaf in tree_leaves(operands) if torch.is_tensor(leaf) and leaf.is_cuda]
        size = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)
        self.seconds[kind] += max(arithmetic_seconds, size / BYTES_A_SECOND, LAUNCH_SECONDS)  # type: ignore[assignment]
