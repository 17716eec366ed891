"""Gradient checkpointing: each block keeps only its input, and runs again in the backward pass.

With an interval, the inputs in between are remade from the last one kept, and the backward pass still goes block by
block. That costs one more forward pass. Recomputing a whole stretch at once would hold all of its activations, which in
a transformer is more than the inputs saved.

transformers' own switch acts only in training mode. This one acts whenever gradients are on.
"""

import logging
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache

from curate.errors import SettingError
from curate_train.forward.blocks import blocks_in, checkpointing_off, forwarding
from curate_train.loop import offload as offloading
from curate_train.loop.replay import Call, states_in

log = logging.getLogger("curate")


class _Latest(NamedTuple):
    """The last block that ran, and how many have since an input was kept. Its graph alone keeps it alive."""

    call: "weakref.ref[Call]"
    output: "weakref.ref[Tensor]"
    version: int
    stretch: int


class _Recomputer:
    def __init__(self, offload: bool) -> None:
        self._offloader = offloading.Offloader() if offload else None
        self._latest: _Latest | None = None
        self._has_warned = False

    def run(
        self, module: nn.Module, forward: Callable[..., Any], interval: int, /, *arguments: Any, **keywords: Any
    ) -> Any:
        if not torch.is_grad_enabled() or self._fills_cache(*arguments, *keywords.values()):
            return forward(*arguments, **keywords)
        if arguments:
            states, block = arguments[0], partial(_by_place, forward, arguments[1:], keywords)
        else:
            name = "hidden_states" if "hidden_states" in keywords else next(iter(keywords))
            states, block = keywords.pop(name), partial(_by_name, forward, name, keywords)
        source, stretch = self._source(states, interval)
        call = Call(module, block, states, source)
        output = call.run(states)
        if isinstance(made := states_in(output), Tensor):
            self._latest = _Latest(weakref.ref(call), weakref.ref(made), made._version, stretch)
        return output

    def _source(self, states: Tensor, interval: int) -> tuple[Callable[[], Tensor] | None, int]:
        # If the model or a hook did anything between two blocks, the first alone cannot remake the second's input.
        latest = self._latest
        follows = latest is not None and latest.output() is states and latest.version == states._version
        if latest and follows and latest.stretch < interval and (call := latest.call()) is not None:
            return call.output_again, latest.stretch + 1
        return None if self._offloader is None else self._offloader.park(states).take, 1

    def _fills_cache(self, *arguments: Any) -> bool:
        """A second run would add the same keys to it again."""
        fills = any(isinstance(each, Cache) for each in arguments)
        if fills and not self._has_warned:
            self._has_warned = True
            log.warning("gradient_checkpointing saves nothing in a call with a key-value cache (use_cache=True).")
        return fills


def _by_place(forward: Callable[..., Any], more: tuple[Any, ...], keywords: dict[str, Any], states: Tensor) -> Any:
    return forward(states, *more, **keywords)


def _by_name(forward: Callable[..., Any], name: str, keywords: dict[str, Any], states: Tensor) -> Any:
    return forward(**{name: states}, **keywords)


def _check(blocks: list[nn.Module], interval: object, offload: object) -> None:
    if interval != "sqrt" and (type(interval) is not int or interval < 1):
        raise SettingError(f'recomputing: interval must be a whole number of at least 1, or "sqrt", not {interval!r}.')
    if not isinstance(offload, bool):
        raise SettingError(f"recomputing: offload must be True or False, not {offload!r}.")
    if (interval != 1 or offload) and any(block.gradient_checkpointing for block in blocks):
        raise SettingError(
            "transformers' own gradient checkpointing is on, and keeps every block's input on the device. For an "
            f"interval or offloading, call {checkpointing_off()}."
        )
    if interval != 1 and any(hasattr(block, "unshard") for block in blocks):
        raise SettingError(
            "recomputing: interval must be 1, as FSDP gathers one block at a time for the backward pass."
        )
    for device in {weight.device for block in blocks for weight in block.parameters()} if offload else ():
        offloading.copier_for(device)


@contextmanager
def recomputing(model: nn.Module, interval: int | str = 1, *, offload: bool = False) -> Iterator[None]:
    """Within it, a forward pass keeps only the input of every `interval`-th block. No gradient changes.

    Args:
        model: A transformers model, wrapped or not. Call it with `use_cache=False`.
        interval: A number of blocks, or "sqrt" for the root of their number.
        offload: Whether those inputs wait in the host's memory. The model must be on a GPU.
    """
    blocks = blocks_in(model, "gradient_checkpointing")
    _check(blocks, interval, offload)
    # An image encoder has a depth of its own.
    depths, run = Counter(map(type, blocks)), _Recomputer(offload).run
    every = {kind: round(math.sqrt(depth)) if interval == "sqrt" else int(interval) for kind, depth in depths.items()}
    with forwarding({block: partial(run, block, block.forward, every[type(block)]) for block in blocks}):
        yield
