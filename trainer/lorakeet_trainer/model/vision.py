"""Gives a model the images of a pass.

In a family that is listed for it, each image goes through the tower alone, and its features are kept. The model's own
forward then gets those, and puts them among the tokens in its own way. Any other model gets its processor's batch.
"""

import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from lorakeet.base import Json
from lorakeet.errors import Failure, Reason
from lorakeet_trainer.data.images import Image
from lorakeet_trainer.data.processor import COPY_ITS_FILES, Processed, Processor
from lorakeet_trainer.data.sequence import Sequence
from lorakeet_trainer.device import Device
from lorakeet_trainer.model.batches import Batch
from lorakeet_trainer.model.families import encodes_images_apart
from lorakeet_trainer.model.feature_cache import FeatureCache

_GRID = "image_grid_thw"  # Qwen's models count an image's positions by this.
_STRATEGY = "vision_feature_select_strategy"  # In transformers 5.17, Llama 4 has no default for this argument.
_DECODERS = 4  # So many threads prepare the next images while a GPU encodes one.


class Encoded(NamedTuple):
    """What a tower has made of one image."""

    features: Json
    """This has the fields of `get_image_features` that the model goes on with. Each is a tensor or a list."""
    grid: Tensor | None


class _Wanted(NamedTuple):
    image: Image
    tokens: int
    """So many of its tokens are places for a feature."""


class _Ready:
    """Features that go to a model as its `pixel_values`, and come out of its `get_image_features` as they are."""

    def __init__(self, features: Json) -> None:
        self.output = BaseModelOutputWithPooling()
        for name, value in features.items():
            self.output[name] = value


class Vision:
    def __init__(
        self, model: Any, processor: Processor, cache: FeatureCache, device: Device, dtype: torch.dtype
    ) -> None:
        self._processor = processor
        self._cache = cache
        self._device = device
        self._dtype = dtype
        self._apart = encodes_images_apart(model)
        if self._apart:
            self._owner = model.model if hasattr(getattr(model, "model", None), "get_image_features") else model
            self._own_features = self._owner.get_image_features
            self._owner.get_image_features = _passing_ready(self._own_features)
            if _STRATEGY in inspect.signature(self._own_features).parameters:
                self._own_features = partial(self._own_features, **{_STRATEGY: getattr(model.config, _STRATEGY, None)})

    def inputs(self, sequences: list[Sequence], batch: Batch, is_frozen: bool) -> Json:
        """Returns the inputs to add to those of a batch. With `is_frozen`, the tower has no adapter in this pass."""
        if not self._apart:
            rows = [[one.image.pixels() for one in sequence.images] for sequence in sequences if sequence.images]
            processed = self._processor.process(rows)
            return self._sent(processed.tensors) | self._token_types(processed.marked, batch)
        images = {
            image.key: _Wanted(image, int((sequence.ids[start:end] == self._owner.config.image_token_id).sum()))
            for sequence in sequences
            for image, start, end in sequence.images
        }
        encoded = self._encoded(images, is_frozen)
        shown = [encoded[image.key] for image in batch.images]
        fields = {name: _joined([one.features[name] for one in shown]) for name in shown[0].features}
        inputs: Json = {"pixel_values": _Ready(fields)}
        grids = [one.grid for one in shown if one.grid is not None]
        if "packing" not in batch.inputs:
            inputs |= self._token_types(self._processor.marked, batch)
            inputs |= self._sent({_GRID: torch.cat(grids)} if grids else {})
        elif grids:
            positions = np.empty((3, batch.ids.size), np.int64)
            positions[:, batch.places] = np.hstack([self._positions(sequence, encoded) for sequence in sequences])
            inputs["position_ids"] = self._device.send(positions[:, None])
        return inputs

    def _token_types(self, marked: dict[str, NDArray[np.int64]], batch: Batch) -> dict[str, Tensor]:
        types = {name: batch.in_image & np.isin(batch.ids, ids) for name, ids in marked.items()}
        return {name: self._device.send(one.astype(np.int64)) for name, one in types.items()}

    def _positions(self, sequence: Sequence, encoded: dict[str, Encoded]) -> NDArray[np.int64]:
        """Returns the three rows of positions that the model itself gives a sequence."""
        if not sequence.images:
            return np.tile(np.arange(len(sequence)), (3, 1))
        ids = torch.from_numpy(sequence.ids)[None]
        grids: list[Any] = [encoded[one.image.key].grid for one in sequence.images]
        types = (ids == self._owner.config.image_token_id).long()
        positions, _ = self._owner.get_rope_index(ids, mm_token_type_ids=types, image_grid_thw=torch.cat(grids))
        return positions[:, 0].numpy()

    def _encoded(self, images: dict[str, _Wanted], is_frozen: bool) -> dict[str, Encoded]:
        """Returns each image's features under its key, from the cache where it has them."""
        found = {}
        for key in filter(self._cache.__contains__, images) if is_frozen else ():
            features, grid = self._cache.read(key)
            found[key] = Encoded(self._sent(features), grid)
        missing = [wanted for key, wanted in images.items() if key not in found]
        for (image, tokens), processed in zip(missing, self._processed([one.image for one in missing]), strict=True):
            found[image.key] = Encoded(self._features(processed, tokens), processed.tensors.get(_GRID))
        # Writing waits for the device, so it comes once all the work is queued.
        for image, _ in missing if is_frozen else ():
            self._cache.write(image.key, tuple(found[image.key]))
        return found

    def _features(self, processed: Processed, tokens: int) -> Json:
        """Returns the features of one image, which has places for so many."""
        tensors = self._sent(processed.tensors)
        # Mistral 3 squeezes away the axis of a lone token, so such an image goes through twice.
        if is_doubled := tokens == 1 and self._owner.config.model_type == "mistral3":
            tensors = {name: torch.cat([one, one]) for name, one in tensors.items()}
        output = self._own_features(**tensors, return_dict=True)
        fields = {name: getattr(output, name, None) for name in ("pooler_output", "deepstack_features")}
        features = {name: value[: 1 if is_doubled else None] for name, value in fields.items() if value is not None}
        # In transformers 5.17, Llama 4 goes on with the last hidden state, and projects it afterwards.
        features = features or {"last_hidden_state": output.last_hidden_state}
        if (count := sum(part.shape[:-1].numel() for part in next(iter(features.values())))) != tokens:
            problem = f"the model's processor gives an image {tokens} tokens, and its vision tower gives it {count}"
            raise Failure(Reason.MODEL_NOT_FOUND, f"{problem}; {COPY_ITS_FILES}")
        return features

    def _processed(self, images: list[Image]) -> Iterator[Processed]:
        def process(image: Image) -> Processed:
            return self._processor.process([[image.pixels()]])

        if len(images) < 2 or not self._device.has_own_memory:
            yield from map(process, images)
            return
        with ThreadPoolExecutor(_DECODERS) as pool:
            yield from pool.map(process, images)

    def _sent(self, value: Any) -> Any:
        """Returns tensors on the device, in whatever lists and dictionaries they are. Floats get the model's type."""
        if isinstance(value, dict):
            return {name: self._sent(one) for name, one in value.items()}
        if not isinstance(value, Tensor):
            return [self._sent(one) for one in value] if isinstance(value, list | tuple) else value
        dtype = self._dtype if value.is_floating_point() else value.dtype
        value = value.to(dtype)
        # A copy from memory that is not pinned would wait for the work that is queued on the GPU.
        source = value.pin_memory() if self._device.has_own_memory else value
        return source.to(self._device.torch_device, non_blocking=True)


def _passing_ready(own: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(own)
    def get_image_features(pixel_values: Any, *args: Any, **kwargs: Any) -> Any:
        return pixel_values.output if isinstance(pixel_values, _Ready) else own(pixel_values, *args, **kwargs)

    return get_image_features


def _joined(parts: list[Any]) -> Any:
    """Returns the features of several images in the form that one image's have."""
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)
    return [_joined(list(column)) for column in zip(*parts, strict=True)]
