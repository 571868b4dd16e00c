"""Finds out which parts of a model text goes through, by running it once with no weights."""

import copy
import logging
import re
import warnings
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lorakeet.errors import Failure, Reason
from lorakeet_trainer.model.families import family_of, is_library_code
from lorakeet_trainer.model.skeleton import blocks_of, is_linear, max_positions
from lorakeet_trainer.model.stand_ins import SkipLargeOperations, stand_in

log = logging.getLogger(__name__)

# Some layers run only on longer rows, such as DeepSeek V4's compressors, which need 128 tokens.
_LENGTHS = (8, 256)
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\w*\d+")


def _of_any_expert(name: str) -> str:
    """Returns a name without its expert's number, as the trace's tokens do not choose every expert."""
    return _EXPERT_NUMBER.sub("*", name)


@dataclass
class Trace:
    """What a model does with text. Modules are given by name."""

    ran: set[str] = field(default_factory=set)
    """The modules that were called."""
    adaptable: set[str] = field(default_factory=set)
    """The linear layers and embeddings to whose output an adapter's can be added, with the effect of a new weight."""
    learning: set[str] = field(default_factory=set)
    """The modules that the logits' gradient reaches."""

    def can_adapt(self, name: str) -> bool:
        return _of_any_expert(name) in self.adaptable

    def can_train(self, name: str) -> bool:
        return _of_any_expert(name) in self.learning


def trace(skeleton: Any) -> Trace | None:
    """Returns a model's trace, or None if its code cannot run without real values or hides its work from autograd.

    It raises a Failure if one of transformers' own models asks for more than text.
    """
    model = _with_stand_ins(skeleton)
    linears = [name for name, module in model.named_modules() if is_linear(name, module)]
    watcher = _Watcher(model)
    try:
        for length in _LENGTHS:
            found = watcher.run(min(length, (max_positions(skeleton.config) or length + 2) - 2))
            if all(map(found.can_train, linears)):
                break
    except Exception as error:  # A model's code may raise anything.
        cause = str(error).strip().partition("\n")[0][:200]
        # Stand-ins make an operation fail with a RuntimeError. These others come from an input that is missing.
        if is_library_code(skeleton) and type(error) in (TypeError, ValueError, AttributeError):
            problem = f"this {skeleton.config.model_type} model does not run on text alone ({cause})"
            raise Failure(Reason.INVALID_SPEC, f"{problem}; use its language model as model.uri") from None
        log.warning("cannot trace the model, so its layers are told by their names: %s", cause or repr(error))
        return None
    blocks = tuple(f"{name}." for name in blocks_of(skeleton))
    return found if any(name.startswith(blocks) for name in found.learning) else None


def _with_stand_ins(skeleton: Any) -> Any:
    """Returns a copy of the model on the CPU, whose floats are zeros and whose integers are ones."""

    def replacement(tensor: Tensor) -> Tensor:
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return torch.ones((), dtype=tensor.dtype).expand(tensor.shape)
        return stand_in(tensor.shape, torch.promote_types(tensor.dtype, torch.float32), torch.device("cpu"))

    copies: dict[int, Any] = {id(buffer): replacement(buffer) for buffer in skeleton.buffers()}
    for module in skeleton.modules():
        copies |= {id(value): replacement(value) for value in vars(module).values() if isinstance(value, Tensor)}
    for parameter in skeleton.parameters():
        copies[id(parameter)] = nn.Parameter(replacement(parameter), parameter.is_floating_point())
    model = copy.deepcopy(skeleton, copies)
    # Grouped products take only the types that a GPU has kernels for.
    model.config._experts_implementation = "eager"
    for module in model.modules():
        if isinstance(getattr(module, "layerdrop", None), float):
            module.layerdrop = 0.0  # A layer that is skipped at random would look unused.
    return model.train()


class _Watcher:
    """Marks each layer's output in the autograd graph, and reads off which marks the logits depend on."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._found = Trace()
        self._marks: dict[Tensor, str] = {}
        self._reshaping: set[str] = set()
        for name, module in model.named_modules():
            module.register_forward_pre_hook(lambda *_, name=name: self._found.ran.add(name))
            if isinstance(module, nn.Linear | Conv1D | nn.Embedding):
                module.register_forward_pre_hook(self._enter)
                module.register_forward_hook(partial(self._leave, name))

    @staticmethod
    def _enter(layer: Any, _: Any) -> None:
        # The layer's own use of its weight stays out of the graph, so any use that is in it goes past the layer.
        layer.weight.requires_grad_(False)

    def _leave(self, name: str, layer: Any, _: Any, output: Any) -> Any:
        layer.weight.requires_grad_(True)
        first = output if isinstance(output, Tensor) else output[0]
        outputs = layer.weight.shape[0 if isinstance(layer, nn.Linear) else 1]
        if first is not output or first.shape[-1] != outputs:
            self._reshaping.add(name)
        mark = torch.zeros((), dtype=first.dtype, requires_grad=True)
        self._marks[mark] = name
        return first + mark if first is output else (first + mark, *output[1:])

    def run(self, length: int) -> Trace:
        """Runs the model on this many tokens, and returns all that the runs so far have shown."""
        ids = torch.full((1, length), 5)
        with torch.random.fork_rng([]), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            # There is no backward pass, so the graph need keep no tensors.
            with SkipLargeOperations(), torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda none: none):
                others = {name: torch.zeros_like(ids) for name in family_of(self._model.config).token_types}
                logits = self._model(
                    input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **others
                ).logits
            leaves = _leaves_of(logits)
        marked = {name for mark, name in self._marks.items() if mark in leaves}
        for name, module in self._model.named_modules():
            is_read = any(parameter in leaves for parameter in module.parameters(recurse=False))
            if name in marked or is_read:
                self._found.learning.add(_of_any_expert(name))
            is_bypassed = name in marked and module.weight in leaves and not isinstance(module, nn.Embedding)
            if name in marked - self._reshaping and not is_bypassed:
                self._found.adaptable.add(_of_any_expert(name))
        return self._found


def _leaves_of(tensor: Tensor) -> set[Tensor]:
    """Returns the tensors that would get a gradient from this one."""
    seen = {tensor.grad_fn} - {None}
    waiting: list[Any] = list(seen)
    while waiting:
        new = {node for node, _ in waiting.pop().next_functions if node is not None} - seen
        seen |= new
        waiting += new
    return {getattr(node, "variable") for node in seen if hasattr(node, "variable")}  # noqa: B009
