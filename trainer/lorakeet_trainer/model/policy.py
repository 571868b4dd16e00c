"""One loaded base model, and any number of adapters on it."""

import gc
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lorakeet.memory import MicroBatching, head_tile
from lorakeet.placement import Placement
from lorakeet.recipe import Lora
from lorakeet_trainer.data.sequence import Sequence, answered, as_prompt, shortest_sequence
from lorakeet_trainer.device import Device
from lorakeet_trainer.model.adapter import Adapter
from lorakeet_trainer.model.batches import Batch, packed, padded
from lorakeet_trainer.model.families import family_of
from lorakeet_trainer.model.generation import Abilities, Sampling, generate, try_generating
from lorakeet_trainer.model.head import Head, Pass
from lorakeet_trainer.model.injection import eject, inject, layers_of
from lorakeet_trainer.model.layers.answer_cache import AnswerCache
from lorakeet_trainer.model.layers.attention import Attention, Packing, unpacked
from lorakeet_trainer.model.layers.compiled import Compiler
from lorakeet_trainer.model.layers.linear import LoraLinear, cast_once
from lorakeet_trainer.model.layers.tiled_head import is_frozen
from lorakeet_trainer.model.layers.tiles import Tiled
from lorakeet_trainer.model.lora import lora_config, trainable
from lorakeet_trainer.model.run_config import RunConfig
from lorakeet_trainer.model.sampling import sample
from lorakeet_trainer.model.skeleton import blocks_of, head_of
from lorakeet_trainer.model.targets import select
from lorakeet_trainer.model.towers import is_vision
from lorakeet_trainer.model.transfers import HostPages
from lorakeet_trainer.model.vision import Vision
from lorakeet_trainer.storage.run_folder import Selection


class Policy:
    """Gives log-probabilities and answers under an adapter. The adapter None is the base model itself.

    With sharded weights, every rank must make the same calls in the same order.
    """

    def __init__(
        self,
        model: Any,
        config: RunConfig,
        placement: Placement,
        attention: Attention,
        device: Device,
        compiler: Compiler | None,
        vision: Vision | None,
    ) -> None:
        """Takes transformers' own model, as `load_policy` has built it. A run with images has `vision`."""
        self.model = model
        self.attention = attention
        self.device = device
        self.sharded = placement.strategy == "shard"
        self.blocks: list[Any] = [model.get_submodule(name) for name in blocks_of(config.inputs.skeleton)]
        self.traced = config.plan.traced
        self.peft_model: Any = None
        """This is peft's view of `model`, once there is an adapter."""
        self._config = config
        self._offloaded = any(tier != "device" for _, tier in placement.blocks)
        is_on_one_gpu = device.has_own_memory and not (self._offloaded or placement.strategy in ("shard", "split"))
        self._replays = is_on_one_gpu and config.spec.runtime.compile != "never"
        self._dtype = config.dtype
        self._compiler = compiler
        self._in_use: tuple[Adapter | None, bool] | None = None
        self._temperature = config.spec.grpo.temperature if config.spec.grpo else 1
        self._head = Head(model, compiler, self._temperature)
        self._host_pages = HostPages(config.spec.runtime.pinned_memory)
        self._tiles: list[Any] = [module for module in model.modules() if isinstance(module, Tiled)]
        self._tiled = False
        self._adapted: dict[Adapter, list[LoraLinear]] = {}
        self._plain_layers = layers_of(model)
        self._vision = vision
        self._in_tower: set[Adapter | None] = set()  # These adapters change the vision tower or the projector.
        self._tower = [module for name, module in model.named_modules() if vision and is_vision(name)]
        if vision:
            # This is no method, since peft copies a module's hooks with it.
            model.get_input_embeddings().register_forward_hook(lambda _, __, output: self._anchored(output))

    def add_adapter(
        self, name: str, lora: Lora, selection: Selection | None = None, rows: list[int] | None = None
    ) -> Adapter:
        """Adds an adapter that changes nothing yet. Its first values are drawn from torch's generator.

        It is on the layers of `selection`, or else on those that `lora` stands for. It also trains `rows` of the
        embeddings, or else those of the run's new tokens.
        """
        inputs = self._config.inputs
        selection = selection or select(inputs.skeleton, lora, inputs.trace, inputs.has_images)
        rows = list(self._config.plan.trained_rows) if rows is None else rows
        settings = lora_config(inputs.skeleton, lora, selection, rows)
        fused = self._config.spec.runtime.fused_adapters
        with self._head.changing():
            self.peft_model = inject(self.peft_model or self.model, self.blocks, name, settings, self._dtype, fused)
        self._in_use = None
        adapter = Adapter(name, self.peft_model, trainable(self.peft_model), self._dtype)
        layers = self.model.modules()
        self._adapted[adapter] = [one for one in layers if isinstance(one, LoraLinear) and name in one.lora_A]
        if any(map(is_vision, adapter.parameters)):
            self._in_tower.add(adapter)
        return adapter

    def remove_adapters(self) -> None:
        """Leaves the base as it was loaded, so that the next adapter is built exactly as a first one is."""
        with self._head.changing():
            eject(self.model, self._plain_layers)
        self.peft_model = None
        self._in_use = None
        self._adapted.clear()
        self._in_tower.clear()
        gc.collect()

    def unchanging(self, adapter: Adapter | None) -> AbstractContextManager[None]:
        """Returns a context for passes between which the adapter does not change, so that it is cast only once."""
        return cast_once(self._adapted[adapter], adapter.name) if adapter and not self._tiled else nullcontext()

    def use(self, adapter: Adapter | None, training: bool) -> None:
        """Switches every layer to an adapter. Threads that share the model need this done before they start."""
        if self._in_use == (adapter, training):
            return
        if adapter:
            self.peft_model.base_model.enable_adapter_layers()
            self.peft_model.base_model.set_adapter(adapter.name)
        elif self.peft_model:
            self.peft_model.base_model.disable_adapter_layers()
        # A method compares one pass with another, which dropout would blur.
        self.model.train(training and not self._config.spec.method)
        for module in self._tower if adapter not in self._in_tower else ():
            module.training = False
        self._in_use = (adapter, training)

    def _anchored(self, embeddings: Tensor) -> Tensor:
        """Makes the backward pass go through every block, as it does on a rank whose rows have an image."""
        is_needed = self._in_use and self._in_use[0] in self._in_tower and torch.is_grad_enabled()
        return embeddings + embeddings.new_zeros((), requires_grad=True) if is_needed else embeddings

    def arrange(self, micro_batching: MicroBatching) -> None:
        """Sets what later passes keep, recompute, tile and offload. Every rank calls this, outside any lanes."""
        self._tiled = micro_batching.tiled
        for index, block in enumerate(self.blocks):
            block.recomputed = index < micro_batching.recomputed
            block.host_pages = self._host_pages if index < micro_batching.offloaded else None
            # A graph cannot hold a number of tiles that varies, so then each tile is compiled instead of the block.
            block.runs_eagerly = self._tiled
        for module in self._tiles:
            module.tiled = self._tiled
        vocabulary = self._config.inputs.skeleton.get_input_embeddings().num_embeddings
        is_wanted = self._config.spec.runtime.tiling != "never" and (self._tiled or is_frozen(head_of(self.model)))
        self._head.rows = head_tile(vocabulary, self.device.has_own_memory) if is_wanted else math.inf
        most_targets = max(micro_batching.tokens, self._config.longest_tokens)
        if most_targets > self._head.rows and not self._head.is_examined:
            self.use(None, training=False)
            with torch.no_grad(), self._eagerly(), self.device.autocast(self._dtype):
                self._head.examine(self._pass([shortest_sequence()], None))

    def logprobs(self, sequences: list[Sequence], adapter: Adapter | None) -> list[Tensor]:
        """Returns the log-probabilities of each sequence's targets, from one forward pass.

        Any dropout applies only while gradients are on. A backward pass must go through one adapter at a time.
        """
        self.use(adapter, torch.is_grad_enabled())
        with self.device.autocast(self._dtype):
            logprobs = self._head.logprobs(self._pass(sequences, adapter))
        if logprobs.requires_grad:
            # Another adapter may have run since, and recomputed blocks must see this one again.
            logprobs.register_hook(lambda _: self.use(adapter, True))
        return list(logprobs.split([int(sequence.is_target.sum()) for sequence in sequences]))

    def _pass(self, sequences: list[Sequence], adapter: Adapter | None) -> Pass:
        if self.attention.packed:
            # Tiles are for the longest rows, which have no room for the copies that sharing makes.
            shares = bool(self._config.spec.method) and not self._tiled
            batch = packed(sequences, self.attention, self.device, self._tiled, shares)
        else:
            batch = padded(sequences, self.device)
        batch.inputs.update(self._image_inputs(sequences, batch, adapter))
        # A sequence's first token is never a target, so the token before a target is in the same sequence.
        targets = np.flatnonzero(np.concatenate([sequence.is_target for sequence in sequences]))
        return self._pass_of(batch, targets - 1, np.concatenate([sequence.ids for sequence in sequences])[targets])

    def _image_inputs(self, sequences: list[Sequence], batch: Batch, adapter: Adapter | None) -> dict[str, Any]:
        if not batch.images:
            return {}
        assert self._vision, "the run's plan has no images"
        return self._vision.inputs(sequences, batch, is_frozen=adapter not in self._in_tower)

    def _pass_of(self, batch: Batch, tokens: np.ndarray, targets: np.ndarray) -> Pass:
        """Returns the pass that gives the logits after these of the batch's tokens."""
        send = self.device.send
        return Pass(self._call(send(batch.ids), batch.inputs), send(batch.places[tokens]), send(targets))

    def _call(self, ids: Tensor, inputs: dict[str, Any]) -> Callable[[], Tensor]:
        token_types = {name: torch.zeros_like(ids) for name in family_of(self.model.config).token_types}
        return lambda: self.model(input_ids=ids, use_cache=False, **token_types | inputs).logits

    def generate(self, prompts: list[Sequence], adapter: Adapter | None, sampling: Sampling) -> list[Sequence]:
        """Returns each prompt with its answer, whose tokens are the targets. A stop token is the last of them."""
        self.use(adapter, False)
        if sampling.seeds and self.samples_packed:
            with torch.no_grad(), self._eagerly(), self.device.autocast(self._dtype), self.unchanging(adapter):
                ids = [prompt.ids.tolist() for prompt in prompts]
                answers = sample(self._last_logits, self._next_logits, ids, sampling, self.device, self._replays)
        else:
            batch = padded(prompts, self.device, on_the_left=True)
            with torch.no_grad(), self.device.autocast(self._dtype):
                inputs = batch.inputs | self._image_inputs(prompts, batch, adapter)
            inputs["input_ids"] = self.device.send(batch.ids)
            # A sample is trained on, and there the model would take this token for a place that lacks its image.
            image_id = self._config.inputs.vocabulary.image_id if self._vision and sampling.seeds else None
            barred = [] if image_id is None else [image_id]
            with self._generating():
                answers = generate(self.model, inputs, sampling, self._temperature, self.sharded, barred)
        return [answered(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)]

    @property
    def samples_packed(self) -> bool:
        """Says whether answers are sampled without padding, and with a prompt computed once for all its answers."""
        return self.attention.packed and self._config.longest_tokens < self.long_from and not self._vision

    def _last_logits(self, ids: list[np.ndarray], cache: AnswerCache | None) -> Tensor:
        batch = packed([as_prompt(one) for one in ids], self.attention, self.device, self._tiled, cache=cache)
        ends = np.cumsum(list(map(len, ids))) - 1
        return self._head.logits(self._pass_of(batch, ends, ends[:0]))

    def _next_logits(self, inputs: Tensor, cache: AnswerCache) -> Tensor:
        """Sends nothing from the host, so that it can be replayed."""
        ids, positions = inputs.split(1)
        places = torch.arange(ids.shape[1], device=ids.device)
        call = self._call(ids, {"position_ids": positions, "packing": Packing([1] * len(places), None, cache=cache)})
        return self._head.logits(Pass(call, places, places[:0]))

    @cached_property
    def abilities(self) -> Abilities:
        """Returns how the model can generate, which is tried out once."""
        self.use(None, False)
        with self._generating():
            return try_generating(self.model, self._dtype, self.device, self.sharded)

    @contextmanager
    def _generating(self) -> Iterator[None]:
        """Leaves packed attention, which keeps no cache, and compiling, which one token at a time would not repay."""
        with ExitStack() as stack:
            if self.attention.packed:
                stack.enter_context(unpacked(self.model))
            stack.enter_context(self._eagerly())
            stack.enter_context(self.device.autocast(self._dtype))
            yield

    def _eagerly(self) -> AbstractContextManager[None]:
        return torch.compiler.set_stance("force_eager") if self._compiler else nullcontext()

    @property
    def _rope(self) -> dict[str, Any]:
        return getattr(self.model.config.get_text_config(), "rope_parameters", None) or {}

    @property
    def long_from(self) -> float:
        """Returns the length from which sequences must not share a forward pass with shorter ones.

        LongRoPE chooses its frequencies by the longest position in the batch.
        """
        # Some models have rotary settings for each kind of layer.
        ropes = (one for one in (self._rope, *self._rope.values()) if isinstance(one, dict))
        limits = (one["original_max_position_embeddings"] for one in ropes if one.get("rope_type") == "longrope")
        return min(limits, default=math.inf) + 1

    def is_thread_safe(self, adapter: Adapter | None) -> bool:
        """Says whether threads can share the model: its code is known, keeps no state and draws no random numbers."""
        if not self.attention.packed or self._compiler or self.sharded or self._offloaded or adapter in self._in_tower:
            return False
        # These two kinds of rotary embedding remember the length of the last input.
        if "longrope" in str(self._rope) or "dynamic" in str(self._rope):
            return False
        self.use(adapter, True)
        random_state = torch.get_rng_state()
        before = self._attributes()
        with torch.enable_grad():
            self.logprobs([shortest_sequence()], adapter)
        after = self._attributes()
        is_unchanged = len(before) == len(after) and all(map(operator.is_, before, after))
        return is_unchanged and torch.equal(random_state, torch.get_rng_state())

    def _attributes(self) -> list[object]:
        """Returns all that the modules hold. Some keep what one layer passes to another there."""
        return [value for one in self.model.modules() for value in (*vars(one).values(), *one.buffers(recurse=False))]
