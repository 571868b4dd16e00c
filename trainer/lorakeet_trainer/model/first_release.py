"""The layers that Lorakeet 0.1.0 adapted and quantized, by which the runs that it began are resumed and reused.

It chose layers by their names alone, let peft read some names as the routed experts too, and quantized fewer kinds.
"""

from typing import Any

from torch import nn

from lorakeet.recipe import BaseModelSpec, Lora
from lorakeet_trainer.compat import peft, rewrite_for_fused_experts
from lorakeet_trainer.model.layers.storable import PLAIN_LINEARS, expert_tensors, is_fused_experts, storable
from lorakeet_trainer.model.lora import last_parts, selects_exactly, trained_whole
from lorakeet_trainer.model.skeleton import blocks_of
from lorakeet_trainer.model.targets import target_names
from lorakeet_trainer.storage.run_folder import Selection


def first_selection(model: Any, spec: BaseModelSpec, lora: Lora) -> Selection:
    adapted = target_names(model, lora, None)
    if spec.quantization != "none":
        whole = trained_whole(model, lora)
        modules = (item for name, block in blocks_of(model).items() for item in storable(name, block, whole).items())
        return Selection(adapted=sorted(adapted), dense=[name for name, one in modules if not _was_quantized(one)])
    config = peft.LoraConfig(target_modules=last_parts(adapted))
    if selects_exactly(model, last_parts(adapted), adapted):
        try:
            rewrite_for_fused_experts(config, model, None)
        except ValueError:  # peft refused these names, so there is no such run.
            return Selection(adapted=[])
    experts = [
        f"{name}.{tensor}"
        for name, module in model.named_modules()
        for tensor in (expert_tensors(module) if is_fused_experts(module) else ())
        if tensor in (config.target_parameters or ())
    ]
    return Selection(adapted=sorted(adapted), experts=experts, doubled=bool(experts and config.rank_pattern))


def _was_quantized(module: nn.Module) -> bool:
    if is_fused_experts(module):
        return getattr(module, "has_gate", True) and not getattr(module, "has_post_expert_norm", False)
    return type(module) in PLAIN_LINEARS
