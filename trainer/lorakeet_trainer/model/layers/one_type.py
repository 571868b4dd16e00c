"""Modules that must keep to the type of their input. On a GPU, autocast turns the results of norms into float32."""

from torch import Tensor, nn

from lorakeet_trainer.model.families import ONE_TYPE_MODULES


def _cast_arguments(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(one.to(args[0].dtype) if one.is_floating_point() else one for one in args)


def _cast_output(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output.to(args[0].dtype)


def keep_one_type(model: nn.Module) -> None:
    """Gives the other arguments and the output of each such module the type of its first argument."""
    for module in model.modules():
        if type(module).__name__ in ONE_TYPE_MODULES:
            module.register_forward_pre_hook(_cast_arguments)
            module.register_forward_hook(_cast_output)
