"""Gradient checkpointing: each block keeps only its input, and runs again in the backward pass.

transformers' own switch acts only in training mode. This one acts whenever gradients are on.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache
from transformers.modeling_layers import GradientCheckpointingLayer

from curate.errors import SettingError


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if isinstance(child, GradientCheckpointingLayer) else _blocks(child)


def _run(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    # A second run would add the same keys to a cache again.
    fills_cache = any(isinstance(each, Cache) for each in (*arguments, *keywords.values()))
    if fills_cache or not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    # The second run must see the context variables of the first, such as each row's adapter.
    again = partial(copy_context().run, partial(forward, **keywords))
    return checkpoint(again, *arguments, use_reentrant=False)


@contextmanager
def recomputing(model: nn.Module, interval: int | str = 1, offload: bool = False) -> Iterator[None]:
    if not (own := {block: vars(block).get("forward") for block in _blocks(model)}):
        raise SettingError("gradient_checkpointing: transformers marks no block of this model for it. Turn it off.")
    for block in own:
        vars(block)["forward"] = partial(_run, block.forward)
    try:
        yield
    finally:
        for block, forward in own.items():
            del vars(block)["forward"]
            if forward is not None:
                vars(block)["forward"] = forward
