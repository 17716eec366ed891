"""Which of a model's layers are held in NF4, and changing them over and back."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from curate.errors import InputError, SettingError
from curate_train.models.parts import find_transformer, heads_of
from curate_train.precision.nf4 import Packed, quantize
from curate_train.precision.nf4_layer import NF4Linear
from curate_train.precision.policy import name_of


def quantized_layers(model: nn.Module) -> dict[str, NF4Linear]:
    """By the paths that they have without adapters."""
    modules = model.named_modules()
    return {path.removesuffix(".base_layer"): each for path, each in modules if isinstance(each, NF4Linear)}


def quantizable(model: nn.Module) -> dict[str, Any]:
    """The linear layers, but for heads, those that share a weight, and those that the model wants in FP32.

    A subclass may compute something else, and is left alone.
    """
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    heads, wide = heads_of(model), set()
    if (transformer := find_transformer(model)) is not None:
        wide = {*(transformer._keep_in_fp32_modules or ()), *(transformer._keep_in_fp32_modules_strict or ())}
    linear = {path: each for path, each in model.named_modules() if path and type(each) in (nn.Linear, Conv1D)}
    return {
        path: layer
        for path, layer in linear.items()
        if layer not in heads
        and uses[layer._parameters.get("weight")] == 1
        and not any(f".{name}." in f".{path}." for name in wide)
    }


def quantize_model(model: nn.Module, pack: Callable[[str, Any], Packed]) -> None:
    """`pack` takes a layer's path and the layer. If it fails for one, no layer has changed."""
    if not (layers := quantizable(model)):
        raise SettingError(f"{type(model).__name__} has no nn.Linear or Conv1D to quantise, other than a head.")
    for path, layer in layers.items():
        if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
            raise SettingError(f"{path} has hooks, which a quantised layer would lose. Add them afterwards.")
    install(model, {path: pack(path, layer) for path, layer in layers.items()})
    stacks = sum(weight.numel() for weight in model.parameters() if weight.ndim > 2)
    if stacks > sum(layer.logical_numel() for layer in quantized_layers(model).values()):
        logging.getLogger("curate").warning(
            "Most of this model's weights are in stacks of experts or in convolutions, which are not quantised."
        )


def pack_weight(path: str, layer: nn.Module, weight: Tensor, double_quant: bool) -> Packed:
    """`weight` is laid out as the layer's own."""
    packed = quantize(weight.T if isinstance(layer, Conv1D) else weight, double_quant)
    sizes = packed.scales if packed.statistics is None else packed.statistics
    if not sizes.is_meta and not sizes.isfinite().all():
        raise InputError(f"The weight of {path} is not finite, so it cannot be quantised.")
    return packed


def install(model: nn.Module, packed: dict[str, Packed]) -> None:
    for path, weight in packed.items():
        model.set_submodule(path, NF4Linear(model.get_submodule(path), weight))
    if (transformer := find_transformer(model)) is not None:
        transformer.save_pretrained = refuse_to_save


def refuse_to_save(*_: Any, **__: Any) -> None:
    raise SettingError("transformers would write this quantised model so that nothing loads it. Use save_model.")


def dequantize_model(model: nn.Module) -> None:
    """Plain layers with the values that the quantised ones had."""
    for path in [path for path, each in model.named_modules() if isinstance(each, NF4Linear)]:
        layer: Any = model.get_submodule(path)
        model.set_submodule(path, layer.plain())
    if (transformer := find_transformer(model)) is not None:
        vars(transformer).pop("save_pretrained", None)


def quantization_notes(model: nn.Module) -> dict[str, Any]:
    """What an adapter's folder must say for its base to be loaded as it is now."""
    if (layer := next(iter(quantized_layers(model).values()), None)) is None:
        return {}
    source = name_of(layer.source_dtype)
    return {"quantized": {"format": "nf4", "double_quant": layer.double_quant, "source_dtype": source}}


def packed_digest(model: nn.Module) -> str:
    """Of every code and scale, whatever the model's dtype and device."""
    digest = hashlib.sha256()
    for _, layer in sorted(quantized_layers(model).items()):
        for part in (layer.codes, layer.scales, layer.statistics):
            digest.update(b"" if part is None else part.cpu().numpy().data)
    return digest.hexdigest()
