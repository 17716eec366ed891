"""FSDP needs every process in every pass, but ranks differ in their rows, their rollouts and what they have cached.

So before each forward pass, backward pass or other exchange, the processes say what they want. Those that want
something later join in the earlier thing first, with a pass that adds nothing.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, distributed, nn


class _Wish(IntEnum):
    """The lowest is served first."""

    INFER, FORWARD, BACKWARD, EXCHANGE = range(4)


class Lockstep:
    """`root` and `blocks` are FSDP's units, in the order of a forward pass. `model` has them in it.

    `has_gradients` says whether the matrices that train are among those that are sharded.
    """

    def __init__(
        self,
        model: nn.Module,
        root: Any,
        blocks: Sequence[Any],
        autocast: Callable[[], AbstractContextManager[Any]],
        has_gradients: bool,
    ) -> None:
        self._has_gradients = has_gradients
        self._model, self._root, self._blocks, self._autocast = model, root, blocks, autocast
        # On the host, so that no device has to finish its work first.
        self._group = distributed.new_group(backend="gloo")
        self._is_idling = self._awaits_backward = False
        self._idle: list[Tensor] = []
        # FSDP's own choice goes by the passes that a process has seen. A unit that names itself fetches nothing ahead.
        for unit, earlier in zip([root, *blocks], [root, blocks[0], *blocks], strict=False):
            unit.set_modules_to_backward_prefetch([earlier])
        root.register_forward_pre_hook(self._before_forward, prepend=True)

    def close(self) -> None:
        distributed.destroy_process_group(self._group)

    def _before_forward(self, *_: Any) -> None:
        if not self._is_idling:
            self._wait_for(_Wish.FORWARD if torch.is_grad_enabled() else _Wish.INFER)
            self._awaits_backward |= torch.is_grad_enabled()

    def before_backward(self, loss: Tensor) -> Tensor:
        if not self._awaits_backward:  # A penalty on the weights.
            return loss
        self._wait_for(_Wish.BACKWARD)
        return self._with_idle(loss)

    def settle(self) -> None:
        """Afterwards the model's parameters are its shards."""
        self._wait_for(_Wish.EXCHANGE)
        self._idle, self._awaits_backward = [], False
        self._root.reshard()

    def _wait_for(self, wish: _Wish) -> None:
        while True:
            earliest = torch.tensor([int(wish)], device="cpu")
            distributed.all_reduce(earliest, distributed.ReduceOp.MIN, self._group)
            if earliest == wish:
                return
            if earliest == _Wish.INFER:
                self._lend_shards()
            elif earliest == _Wish.FORWARD:
                self._run_idle()
            else:
                with torch.enable_grad():
                    self._with_idle(torch.zeros(())).backward()

    def _lend_shards(self) -> None:
        """Without running the model, as this process may be within a call to it."""
        self._root.unshard()
        for block in self._blocks:
            block.unshard()
            block.reshard()

    def _run_idle(self) -> None:
        def take(_: nn.Module, __: Any, output: Any) -> None:
            self._idle.append(0 * (output if isinstance(output, Tensor) else output[0]).float().sum())

        device = next(self._model.parameters()).device
        self._is_idling = self._awaits_backward = True
        try:
            with (
                torch.random.fork_rng([device] if device.type == "cuda" else []),
                torch.enable_grad(),
                self._autocast(),
                self._blocks[-1].register_forward_hook(take),
            ):
                self._model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=device), use_cache=False)
        finally:
            self._is_idling = False

    def _with_idle(self, loss: Tensor) -> Tensor:
        # The root's gradients travel as one buffer, which must be as long everywhere, whatever this pass used.
        for weight in self._root_weights() if self._has_gradients else ():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        total = sum(self._idle, loss)
        self._idle, self._awaits_backward = [], False
        return total if total.requires_grad else total.requires_grad_()

    def _root_weights(self) -> list[nn.Parameter]:
        within = {weight for block in self._blocks for weight in block.parameters()}
        return [w for w in self._root.parameters() if w.requires_grad and w.ndim > 1 and w not in within]
