"""The parts of a GPU's memory that a plan leaves alone.

A card's memory goes first to the CUDA context, then to libraries that allocate outside torch, and then to the gaps
between the blocks of torch's allocator. Tensors get what is left.
"""

import math

GIB = 2**30

CUDA_CONTEXT = GIB // 2
LIBRARY_RESERVE = GIB  # This holds NCCL's buffers, and the kernels that cuBLAS and Triton load.
_LIBRARY_SHARE = 1 / 8  # On a small card the reserve is only this share.
GPU_OVERHEAD = CUDA_CONTEXT + LIBRARY_RESERVE
GPU_USABLE = 0.92  # Tensors get this share of the allocator's limit, and the rest goes to fragmentation.


def allocator_limit(free_bytes: float) -> int:
    """Returns the cap on torch's allocator for a card that has this much free before the model loads."""
    return int(free_bytes - min(LIBRARY_RESERVE, free_bytes * _LIBRARY_SHARE))


def tensor_room(free_bytes: float, stranded_bytes: float = 0) -> float:
    """Returns how many bytes of tensors a plan may put on a card that has this much free.

    `stranded_bytes` is what the job is known to lose to fragmentation, which counts if it exceeds the usual share.
    """
    limit = allocator_limit(free_bytes)
    return min(limit * GPU_USABLE, limit - stranded_bytes)


def free_on(card_bytes: float) -> float:
    """Returns what is free on a card of this size once a process has opened it."""
    return max(card_bytes - CUDA_CONTEXT, 0)


def card_for(tensor_bytes: float, stranded_bytes: float = 0) -> int:
    """Returns the size of the smallest card on which a plan may put this many bytes of tensors."""
    limit = math.ceil(max(tensor_bytes / GPU_USABLE, tensor_bytes + stranded_bytes)) + 1
    return CUDA_CONTEXT + min(limit + LIBRARY_RESERVE, math.ceil(limit / (1 - _LIBRARY_SHARE)))
