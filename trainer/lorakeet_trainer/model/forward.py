"""Runs the model: for the loss of one micro-batch, or to generate."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lorakeet_trainer.data.token_files import TARGET_BIT, unpack
from lorakeet_trainer.model.layers.attention import Attention, Packing
from lorakeet_trainer.model.layers.logprobs import cross_entropy_sum

_positions: ContextVar[Tensor | None] = ContextVar("positions", default=None)  # those before a target, in this thread


class Forward:
    def __init__(
        self,
        model: Any,
        blocks: list[nn.Module],
        attention: Attention,
        device: torch.device,
        dtype: torch.dtype,
        compiled: bool,
    ) -> None:
        self.model, self.attention, self.device, self._dtype = model, attention, device, dtype
        self.compiled = compiled
        self.recomputed = 0  # how many blocks, from the first, are run again in the backward pass
        # The model's own head runs, with whatever scale or soft cap follows it, but only where there is a target.
        model.get_output_embeddings().register_forward_pre_hook(self._keep_targets)
        for index, block in enumerate(blocks):
            block.forward = partial(self._run_block, index, block.forward)

    def _keep_targets(self, _: nn.Module, args: tuple[Tensor]) -> tuple[Tensor] | None:
        positions = _positions.get()
        return None if positions is None else (args[0].flatten(0, 1)[positions].unsqueeze(0),)

    @torch.no_grad()
    def draws_random_numbers(self) -> bool:
        """As dropout does, the adapters' or the model's own."""
        before = torch.get_rng_state()
        self.model.train()
        self.loss_sum([np.array([0, 1 << TARGET_BIT], np.uint32)])
        return not torch.equal(before, torch.get_rng_state())

    @contextmanager
    def generating(self) -> Iterator[None]:
        """Packed attention keeps no cache, and compiling for one token at a time would not repay itself."""
        self.model.eval()
        with ExitStack() as stack:
            if self.attention.packed:
                self.model.set_attn_implementation("sdpa")
                stack.callback(self.model.set_attn_implementation, self.attention.implementation)
            if self.compiled:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.autocast(self.device.type, self._dtype, enabled=self._dtype != torch.float32))
            yield

    def _run_block(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if index < self.recomputed and torch.is_grad_enabled():
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)
        return forward(*args, **kwargs)

    def loss_sum(self, examples: list[NDArray[np.uint32]]) -> Tensor:
        """The cross entropy summed over the examples' targets."""
        lengths = [len(example) for example in examples]
        inputs: dict[str, Any]
        if self.attention.packed:
            packed = np.concatenate(examples)[None]
            edges = self._tensor(np.cumsum([0, *lengths], dtype=np.int32)) if self.attention.flash else None
            positions = np.concatenate([np.arange(length) for length in lengths])[None]
            inputs = {"position_ids": self._tensor(positions), "packing": Packing(lengths, edges)}
        else:
            real = np.arange(max(lengths)) < np.array(lengths)[:, None]
            packed = np.zeros(real.shape, np.uint32)
            packed[real] = np.concatenate(examples)
            inputs = {"attention_mask": self._tensor(real.astype(np.int64))}
        ids, is_target = unpack(packed)
        # An example's first token is never a target, so the position before a target is in the same example.
        targets = np.flatnonzero(is_target)
        _positions.set(self._tensor(targets - 1))
        try:
            with torch.autocast(self.device.type, self._dtype, enabled=self._dtype != torch.float32):
                logits = self.model(input_ids=self._tensor(ids), use_cache=False, **inputs).logits
        finally:
            _positions.set(None)
        assert logits.shape[:2] == (1, len(targets)), "the model did not call its output embeddings"
        return cross_entropy_sum(logits.squeeze(0), self._tensor(ids.ravel()[targets]), self.compiled)

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(array)
        # From pinned memory, the copy does not wait for the GPU to finish the micro-batch before.
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor
