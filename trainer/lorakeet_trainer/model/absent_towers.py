"""Leaves out the vision towers that transformers builds with timm, which text never goes through."""

from typing import Any

import transformers


class AbsentTower(transformers.PreTrainedModel):
    """A module with no weights, in the place of such a tower."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.post_init()

    def _check_and_adjust_attn_implementation(self, *_: Any, **__: Any) -> str:
        return "eager"


def leave_out_timm_towers(config: Any) -> None:
    """Makes transformers build an `AbsentTower` for each part of this configuration that needs timm."""
    for part in vars(config).values():
        # `architecture` is timm's name for the network, and `model_args` its arguments.
        if isinstance(part, transformers.PreTrainedConfig) and {"architecture", "model_args"} <= vars(part).keys():
            transformers.MODEL_MAPPING.register(type(part), AbsentTower, exist_ok=True)
