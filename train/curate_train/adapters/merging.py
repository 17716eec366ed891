"""Folding an adapter into the weights of the layers that it is on."""

import logging
from collections.abc import Mapping

import torch
from torch import nn

from curate_train.adapters.layer import AdaptedLayer, Adapter, matrix
from curate_train.models.parts import find_transformer

_TOLERATED_LOSS = 0.02


def _convert(model: nn.Module, dtype: torch.dtype) -> None:
    """The adapters keep their digits until they are merged."""
    kept = {weight for each in model.modules() if isinstance(each, Adapter) for weight in each.parameters()}
    for weight in model.parameters():
        if weight.is_floating_point() and weight not in kept:
            weight.data = weight.data.to(dtype)


def merge(
    model: nn.Module, layers: Mapping[str, AdaptedLayer], adapters: Mapping[str, Adapter], dtype: torch.dtype | None
) -> None:
    if dtype is None and (lost := _share_rounded_away(layers, adapters)) > _TOLERATED_LOSS:
        logging.getLogger("curate").warning(
            f"The merged model is in FP32, as its own format would round away {lost:.0%} of the adapter's change. To "
            "keep that format all the same, name it as dtype (--dtype on the command line)."
        )
        dtype = torch.float32
    if dtype is not None:
        _convert(model, dtype)
    for path, adapter in adapters.items():
        layers[path].base_layer = adapter.merge_weights(layers[path].base_layer)


@torch.no_grad()
def _share_rounded_away(layers: Mapping[str, AdaptedLayer], adapters: Mapping[str, Adapter]) -> float:
    """Along the change itself: what is under half a digit vanishes, while the rounding of the rest is only noise."""
    lost = whole = 0.0
    for path, adapter in adapters.items():
        if (weight := matrix(layers[path].base_layer)).itemsize < 4 and not weight.is_meta:
            merged = adapter._merged(weight.float())
            change = merged - weight
            lost += float(((merged - merged.to(weight.dtype)) * change).sum())
            whole += float(change.square().sum())
    return lost / whole if whole else 0.0


def record_untying(model: nn.Module) -> None:
    """Or else transformers would save only the embeddings, and load them as the head too."""
    if (transformer := find_transformer(model)) is None or (head := transformer.get_output_embeddings()) is None:
        return
    configs = (transformer.config, transformer.config.get_text_config())
    is_tied = head.weight is transformer.get_input_embeddings().weight
    if not is_tied and any(getattr(config, "tie_word_embeddings", False) for config in configs):
        logging.getLogger("curate").warning("The output head shared the embeddings' weight, and now has its own.")
        for config in configs:
            config.tie_word_embeddings = False
