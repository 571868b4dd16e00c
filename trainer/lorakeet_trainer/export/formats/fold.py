"""This module folds an adapter into the base model's tensors, with one tensor in memory at a time."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lorakeet_trainer.model.expert_files import adapted_experts, as_fused, factors_of
from lorakeet_trainer.model.layers.storable import by_output
from lorakeet_trainer.model.lora import PREFIX
from lorakeet_trainer.model.skeleton import head_of, name_of
from lorakeet_trainer.model.stored_tensors import Location

_PART = re.compile(
    r"(.+)\.(?:lora_(?:embedding_)?(A|B|magnitude_vector)|token_adapter\.trainable_tokens_(delta))(?:\.weight)?"
)


class Rows(Protocol):
    """This is a tensor, or something that reads only the rows that are asked for."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Tensor: ...


class Changes:
    """This class holds an adapter as changes to the model's parameters, by their names.

    `rows` is the size of the embeddings, where they have grown.
    """

    def __init__(self, adapter: Path, skeleton: Any, rows: int | None) -> None:
        config = json.loads((adapter / "adapter_config.json").read_bytes())
        config, tensors = as_fused(skeleton, config, safetensors.torch.load_file(adapter / "adapter_model.safetensors"))
        self._config = config
        self._experts = factors_of(skeleton, adapted_experts(skeleton, config, tensors), tensors)
        self._skeleton = skeleton
        self._rows = rows
        self._trained_rows: list[int] = next(iter((config["trainable_token_indices"] or {}).values()), [])
        self._parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            name = key.removeprefix(PREFIX)
            if match := _PART.fullmatch(name):
                self._parts[f"{match[1]}.weight"][match[2] or match[3]] = tensor
            else:
                self._parts[name]["whole"] = tensor
        ends = skeleton.get_input_embeddings(), head_of(skeleton)
        self._ends = [name_of(skeleton, module) for module in ends]
        self.embedding, self.head = (f"{name}.weight" for name in self._ends)
        self.was_tied = ends[0].weight is ends[1].weight
        # An adapter on either of two tied matrices changes that one alone, and so does a copy that is not tied.
        apart = {"A"} if config.get("ensure_weight_tying") else {"A", "whole"}
        self.unties = self.was_tied and any(apart & self._parts[name].keys() for name in (self.embedding, self.head))
        if self.was_tied and not self.unties:
            self._parts[self.head] |= self._parts[self.embedding]
            self._parts[self.embedding] = self._parts[self.head]
        self.pending = {name for name, parts in self._parts.items() if parts} | self._experts.keys()

    def _scale(self, rank: int) -> float:
        """Returns the factor on an adapter's product. Where experts have twice the rank, they have twice the alpha."""
        alpha = self._config["lora_alpha"] * rank / self._config["r"]
        return alpha / (math.sqrt(rank) if self._config["use_rslora"] else rank)

    def affects(self, name: str) -> bool:
        is_grown = self._rows and name.rpartition(".")[0] in self._ends
        return bool(self._parts.get(name) or name in self._experts or is_grown)

    def applied_to_expert(self, location: Location, matrix: Tensor) -> Tensor:
        """Returns one expert's gate, up or down, as a file holds it, with its change made in float32."""
        if location.name not in self._experts:
            return matrix
        self.pending.discard(location.name)
        a, b = (factor[location.expert].float() for factor in self._experts[location.name])
        return matrix.float().addmm(b.chunk(location.parts)[location.part], a, alpha=self._scale(len(a)))

    def applied(self, name: str, tensor: Tensor) -> Tensor:
        """Returns a parameter with its change made, in float32 where that is computed. `tensor` is left as it is."""
        self.pending -= {self.embedding, self.head} if self.is_shared(name) and not self.unties else {name}
        module = name.rpartition(".")[0]
        if name in self._experts:
            tensor = tensor.clone()
            matrices = by_output(self._skeleton.get_submodule(module), tensor)
            for matrix, a, b in zip(matrices, *self._experts[name], strict=True):
                matrix.copy_(matrix.float().addmm(b.float(), a.float(), alpha=self._scale(len(a))))
        parts = self._parts.get(name, {})
        if "whole" in parts:
            return parts["whole"]
        if module in self._ends and self._rows and (more := self._rows - len(tensor)) > 0:
            # Rows that no token was trained on start as the others' mean, and new biases as zero, as in training.
            filler = tensor.mean(0, dtype=torch.float32) if tensor.ndim > 1 else torch.zeros(())
            tensor = torch.cat([tensor, filler.to(tensor.dtype).expand(more, *tensor.shape[1:])])
        if "delta" in parts:  # Despite peft's name for them, these are the rows themselves.
            tensor = tensor.index_copy(0, torch.tensor(self._trained_rows), parts["delta"].to(tensor.dtype))
        if "A" in parts:
            tensor = tensor.to(torch.float32, copy=True)
            rows = tensor.T if isinstance(self._skeleton.get_submodule(module), Conv1D | nn.Embedding) else tensor
            rows.addmm_(parts["B"].float(), parts["A"].float(), alpha=self._scale(self._config["r"]))
            if "magnitude_vector" in parts:
                rows *= (parts["magnitude_vector"] / rows.norm(dim=1))[:, None]
        return tensor

    def applied_in_slices(self, name: str, base: Rows, height: int) -> Iterator[Tensor]:
        """Yields a dense model's changed parameter in float32, `height` rows at a time."""
        parts = self._parts.get(name, {})
        if "whole" in parts:
            yield from (rows.float() for rows in parts["whole"].split(height))
            return
        is_embedding = isinstance(self._skeleton.get_submodule(name.rpartition(".")[0]), nn.Embedding)

        def summed() -> Iterator[Tensor]:
            for start, rows in self._with_new_rows(name, base, height):
                if "A" in parts:
                    left, right = (parts["A"].T, parts["B"].T) if is_embedding else (parts["B"], parts["A"])
                    rows.addmm_(left[start : start + height].float(), right.float(), alpha=self._scale(len(right)))
                yield rows

        if (magnitude := parts.get("magnitude_vector")) is None:
            yield from summed()
        elif is_embedding:  # An embedding's magnitudes are those of its columns, which take a pass of their own.
            norms = torch.stack([rows.norm(dim=0) for rows in summed()]).norm(dim=0)
            yield from (rows.mul_(magnitude / norms) for rows in summed())
        else:
            for rows, own in zip(summed(), magnitude.split(height), strict=True):
                yield rows.mul_((own / rows.norm(dim=1))[:, None])

    def _with_new_rows(self, name: str, base: Rows, height: int) -> Iterator[tuple[int, Tensor]]:
        """Yields copies of a parameter's slices, each with its first row's index, grown and with the trained rows."""
        stored = len(base)
        total = max(stored, self._rows or 0) if name in (self.embedding, self.head) else stored
        if total > stored:
            sums = [base[start : start + height].float().sum(0) for start in range(0, stored, height)]
            mean = torch.stack(sums).sum(0, keepdim=True) / stored
        trained = self._parts.get(name, {}).get("delta")
        for start in range(0, total, height):
            stop = min(start + height, total)
            pieces = [base[start : min(stop, stored)].float()] if start < stored else []
            rows = torch.cat(pieces + [mean] * (stop - max(start, stored)) if stop > stored else pieces)
            if trained is not None:
                places = torch.tensor(self._trained_rows) - start
                inside = (places >= 0) & (places < len(rows))
                rows[places[inside]] = trained[inside].float()
            yield start, rows

    def is_shared(self, name: str) -> bool:
        """Returns whether the base model stores this parameter once, for both its embeddings and its head."""
        return self.was_tied and name in (self.embedding, self.head)
