"""Calling a model of any kind, and finding its scores in what it returns."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from curate.errors import SettingError

# A key that is a number stands for a positional argument.
Inputs = dict[str, Tensor]


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def call(model: nn.Module, inputs: Inputs) -> Any:
    weight = next(weight for weight in model.parameters() if weight.is_floating_point())
    # NumPy's doubles, or FP32 for a BF16 model, would fail in the first layer. Autocast sees to the latter itself.
    kind = weight.device.type
    dtype = torch.float32 if torch.is_autocast_enabled(kind) else weight.dtype
    moved = {name: x.to(weight.device, dtype if x.is_floating_point() else None) for name, x in inputs.items()}
    keywords: dict[str, Any] = {name: x for name, x in moved.items() if not name.isdigit()}
    if isinstance(model, PreTrainedModel) and getattr(model.config, "use_cache", False):
        keywords["use_cache"] = False
    return model(*(x for name, x in moved.items() if name.isdigit()), **keywords)


def scores_of(output: Any) -> Tensor:
    """A tensor, the `logits` of a dict or of transformers' output, or the first of a tuple."""
    scores = output.get("logits") if isinstance(output, Mapping) else output[0] if type(output) is tuple else output
    scores = getattr(scores, "logits", scores)
    if not isinstance(scores, Tensor):
        raise SettingError(
            f"The model returns a {type(output).__name__} with no logits. Use one with a head, such as "
            "AutoModelForSequenceClassification gives."
        )
    return scores


@contextmanager
def ordinary_attention() -> Iterator[None]:
    """nn.TransformerEncoder takes a frozen first layer as a sign of inference, and hands nested tensors to the rest."""
    was = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was)
