"""One call of a block, which can be made again: with the same input, random numbers, autocast, modes and adapters."""

from collections.abc import Callable
from contextvars import copy_context
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, get_device_states, set_device_states

from curate.errors import SettingError
from curate_train.forward.switches import Switches


def states_in(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) and output else output


def _dropped(_: Any) -> Any:
    return None


class Call:
    """`source` gives the values of `states` again. Without one, the tensor itself is kept."""

    def __init__(
        self, module: nn.Module, forward: Callable[[Tensor], Any], states: Tensor, source: Callable[[], Tensor] | None
    ) -> None:
        self._module, self._forward, self._source = module, forward, source
        self._switches: Switches | None = None
        self._held: Tensor | None = None if source else states.detach()
        self._requires_grad, self._kind = states.requires_grad, states.device.type
        # Such as each row's adapter.
        self._context = copy_context()
        self._random = torch.get_rng_state(), *get_device_states(states)
        self._autocast = torch.get_autocast_dtype(self._kind), torch.is_autocast_enabled(self._kind)
        # A compiled block would need a second graph if this differed.
        self._caches = torch.is_autocast_cache_enabled()

    def run(self, states: Tensor) -> Any:
        """The first time. Nothing that the block computes is kept for the backward pass."""
        if self._source is None:
            return checkpoint(self._block, states, use_reentrant=False)
        first, version = [states], states._version
        # The empty tensor tells `checkpoint` whose random numbers to restore.
        output = checkpoint(
            lambda _: self._block(first.pop() if first else self._input(is_last_use=True)),
            states.new_empty(0),
            use_reentrant=False,
        )
        if states._version != version:
            raise SettingError("gradient_checkpointing: this model's blocks overwrite their input. Turn it off.")
        return output

    def _block(self, states: Tensor) -> Any:
        if self._switches is not None:
            with self._switches.restored():
                return self._context.run(self._forward, states)
        output = self._context.run(self._forward, states)
        # Afterwards, so that what a block sets up in its first call is not set up again.
        self._switches = Switches(self._module)
        return output

    def _input(self, is_last_use: bool) -> Tensor:
        states = self._source() if self._held is None and self._source else self._held
        assert states is not None
        if self._source:
            self._held = None if is_last_use else states
        return states.detach().requires_grad_(self._requires_grad)

    def output_again(self) -> Tensor:
        """The input is then held for this block's own backward pass, so one run through a stretch serves all of it."""
        states, (on_host, devices, on_devices) = self._input(is_last_use=False), self._random
        with (
            torch.random.fork_rng(devices, device_type=self._kind if devices else "cuda"),
            torch.autocast(self._kind, *self._autocast, cache_enabled=self._caches),
            # With gradients off, a layer may take another kernel, which rounds differently.
            torch.enable_grad(),
            saved_tensors_hooks(_dropped, _dropped),
        ):
            torch.set_rng_state(on_host)
            if devices:
                set_device_states(devices, on_devices, device_type=self._kind)
            output: Tensor = states_in(self._block(states))
        return output.detach()
