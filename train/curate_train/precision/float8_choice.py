"""Which layers multiply in FP8: the linear layers of the blocks, unless they are routers or a GPU cannot take them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from curate.errors import SettingError
from curate_train.models.parts import find_transformer
from curate_train.precision.float8_product import MULTIPLE
from curate_train.precision.nf4_layer import NF4Linear

_LINEAR = (nn.Linear, Conv1D, NF4Linear)
# Rounding would change which experts they choose.
_ROUTERS = ("gate", "router")
_WIDE = (torch.float32, torch.bfloat16, torch.float16)


def eligible_layers(model: nn.Module, excluded: Sequence[str] = ()) -> dict[str, nn.Module]:
    """By the paths that they have without adapters."""
    transformer = find_transformer(model)
    root: Any = model._modules.get("wrapped", model) if transformer is None else transformer
    linear = list(_linear_layers(root, "", ()))
    for name in excluded:
        if not any(_is_within(path, name) for path, _, _ in linear):
            candidates = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path, _, _ in linear)) or "none"
            raise SettingError(f"exclude_modules: no linear layer is in {name!r}. They are named: {candidates}.")
    found: dict[nn.Module, str] = {}
    reasons: dict[str, str] = {}
    for path, layer, parents in linear:
        if any(_is_within(path, name) for name in excluded):
            reason: str | None = "is in exclude_modules"
        elif transformer is None and layer is linear[-1][1]:
            reason = "is the head"
        elif transformer is not None and not any(isinstance(each, nn.ModuleList) for each in parents[:-1]):
            reason = "is outside the blocks"
        else:
            reason = _obstacle(path, layer, parents)
        if reason is None:
            found.setdefault(layer, path)
        else:
            reasons.setdefault(reason, path)
    if not found:
        why = "; ".join(f"{path} {reason}" for reason, path in list(reasons.items())[:6]) or "it holds no linear layer"
        raise SettingError(f"No layer of {type(root).__name__} can multiply in FP8: {why}. Use another precision.")
    return {path: layer for layer, path in found.items()}


def _linear_layers(
    module: nn.Module, path: str, parents: tuple[nn.Module, ...]
) -> Iterator[tuple[str, nn.Module, tuple[nn.Module, ...]]]:
    parents = (*parents, module)
    for name, child in module.named_children():
        # All else in an adapted layer, ours or peft's, belongs to the adapter.
        while (base := child._modules.get("base_layer")) is not None:
            child = base
        if isinstance(child, _LINEAR):
            yield path + name, child, parents
        else:
            yield from _linear_layers(child, f"{path}{name}.", parents)


def _is_within(path: str, name: str) -> bool:
    return f".{name}." in f".{path}."


def _obstacle(path: str, layer: Any, parents: Sequence[nn.Module]) -> str | None:
    if any(_is_within(path, name) for name in _ROUTERS) or type(parents[-1]).__name__.endswith("Router"):
        return "is a router"
    if isinstance(parents[-1], nn.MultiheadAttention):
        return "is read and never called"
    if "forward" in vars(layer) or type(layer).forward not in (kind.forward for kind in _LINEAR):
        return "has a forward pass of its own"
    sizes = (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)
    if any(size % MULTIPLE for size in sizes):
        return f"has {sizes[0]} inputs and {sizes[1]} outputs, and both must be multiples of {MULTIPLE}"
    if not isinstance(layer, NF4Linear) and layer.weight.dtype not in _WIDE:
        return f"is in {layer.weight.dtype}"
    return None
