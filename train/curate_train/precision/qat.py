"""Quantisation-aware training: the forward pass sees the weights that `quantize_for_deployment` will give."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from curate.errors import SettingError
from curate_train.precision.deployment import check_plain, has_adapters
from curate_train.precision.float8_scales import FP8ScaleManager
from curate_train.precision.integer_layers import BITS, RoundedLayer, changed, layers_to_round, subclass
from curate_train.precision.integers import require_torchao


@contextmanager
def fake_quantized(model: nn.Module, format: str) -> Iterator[None]:
    """Within it, each weight is rounded to "int8" or "int4" as it is used, and its gradient passes straight through.

    With LoRA, what is rounded is the merged weight. The parameters themselves are not changed, and keep their names.
    """
    if format not in tuple(BITS):
        raise SettingError(f'fake_quantized: format must be "int8" or "int4", not {format!r}.')
    check_plain(model, "Quantisation-aware training")
    if any(isinstance(module, FP8ScaleManager) for module in model.modules()):
        raise SettingError("fake_quantized cannot go with FP8: each rounds the same weights in its own way.")
    adapted: Any = model if hasattr(type(model), "_merging") else None
    inner = model if adapted is None else adapted.wrapped
    if adapted is None and has_adapters(model):
        raise SettingError(
            "Quantisation-aware training rounds the merged weight, and can merge only the adapters of a "
            "curate_train.PeftModel that it is given itself."
        )
    require_torchao()
    with ExitStack() as stack:
        for path, bits in layers_to_round(inner, BITS[format]).items():
            layer = inner.get_submodule(path)
            stack.enter_context(changed(layer, subclass(layer, RoundedLayer), rounds_to=bits))
        if adapted is not None:
            stack.enter_context(adapted._merging())
        yield
