"""A model's repeated blocks, and standing in for their `forward`, within their hooks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from curate.errors import SettingError


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if isinstance(child, GradientCheckpointingLayer) else _blocks(child)


def checkpointing_off() -> str:
    """The call that turns transformers' own gradient checkpointing off, which it has renamed."""
    kind = "activation" if hasattr(PreTrainedModel, "activation_checkpointing_disable") else "gradient"
    return f"model.{kind}_checkpointing_disable()"


def blocks_in(model: object, setting: str) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise SettingError(f"{setting}: the model must be a torch.nn.Module, not {type(model).__name__}.")
    if not (blocks := list(dict.fromkeys(_blocks(model)))):
        raise SettingError(f"{setting}: transformers marks no block of this model for it. Turn it off.")
    return blocks


@contextmanager
def forwarding(stand_ins: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    own = {block: vars(block).get("forward") for block in stand_ins}
    for block, forward in stand_ins.items():
        vars(block)["forward"] = forward
    try:
        yield
    finally:
        for block, before in own.items():
            del vars(block)["forward"]
            if before is not None:
                vars(block)["forward"] = before
