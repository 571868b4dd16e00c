"""This module folds an adapter into the base model's tensors, with one tensor in memory at a time."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lorakeet_trainer.model.skeleton import name_of

_PART = re.compile(
    r"(.+)\.(?:lora_(?:embedding_)?(A|B|magnitude_vector)|token_adapter\.trainable_tokens_(delta))(?:\.weight)?"
)


class Changes:
    """This class holds an adapter as changes to the model's parameters, by their names.

    `rows` is the size of the embeddings, where they have grown.
    """

    def __init__(self, adapter: Path, skeleton: Any, rows: int | None) -> None:
        config = json.loads((adapter / "adapter_config.json").read_bytes())
        self._scale = config["lora_alpha"] / (math.sqrt(config["r"]) if config["use_rslora"] else config["r"])
        self._skeleton = skeleton
        self._rows = rows
        self._trained_rows: list[int] = next(iter((config["trainable_token_indices"] or {}).values()), [])
        self._parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in safetensors.torch.load_file(adapter / "adapter_model.safetensors").items():
            name = key.removeprefix("base_model.model.")
            if match := _PART.fullmatch(name):
                self._parts[f"{match[1]}.weight"][match[2] or match[3]] = tensor
            else:
                self._parts[name]["whole"] = tensor
        ends = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
        self._ends = [name_of(skeleton, module) for module in ends]
        self.embedding, self.head = (f"{name}.weight" for name in self._ends)
        self.was_tied = ends[0].weight is ends[1].weight
        # An adapter on either of two tied matrices changes that one alone, and so does a copy that is not tied.
        apart = {"A"} if config.get("ensure_weight_tying") else {"A", "whole"}
        self.unties = self.was_tied and any(apart & self._parts[name].keys() for name in (self.embedding, self.head))
        if self.was_tied and not self.unties:
            self._parts[self.head] |= self._parts[self.embedding]
            self._parts[self.embedding] = self._parts[self.head]
        self.pending = {name for name, parts in self._parts.items() if parts}

    def applied(self, name: str, tensor: Tensor) -> Tensor:
        """Returns a parameter with its change made, in float32 where that is computed. `tensor` is left as it is."""
        self.pending -= {self.embedding, self.head} if self.is_shared(name) and not self.unties else {name}
        module = name.rpartition(".")[0]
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
            by_output = tensor.T if isinstance(self._skeleton.get_submodule(module), Conv1D | nn.Embedding) else tensor
            by_output.addmm_(parts["B"].float(), parts["A"].float(), alpha=self._scale)
            if "magnitude_vector" in parts:
                by_output *= (parts["magnitude_vector"] / by_output.norm(dim=1))[:, None]
        return tensor

    def is_shared(self, name: str) -> bool:
        """Returns whether the base model stores this parameter once, for both its embeddings and its head."""
        return self.was_tied and name in (self.embedding, self.head)
