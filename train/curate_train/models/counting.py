"""What a model trains, and how large a part of it that is."""

from typing import Any

from torch import nn

from curate.errors import SettingError


def get_trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters of any torch module that require a gradient, by name. A tied one is there once."""
    if not isinstance(model, nn.Module):
        raise SettingError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def print_trainable_parameters(model: nn.Module) -> None:
    """Print how many numbers of any torch module train, how many it has, and the share."""
    trainable = count_trainable(model)
    own = getattr(model, "get_total_parameter_count", None)
    total = count_all(model) if own is None else own()
    share = 100 * trainable / max(1, total)
    print(f"trainable params: {trainable:,} || all params: {total:,} || trainable%: {share:.4f}")


def count_trainable(model: nn.Module) -> int:
    return sum(weight.numel() for weight in get_trainable_parameters(model).values())


def count_all(model: nn.Module) -> int:
    """A module that holds packed weights says with `logical_numel()` how many its own parameters stand for."""
    packed: list[Any] = [module for module in model.modules() if hasattr(type(module), "logical_numel")]
    within = {weight for module in packed for weight in module.parameters()}
    plain = sum(weight.numel() for weight in model.parameters() if weight not in within)
    return plain + sum(int(module.logical_numel()) for module in packed)
