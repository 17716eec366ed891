"""Post-training quantisation: smaller weights for a model that has finished training."""

import logging
from collections import defaultdict
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from curate.errors import InputError, SettingError
from curate_train.models.parts import find_transformer
from curate_train.models.quantized import quantized_layers, refuse_to_save
from curate_train.precision.integer_layers import BITS, install, layers_to_round, packed_layers, refuse_while_rounded
from curate_train.precision.integers import pack
from curate_train.precision.policy import DeployedWeight

Model = TypeVar("Model", bound=nn.Module)
FORMATS = ("fp16", *BITS)


def quantize_for_deployment(model: Model, format: str) -> Model:
    """Change `model` in place to "fp16", "int8" or "int4", and return it. It then runs, but no longer trains.

    If it is refused, no weight has changed.
    """
    if format not in FORMATS:
        raise SettingError(f'quantize_for_deployment: format must be "fp16", "int8" or "int4", not {format!r}.')
    check_plain(model, "quantize_for_deployment")
    if has_adapters(model):
        raise SettingError("This model has adapters. Quantise model.merge_and_unload().")
    _check_values(model, format)
    if format == "fp16":
        _narrow(model)
    else:
        _pack(model, BITS[format])
    seal(model)
    return model


def check_plain(model: nn.Module, owner: str) -> None:
    """Refuse to round what is rounded already."""
    if not isinstance(model, nn.Module):
        raise SettingError(f"{owner} takes a torch module, not {model!r:.60}. load_model(name) gives one.")
    refuse_while_rounded(model, owner)
    is_foreign = getattr(find_transformer(model), "is_quantized", False)
    if found := deployed_format(model) or ("NF4" if quantized_layers(model) else is_foreign and "another library's"):
        raise SettingError(
            f"{owner}: this model is quantised already, in {found} format, and would be rounded twice. Start from the "
            "plain model."
        )


def has_adapters(model: nn.Module) -> bool:
    """Ours or peft's, in any part of it."""
    return any(hasattr(module, "peft_config") or "base_layer" in module._modules for module in model.modules())


def deployed_format(model: nn.Module) -> str | None:
    if layers := packed_layers(model):
        return f"int{min(layer.bits for layer in layers.values())}"
    return "fp16" if any(isinstance(weight, DeployedWeight) for weight in model.parameters()) else None


def seal(model: nn.Module) -> None:
    """Freeze the model, and mark it so that whatever would train it can tell."""
    model.eval().requires_grad_(False).zero_grad()
    if not (layers := packed_layers(model)):
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.__class__ = DeployedWeight
    elif (transformer := find_transformer(model)) is not None:
        transformer.save_pretrained = refuse_to_save
        if len({layer.codes for layer in layers.values()}) < len(layers):
            transformer.tie_weights = _stay_tied


def _stay_tied(*_: Any, **__: Any) -> None:
    """The layers share their codes already, and have no weight that transformers could tie."""


def _check_values(model: nn.Module, format: str) -> None:
    narrowest = torch.float16 if format == "fp16" else torch.bfloat16
    for name, weight in model.named_parameters():
        if weight.is_meta:
            raise SettingError(f"{name} has no values, as it is on the meta device. Load the model first.")
        if weight.is_floating_point() and weight.numel():
            extremes = torch.stack(weight.detach().aminmax())
            if not extremes.isfinite().all():
                raise InputError(f"{name} is not finite, so it cannot be quantised.")
            if not extremes.to(narrowest).isfinite().all():
                raise InputError(f"{name} reaches {float(extremes.abs().max()):g}, which is too large for {format}.")


def _narrow(model: nn.Module) -> None:
    """As transformers loads it: buffers, such as the rotary frequencies, and what the model wants in FP32 stay."""
    transformer = find_transformer(model)
    lists = (getattr(transformer, f"_keep_in_fp32_modules{suffix}", None) for suffix in ("", "_strict"))
    wide = {name for names in lists for name in names or ()}
    for name, weight in model.named_parameters():
        if weight.is_floating_point():
            weight.grad = None
            weight.data = weight.data.float() if any(f".{w}." in f".{name}." for w in wide) else weight.data.half()
    if transformer is None:  # A batch norm wants its statistics in the format of its weights.
        model.half()
    else:
        transformer.config.dtype = torch.float16


def _pack(model: nn.Module, bits: int) -> None:
    users: dict[tuple[Tensor, int], list[Any]] = defaultdict(list)
    for path, own in layers_to_round(model, bits).items():
        layer: Any = model.get_submodule(path)
        users[layer.weight, own].append(layer)
    packed = [(layers, pack(weight, own)) for (weight, own), layers in users.items()]
    for layers, integers in packed:
        install(layers, integers)
    left = sum(weight.numel() for weight in model.parameters() if weight.is_floating_point())
    if (share := left / (left + sum(weight.numel() for weight, _ in users))) > 0.25:
        logging.getLogger("curate").warning(
            f"{share:.0%} of this model's weights are not quantised, as they are not in plain linear layers or the "
            "token embeddings. Stacks of experts are such."
        )
