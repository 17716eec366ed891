"""LoRA under quantisation-aware training. The export rounds the merged weight, so each forward pass merges too."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from curate.errors import SettingError
from curate_train.adapters.config import PeftConfig
from curate_train.adapters.layer import AdaptedLayer
from curate_train.adapters.lora import LoraConfig
from curate_train.adapters.routing import route
from curate_train.models.parts import heads_of
from curate_train.precision.integer_layers import RoundedLayer, changed
from curate_train.precision.policy import has_lost_digits


@contextmanager
def merged_before_rounding(
    model: nn.Module, configs: Iterable[PeftConfig], layers: Mapping[str, AdaptedLayer]
) -> Iterator[None]:
    """`model` is within `fake_quantized`."""
    for config in configs:
        if type(config) is not LoraConfig:
            raise SettingError(
                "Quantisation-aware training works with full fine-tuning, or with LoraConfig, whose merged weight it "
                f"rounds. It cannot do that for {type(config).__name__}."
            )
        if config.lora_dropout:
            raise SettingError(
                "Quantisation-aware training merges the adapter into each weight, which leaves no place for its "
                "dropout. Set lora_dropout=0."
            )
    heads = heads_of(model)
    with ExitStack() as stack:
        for path, layer in layers.items():
            if layer in heads or not isinstance(base := layer.base_layer, RoundedLayer):
                raise SettingError(
                    f"Quantisation-aware training cannot have an adapter on {path}, which is not rounded as a plain "
                    "linear layer is. Leave it out of target_modules, or name it in modules_to_save."
                )
            stack.enter_context(changed(layer, _MergedLayer))
            stack.enter_context(changed(base, type(base), merge=partial(_merged, layer)))
        _warn_if_narrowed(layers.values())
        yield


def _warn_if_narrowed(layers: Iterable[AdaptedLayer]) -> None:
    """The export merges into the base as it came. FP16 drops only the tiniest of BF16's values, which no code shows."""
    weights = (cast(Tensor, layer.base_layer._parameters["weight"]) for layer in layers)
    if any(weight.dtype == torch.bfloat16 and has_lost_digits(weight) for weight in weights):
        logging.getLogger("curate").warning(
            "The frozen weights have more digits than BF16, in which this run holds them, so the export will round "
            'some of them otherwise than training does. Load the model with dtype="bfloat16", here and for the export.'
        )


def _merged(layer: AdaptedLayer, weight: Tensor) -> Tensor:
    """In FP32, as `merge_and_unload` computes it."""
    if (adapter := layer.adapter) is None:
        return weight
    with torch.autocast(weight.device.type, enabled=False):
        if isinstance(layer.base_layer, Conv1D):
            return adapter._merged(weight.T.float()).T
        return adapter._merged(weight.float())


class _MergedLayer(AdaptedLayer):
    """Its base layer's weight has the adapter in it."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self._is_compiled and torch.compiler.is_compiling()) and route.get() is not None:
            raise SettingError("adapter_names cannot be used within fake_quantized: all rows share the rounded weight.")
        output: Tensor = self.base_layer(x)
        return output
