"""Finds the changes to a job that would make it fit, by planning the job with each of them."""

import bisect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from lorakeet.base import as_quantity, quantity_value
from lorakeet.job import Spec
from lorakeet.layout import Hardware, Layout
from lorakeet.memory import Footprint
from lorakeet.operating import MaxMemory
from lorakeet.reserves import GIB, card_for, free_on, tensor_room
from lorakeet.sizing import MAX_AUTO_GPUS, can_run, lacks_host_memory
from lorakeet.strategy import choose_layout

_LENGTH_STEP = 128  # Advised lengths are multiples of this.
_MOST_NODES = 32
_SMALLER_IMAGES = 1 / 16  # Smaller images are advised if this share of the pixels would fit.
_AFTER_A_MISS = 0.85  # A job that ran out where the plan had room must come down to this share of its plan.


@dataclass(frozen=True)
class Trial:
    """A job on some hardware, with the changes that were made to them, in words."""

    spec: Spec
    footprint: Footprint
    hardware: Hardware
    ceiling: float = math.inf
    """The most that the plan may put on a GPU. It is finite where the job ran out although the plan had room."""
    changes: tuple[str, ...] = ()

    @property
    def layout(self) -> Layout:
        return choose_layout(self.spec, self.footprint, self.footprint.block_sizes(), self.hardware)[0]

    @property
    def fits(self) -> bool:
        layout = self.layout
        return can_run(layout) and layout.peak_bytes() <= self.ceiling

    def after(self, change: str, **parts: Any) -> Self:
        """Returns the trial after a change, which replaces some of its parts."""
        return replace(self, changes=(*self.changes, change), **parts)

    def edited(self, section: str, **fields: Any) -> Spec:
        """Returns the spec with new values in one of its sections."""
        return self.spec.model_copy(update={section: getattr(self.spec, section).model_copy(update=fields)})


Change = Callable[[Trial], Trial | None]  # It returns None where it does not apply.


def _allow(trial: Trial, field: str, name: str) -> Trial | None:
    if getattr(trial.spec.runtime, field) != "never":
        return None
    return trial.after(f"set runtime.{name} to auto", spec=trial.edited("runtime", **{field: "auto"}))


def _free_the_micro_batch(trial: Trial) -> Trial | None:
    if (trial.spec.runtime.micro_batch_tokens or 0) <= trial.footprint.longest_tokens:
        return None
    return trial.after("remove runtime.microBatchTokens", spec=trial.edited("runtime", micro_batch_tokens=None))


def _fuse_attention(trial: Trial) -> Trial | None:
    if trial.spec.runtime.attention != "eager" or trial.footprint.eager_only:
        return None
    return trial.after("set runtime.attention to auto", spec=trial.edited("runtime", attention="auto"))


def _free_the_strategy(trial: Trial) -> Trial | None:
    if trial.spec.runtime.strategy == "auto":
        return None
    return trial.after("set runtime.strategy to auto", spec=trial.edited("runtime", strategy="auto"))


def _lift_the_caps(trial: Trial) -> Trial | None:
    if trial.spec.runtime.max_memory == MaxMemory():
        return None
    return trial.after("remove runtime.maxMemory", spec=trial.edited("runtime", max_memory=MaxMemory()))


def _lift_the_memory_limit(trial: Trial) -> Trial | None:
    if not lacks_host_memory(trial.layout):
        return None
    hardware = replace(trial.hardware, host_memory=math.inf)
    return trial.after("remove resources.memory", spec=trial.edited("resources", memory=None), hardware=hardware)


def _quantize(trial: Trial) -> Trial | None:
    footprint = trial.footprint
    if trial.spec.model.quantization == "nf4" or not 0 < footprint.nf4_weights < footprint.block_weights:
        return None
    ratio = footprint.nf4_weights / footprint.block_weights
    smaller = {
        "block_weights": footprint.nf4_weights,
        "largest_block": math.ceil(footprint.largest_block * ratio),
        "uneven_blocks": [math.ceil(size * ratio) for size in footprint.uneven_blocks],
    }
    spec = trial.edited("model", quantization="nf4")
    return trial.after("set model.quantization to nf4", spec=spec, footprint=footprint.model_copy(update=smaller))


def _offload(trial: Trial) -> Trial | None:
    runtime = trial.spec.runtime
    if runtime.offload != "none" or runtime.strategy == "shard":
        return None
    to_host = trial.after("set runtime.offload to cpu", spec=trial.edited("runtime", offload="cpu"))
    layout = to_host.layout
    if trial.hardware.gpu_memory is not None and layout.offloaded_bytes <= layout.host_room:
        return to_host
    return trial.after("set runtime.offload to disk", spec=trial.edited("runtime", offload="disk"))


def _cap_the_weights(trial: Trial) -> Trial | None:
    """Returns the trial with fewer weights on the GPU than the plan would leave there."""
    if trial.ceiling == math.inf or trial.spec.runtime.strategy == "shard":
        return None
    room = trial.ceiling - (_offload(trial) or trial).layout.working_bytes(0)
    return _with_cap(trial, room) if room >= trial.footprint.other_weights else None


def _with_cap(trial: Trial, room: float) -> Trial:
    cap = f"{int(room / GIB)}Gi" if room >= 10 * GIB else f"{int(room / 2**20)}Mi"
    caps = trial.spec.runtime.max_memory.model_copy(update={"gpu": cap})
    capped = trial.after(f"set runtime.maxMemory.gpu to {cap}", spec=trial.edited("runtime", max_memory=caps))
    return _offload(capped) or capped


def _at_length(trial: Trial, length: int) -> Footprint:
    """Returns the footprint that the job would have if no example were longer than this."""
    before = trial.footprint
    step = length * (before.step_examples or trial.spec.training.batch_size)
    shorter = {
        "longest_tokens": length,
        "step_tokens": min(before.step_tokens, step),
        "largest_step_tokens": min(before.largest_step_tokens, step),
        "most_targets": min(before.most_targets, length),
    }
    return before.model_copy(update=shorter)


def _shrink_images(trial: Trial) -> Trial | None:
    """Returns the trial with much smaller images. The longest example is taken to have the largest one."""
    before = trial.footprint
    if not before.image_tokens:
        return None
    saved = int(min(before.image_tokens, before.longest_tokens) * (1 - _SMALLER_IMAGES))
    work = math.ceil((before.image_work or 0) * _SMALLER_IMAGES)
    footprint = _at_length(trial, before.longest_tokens - saved).model_copy(update={"image_work": work})
    return trial.after("lower images.maxPixels", footprint=footprint)


def _shorten(trial: Trial) -> Trial | None:
    """Returns the trial at the greatest length that fits."""

    def at(length: int) -> Trial:
        spec = trial.edited("training", max_length=length)
        return trial.after(f"lower training.maxLength to {length}", spec=spec, footprint=_at_length(trial, length))

    lengths = range(_LENGTH_STEP, trial.footprint.longest_tokens, _LENGTH_STEP)
    fitting = bisect.bisect_left(lengths, True, key=lambda length: not at(length).fits)
    return at(lengths[fitting - 1]) if fitting else None


def _add_gpus(trial: Trial) -> Trial | None:
    """Returns the trial on the fewest GPUs that fit, filling its nodes before it takes more of them."""
    now = trial.hardware
    if now.gpu_memory is None:
        return None
    most = max(now.devices, MAX_AUTO_GPUS)
    each = " on each node" if now.nodes > 1 else ""
    more = [
        trial.after(f"use {devices} GPUs{each}", hardware=replace(now, devices=devices))
        for devices in range(now.devices + 1, most + 1)
    ]
    more += [
        trial.after(f"use {nodes} nodes of {most} GPUs", hardware=replace(now, nodes=nodes, devices=most))
        for nodes in range(now.nodes + 1, _MOST_NODES + 1)
    ]
    return next((larger for larger in more if larger.fits), None)


def _shard(trial: Trial) -> Trial | None:
    """Returns the trial under `shard`, which `auto` passes over for as long as the plan has room for a whole copy."""
    runtime = trial.spec.runtime
    if trial.ceiling == math.inf or "shard" in (runtime.strategy, trial.layout.strategy) or runtime.offload != "none":
        return None
    sharded = trial.after("set runtime.strategy to shard", spec=trial.edited("runtime", strategy="shard"))
    return sharded if sharded.fits else _add_gpus(sharded)


# They are in the order of what they cost the user. Those of the second kind search for an amount.
_SETTINGS: tuple[Change, ...] = (
    partial(_allow, field="activation_checkpointing", name="activationCheckpointing"),
    partial(_allow, field="tiling", name="tiling"),
    partial(_allow, field="activation_offload", name="activationOffload"),
    _free_the_micro_batch,
    _fuse_attention,
    _free_the_strategy,
    _lift_the_caps,
    _quantize,
    _offload,
    _lift_the_memory_limit,
)
_AMOUNTS: tuple[Change, ...] = (_cap_the_weights, _shrink_images, _shorten, _add_gpus, _shard)


def _fitting(trial: Trial, changes: tuple[Change, ...]) -> Iterator[Trial]:
    return (changed for change in changes if (changed := change(trial)) and changed.fits)


def remedies(trial: Trial) -> list[Trial]:
    """Returns each single change that makes a job fit, or else the first combinations that do."""
    if found := list(_fitting(trial, _SETTINGS + _AMOUNTS)):
        return found
    for index, change in enumerate(_SETTINGS):
        changed = change(trial)
        if changed and (found := list(_fitting(changed, _SETTINGS[index + 1 :] + _AMOUNTS))):
            return found
        if changed and changed.layout.peak_bytes() < trial.layout.peak_bytes():
            trial = changed
    return []


def _larger_card(trial: Trial) -> float | None:
    """Returns the size of a card that would do, unless the plan would fill that one too."""
    free = trial.hardware.gpu_memory
    if free is None:
        return None
    missed = trial.ceiling < math.inf
    card = card_for(tensor_room(free) / _AFTER_A_MISS) if missed else trial.layout.card_bytes()
    hardware = replace(trial.hardware, gpu_memory=free_on(quantity_value(as_quantity(card))))
    ceiling = trial.layout.peak_bytes() if missed else math.inf
    return card if replace(trial, hardware=hardware, ceiling=ceiling).fits else None


def advice(spec: Spec, footprint: Footprint, hardware: Hardware) -> str:
    """Returns what to change in a job that does not fit, as a clause that can follow a semicolon.

    If the plan had room for the job, then the plan was wrong, and the advice aims well below it.
    """
    trial = Trial(spec, footprint, hardware)
    if hardware.gpu_memory is not None and trial.fits:
        trial = replace(trial, ceiling=trial.layout.peak_bytes() * _AFTER_A_MISS)
    options = [" and ".join(remedy.changes) for remedy in remedies(trial)]
    if card := _larger_card(trial):
        options.append(f"use GPUs with at least {as_quantity(card)}")
    if not options and trial.ceiling < math.inf and spec.runtime.offload != "none":
        # Offloaded weights would move into any room that another change makes, unless a cap keeps them out.
        emptied = _with_cap(trial, footprint.other_weights + footprint.largest_block)
        options = [" and ".join(remedy.changes) for remedy in remedies(emptied)]
    if not options and hardware.gpu_memory is not None:
        size = as_quantity(trial.layout.card_bytes())
        larger = replace(hardware, gpu_memory=max(free_on(quantity_value(size)), hardware.gpu_memory))
        combined = remedies(trial.after(f"use GPUs with at least {size}", hardware=larger))
        options = [" and ".join(remedy.changes) for remedy in combined]
    return ", or ".join(options) or "use a smaller model"
