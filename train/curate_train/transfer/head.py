"""Putting a new head on a model, and remembering what its outputs stand for."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from curate.errors import SettingError
from curate_train.models.parts import find_transformer
from curate_train.transfer.order import layer_named

Head = int | Sequence[str] | nn.Module
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def class_names(model: nn.Module) -> list[str] | None:
    if hasattr(model, "class_names") or (transformer := find_transformer(model)) is None:
        return getattr(model, "class_names", None)
    names = transformer.config.id2label
    return [names[number] for number in sorted(names)] if names else None


def replace_head(model: nn.Module, name: str, head: Head, seed: int) -> None:
    old, names = layer_named(model, name), None
    if isinstance(head, nn.Module):
        new, count = head, None
        if like := [weight for weight in model.parameters() if weight.is_floating_point()]:
            new.to(like[-1].device, like[-1].dtype)
        is_inner = isinstance(model, PreTrainedModel) and (end := _last_layer(model)) and end[1] not in old.modules()
        if (last := _last_layer(new)) and not is_inner:
            count = len(last[1].weight)
    else:
        names, count = _classes(head)
        if not (last := _last_layer(old)):
            raise SettingError(
                f"{name} has no linear or convolutional layer to resize. Pass a module to take its place."
            )
        name, old = f"{name}.{last[0]}".rstrip("."), last[1]
        new = _resized(old, count, seed)
    parent, _, attribute = name.rpartition(".")
    if isinstance(model, PreTrainedModel) and old is model.get_output_embeddings():
        model.config.tie_word_embeddings = False  # Else the embeddings would take its place when it is loaded.
    setattr(model.get_submodule(parent), attribute, new.train(old.training))
    if count is not None:
        _record(model.wrapped if hasattr(model, "peft_config") and hasattr(model, "wrapped") else model, names, count)


def _classes(head: Any) -> tuple[list[str] | None, int]:
    if isinstance(head, Integral) and not isinstance(head, bool) and int(head) > 0:
        return None, int(head)
    is_list = isinstance(head, Sequence) and not isinstance(head, str)
    if is_list and head and all(isinstance(each, str) for each in head) and len(set(head)) == len(head):
        return list(head), len(head)
    raise SettingError(f"A head is a number of outputs, a list of distinct class names or a module, not {head!r:.200}.")


def _last_layer(module: nn.Module) -> tuple[str, Any] | None:
    found = [pair for pair in module.named_modules() if isinstance(pair[1], (nn.Linear, *_CONVOLUTIONS))]
    return found[-1] if found else None


def _resized(old: Any, count: int, seed: int) -> nn.Module:
    has_bias = old.bias is not None
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        new: nn.Module
        if isinstance(old, nn.Linear):
            new = nn.Linear(old.in_features, count, has_bias)
        else:
            shape = {name: getattr(old, name) for name in ("kernel_size", "stride", "padding", "dilation")}
            kind = next(kind for kind in _CONVOLUTIONS if isinstance(old, kind))
            new = kind(old.in_channels, count, **shape, bias=has_bias, padding_mode=old.padding_mode)
    return new.to(old.weight.device, old.weight.dtype)


def _record(model: Any, names: list[str] | None, count: int) -> None:
    """A transformers model keeps them in its config, so that `save_pretrained` and `pipeline` know the new head."""
    if not isinstance(model, PreTrainedModel):
        vars(model)["class_names"] = names
        return
    names = names or [f"LABEL_{number}" for number in range(count)]
    model.config.id2label = dict(enumerate(names))
    model.config.label2id = {name: number for number, name in enumerate(names)}
    model.config.problem_type = None
    if hasattr(model, "num_labels"):
        vars(model)["num_labels"] = count
