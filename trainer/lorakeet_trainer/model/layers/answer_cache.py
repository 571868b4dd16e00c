"""The keys and values of the answers that are being sampled, for models whose attention is packed."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lorakeet_trainer.device import Device
from lorakeet_trainer.model.layers.tiled_attention import Scoring


class AnswerCache:
    """Each answer has a row, in which its prompt ends at the same column as all the others do.

    The first pass has each distinct prompt once. Every later pass has one token of each answer that `hold` keeps.
    A layer is known by its turn in a pass, as some models call one module several times.
    """

    def __init__(self, starts: list[int], lengths: list[int], new_tokens: int, device: Device) -> None:
        """For each answer, `starts` and `lengths` say where its prompt is in the first pass."""
        self.is_filled = False
        self._device = device
        self._end = max(lengths)
        self._rows = len(lengths)
        offsets = np.arange(self._end + new_tokens) - (self._end - np.array(lengths)[:, None])
        self._sources = device.send(np.array(starts)[:, None] + offsets[:, : self._end].clip(0))
        self._visible = device.send(offsets >= 0)
        self._layers: list[tuple[Tensor, Tensor]] = []
        self._turn = 0
        self._columns = torch.arange(offsets.shape[1], device=device.torch_device)
        self._column = self._columns.new_zeros(1)
        self._held = range(0)

    def fill(self, key: Tensor, value: Tensor) -> None:
        """Takes a layer's keys and values of the first pass, as (1, heads, tokens, size)."""
        self._layers.append((self._filled(key[0]), self._filled(value[0])))

    def _filled(self, heads: Tensor) -> Tensor:
        dtype = self._device.product_dtype(heads.dtype)
        # A column that is masked out is still multiplied, so it must not hold a NaN.
        cache = heads.new_zeros(self._rows, len(heads), self._visible.shape[1], heads.shape[2], dtype=dtype)
        cache[:, :, : self._end] = heads[:, self._sources.to(heads.device)].transpose(0, 1)
        return cache

    def advance(self, sources: list[int]) -> None:
        """Prepares the next pass, whose answers come from these rows. The others have ended."""
        if moves := [(row, source) for row, source in enumerate(sources) if row != source]:
            to, whence = self._device.send(np.array(moves).T.copy())
            self._visible[to] = self._visible[whence]
            for cache in (cache[:, :, : self._end] for layer in self._layers for cache in layer):
                cache[to.to(cache.device)] = cache[whence.to(cache.device)]
        self.is_filled = True
        self._column.fill_(self._end)
        self._end += 1

    def hold(self, rows: int, passes: int) -> None:
        """Gives the next passes, from the one that is prepared, the same shapes. Only what is on the device changes.

        The rows of answers that end meanwhile are still computed, and mean nothing.
        """
        self._rows = rows
        self._held = range(self._end - 1, self._end - 1 + passes)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, scoring: Scoring) -> Tensor:
        """Takes (1, heads, answers, size), and gives (1, answers, heads, size)."""
        window = scoring.window or self._held.stop
        seen = slice(max(self._held.start + 1 - window, 0), self._held.stop)
        column = self._column.to(key.device)
        keys, values = (
            cache[: self._rows].index_copy_(2, column, new.transpose(0, 2).to(cache.dtype))[:, :, seen]
            for cache, new in zip(self._layers[self._turn], (key, value), strict=True)
        )
        self._turn = (self._turn + 1) % len(self._layers)
        # The heads that share a key take the place of its queries, so no key is repeated.
        queries = query[0].transpose(0, 1).unflatten(1, (keys.shape[1], -1)).to(keys.dtype)
        visible = self._visible[: self._rows, None, None, seen]
        if len(self._held) > 1:
            behind = self._column - self._columns[seen]
            visible = visible & (behind >= 0) & (behind < window)
        visible = visible.to(keys.device)
        with torch.autocast(keys.device.type, enabled=False):
            if scoring.cap or sinks is not None:
                output = _weights(queries, keys, visible, sinks, scoring).to(values.dtype) @ values
            else:
                output = scaled_dot_product_attention(queries, keys, values, visible, scale=scoring.scale)
        return output.flatten(1, 2)[None].to(value.dtype).contiguous()


def _weights(queries: Tensor, keys: Tensor, visible: Tensor, sinks: Tensor | None, scoring: Scoring) -> Tensor:
    scores = (queries.float() @ keys.float().mT).mul_(scoring.scale)
    if scoring.cap:
        scores = scores.div_(scoring.cap).tanh_().mul_(scoring.cap)
    scores = scores.where(visible, -torch.inf)
    total = scores.logsumexp(3, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks.view(keys.shape[1], -1, 1))
    return scores.sub_(total).exp_()
