"""Running a model's linear layers in FP8, for as long as it trains."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from curate.errors import SettingError
from curate_train.models.parts import find_transformer
from curate_train.precision.float8_choice import eligible_layers
from curate_train.precision.float8_config import FP8TrainingConfig
from curate_train.precision.float8_product import Product, Roundings
from curate_train.precision.float8_scales import FP8ScaleManager
from curate_train.precision.integer_layers import refuse_while_rounded
from curate_train.precision.nf4_layer import NF4Linear
from curate_train.precision.policy import compute_dtype

_SCALES = "fp8_scales"
_UNSAVED = "_keys_to_ignore_on_save"


@contextmanager
def float8_layers(model: nn.Module, config: FP8TrainingConfig | None = None) -> Iterator[FP8ScaleManager]:
    """Enter it once the model is on its device. In a loop of your own, call `.step()` after each optimizer step.

    Within it the scales are in the model's `state_dict`, though not in what `save_pretrained` writes.
    """
    config = FP8TrainingConfig() if config is None else config
    if not isinstance(model, nn.Module) or not isinstance(config, FP8TrainingConfig):
        given = f"{type(model).__name__} and {type(config).__name__}"
        raise SettingError(f"float8_layers takes a torch module and an FP8TrainingConfig, not {given}.")
    if any(isinstance(module, FP8ScaleManager) for module in model.modules()):
        raise SettingError("This model multiplies in FP8 already. Use either float8_layers or precision='fp8'.")
    refuse_while_rounded(model, "FP8")
    layers = eligible_layers(model, config.exclude_modules)
    device = _able_device({next(layer.parameters()).device for layer in layers.values()})
    scales = FP8ScaleManager(
        config.rolling_window_size,
        forward_format=config.forward_format,
        backward_format=config.backward_format,
        forward_max_value=config.forward_max_value,
        backward_max_value=config.backward_max_value,
    ).to(device)
    roundings = Roundings.of(config, device)
    with ExitStack() as stack:
        # Adapters see this attribute, and call the layer instead of taking its weight into their own fused product.
        for path, layer in layers.items():
            # One function for all, or torch.compile would make a graph for each block.
            stack.enter_context(_entry(vars(layer), "forward", MethodType(_forward, layer)))
            stack.enter_context(_entry(vars(layer), "_in_fp8", (scales._magnitudes(path, device), roundings)))
        transformer = find_transformer(model)
        # Any other model may call each of its children, as nn.Sequential does.
        holder = next(iter(layers.values())) if transformer is None else model
        stack.enter_context(_entry(holder._modules, _SCALES, scales))
        if transformer is model:
            unsaved = {*(getattr(model, _UNSAVED, None) or ()), *scales.state_dict(prefix=f"{_SCALES}.")}
            stack.enter_context(_entry(vars(model), _UNSAVED, unsaved))
        yield scales


def _forward(layer: Any, x: Tensor) -> Tensor:
    magnitudes, roundings = layer._in_fp8
    if not x.numel():  # An expert that no token chose.
        plain: Tensor = type(layer).forward(layer, x)
        return plain
    around = dtype = compute_dtype(x)
    weight = unpack = None
    if isinstance(layer, NF4Linear):
        unpack, dtype = layer.matrix, layer.compute_dtype or around
    else:
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    flat, known = x.reshape(-1, x.shape[-1]).to(dtype), magnitudes.largest()
    with torch.autocast(x.device.type, enabled=False):
        output: Tensor = Product.apply(flat, weight, layer.bias, known, magnitudes.seen, roundings, unpack)  # type: ignore[no-untyped-call]
    return output.to(around).view(*x.shape[:-1], output.shape[-1])


def _able_device(devices: set[torch.device]) -> torch.device:
    device, *others = devices
    if others or device.type not in ("cpu", "cuda"):
        found = " and ".join(sorted(map(str, devices)))
        raise SettingError(f"FP8 needs the model on one GPU or on the CPU, and it is on {found}.")
    if device.type == "cuda" and (ability := torch.cuda.get_device_capability(device)) < (8, 9):
        raise SettingError(
            f"FP8 needs a GPU of compute capability 8.9 or more, such as an L4 or an H100, and "
            f"{torch.cuda.get_device_name(device)} has {ability[0]}.{ability[1]}. Use precision='auto'."
        )
    return device


@contextmanager
def _entry(table: dict[str, Any], key: str, value: object) -> Iterator[None]:
    before = {key: table[key]} if key in table else {}
    table[key] = value
    try:
        yield
    finally:
        table.pop(key, None)
        table.update(before)
