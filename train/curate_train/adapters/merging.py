"""Folding an adapter into the weights of the layers that it is on."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from curate_train.adapters.layer import AdaptedLayer, Adapter, matrix, with_weight
from curate_train.models.parts import find_transformer


def convert(model: nn.Module, dtype: torch.dtype) -> None:
    """The adapters keep their digits until they are merged."""
    kept = {weight for each in model.modules() if isinstance(each, Adapter) for weight in each.parameters()}
    for weight in model.parameters():
        if weight.is_floating_point() and weight not in kept:
            weight.data = weight.data.to(dtype)


@torch.no_grad()
def merge(layers: Mapping[str, AdaptedLayer], adapters: Mapping[str, Adapter]) -> None:
    for path, adapter in adapters.items():
        base: Any = layers[path].base_layer
        if base.bias is not None:
            base.bias = nn.Parameter(adapter.merged_bias(base.bias.float()).to(base.bias.dtype))
        layers[path].base_layer = with_weight(base, adapter.merged(matrix(base).float()))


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
