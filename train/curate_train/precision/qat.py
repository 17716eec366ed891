"""Quantisation-aware training: the forward pass sees the weights that `quantize_for_deployment` will give."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from curate.errors import SettingError
from curate_train.adapters.layer import AdaptedLayer
from curate_train.adapters.lora import LoraConfig
from curate_train.adapters.model import PeftModel
from curate_train.adapters.routing import route
from curate_train.models.parts import find_transformer
from curate_train.precision.deployment import check_plain
from curate_train.precision.integer_layers import BITS, RoundedLayer, layers_to_round, subclass
from curate_train.precision.integers import require_torchao


@contextmanager
def fake_quantized(model: nn.Module, format: str) -> Iterator[None]:
    """Within it, each weight is rounded to "int8" or "int4" as it is used, and its gradient passes straight through.

    With LoRA, what is rounded is the merged weight. The parameters themselves are not changed, and keep their names.
    """
    if format not in tuple(BITS):
        raise SettingError(f'fake_quantized: format must be "int8" or "int4", not {format!r}.')
    check_plain(model, "Quantisation-aware training")
    inner = _without_wrapper(model)
    chosen = {inner.get_submodule(path): bits for path, bits in layers_to_round(inner, BITS[format]).items()}
    adapted = _adapted_layers(inner, chosen)
    require_torchao()
    with ExitStack() as stack:
        for layer, bits in chosen.items():
            _change(stack, layer, subclass(type(layer), RoundedLayer), rounds_to=bits)
        for each in adapted:
            _change(stack, each, _MergedLayer)
            _change(stack, each.base_layer, type(each.base_layer), merge=partial(_merged, each))
        yield


def _change(stack: ExitStack, layer: nn.Module, kind: type, **attributes: object) -> None:
    stack.callback(setattr, layer, "__class__", type(layer))
    for name in attributes:
        stack.callback(vars(layer).pop, name)
    vars(layer).update(attributes)
    layer.__class__ = kind


def _without_wrapper(model: Any) -> nn.Module:
    """The model as `merge_and_unload` will give it, but for the adapted layers."""
    for config in getattr(model, "peft_config", {}).values():
        if type(config) is not LoraConfig:
            raise SettingError(
                "Quantisation-aware training works with full fine-tuning, or with curate_train's LoraConfig, whose "
                f"merged weight it rounds. It cannot round that of {type(config).__module__}.{type(config).__name__}."
            )
        if config.lora_dropout:
            raise SettingError(
                "Quantisation-aware training merges the adapter into each weight, which leaves no place for its "
                "dropout. Set lora_dropout=0."
            )
    inner: nn.Module = model.wrapped if isinstance(model, PeftModel) else model
    return inner


def _adapted_layers(model: nn.Module, chosen: dict[nn.Module, int]) -> list[AdaptedLayer]:
    heads = []
    if (transformer := find_transformer(model)) is not None:
        heads = [transformer.get_output_embeddings(), *map(transformer._modules.get, ("score", "classifier"))]
    layers = {path: layer for path, layer in model.named_modules() if isinstance(layer, AdaptedLayer)}
    for path, layer in layers.items():
        if layer in heads or layer.base_layer not in chosen:
            raise SettingError(
                f"Quantisation-aware training cannot have an adapter on {path}, which is not rounded as a plain linear "
                "layer is. Leave it out of target_modules, or name it in modules_to_save."
            )
    return list(layers.values())


def _merged(layer: AdaptedLayer, weight: Tensor) -> Tensor:
    """In FP32, as `merge_and_unload` computes it."""
    if (adapter := layer.adapter) is None:
        return weight
    with torch.autocast(weight.device.type, enabled=False):
        if isinstance(layer.base_layer, Conv1D):
            return adapter.merged(weight.T.float()).T
        return adapter.merged(weight.float())


class _MergedLayer(AdaptedLayer):
    """Its base layer's weight has the adapter in it."""

    def forward(self, x: Tensor) -> Tensor:
        if route.get() is not None:
            raise SettingError("adapter_names cannot be used within fake_quantized: all rows share the rounded weight.")
        output: Tensor = self.base_layer(x)
        return output
