"""Tensors that wait in the host's memory between the forward and the backward pass.

Each leaves the device while the next block runs, and comes back while the one after it is in its backward pass. So the
device holds two at most, and computation waits only if a copy takes longer than a block.
"""

import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from curate.errors import SettingError


class Copy(NamedTuple):
    """Until `wait` is called, `tensor` must not be read, nor its source freed. The host does not block in it."""

    tensor: Tensor
    wait: Callable[[], object]


class Copier(Protocol):
    """Copies run in the order in which they are asked for, each after the computation asked for before it."""

    def to_host(self, tensor: Tensor) -> Copy: ...

    def to_device(self, tensor: Tensor) -> Copy: ...


class _SideStream:
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def to_host(self, tensor: Tensor) -> Copy:
        return self._copy(tensor, torch.empty_like(tensor, device="cpu", pin_memory=True))

    def to_device(self, tensor: Tensor) -> Copy:
        target = torch.empty_like(tensor, device=self._device)
        # If nobody waits for it, its memory must still not be handed out while the copy writes there.
        target.record_stream(self._stream)
        return self._copy(tensor, target)

    def _copy(self, source: Tensor, target: Tensor) -> Copy:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        return Copy(target, partial(self._wait, self._stream.record_event()))

    def _wait(self, event: torch.cuda.Event) -> None:
        torch.cuda.current_stream(self._device).wait_event(event)


@cache
def copier_for(device: torch.device) -> Copier:
    if device.type != "cuda":
        raise SettingError(
            f"Offloading moves activations from a GPU to the host, and this model is on {device.type!r}, so there is "
            "nowhere to move them to. Turn it off, or move the model to a GPU first."
        )
    return _SideStream(device)


class Parked:
    def __init__(self, tensor: Tensor, earlier: Callable[[], "Parked | None"]) -> None:
        self._copier, self._earlier = copier_for(tensor.device), earlier
        self._on_host = self._copier.to_host(tensor)
        self._on_device: Copy | None = Copy(tensor, self._on_host.wait)

    def leave_device(self) -> None:
        if self._on_device is not None:
            self._on_device.wait()
            self._on_device = None

    def _fetch(self) -> Copy:
        if self._on_device is None:
            self._on_device = self._copier.to_device(self._on_host.tensor)
        return self._on_device

    def take(self) -> Tensor:
        """The host's copy stays, for a graph that is used again."""
        tensor = self._fetch().tensor
        self.leave_device()
        if (earlier := self._earlier()) is not None:
            earlier._fetch()
        return tensor


class Offloader:
    """The backward pass goes through everything in reverse, also through several forward passes."""

    def __init__(self) -> None:
        # Weak, as each tensor belongs to its graph alone.
        self._newest: Callable[[], Parked | None] = lambda: None

    def park(self, tensor: Tensor) -> Parked:
        """The newest stays on the device too, as the backward pass begins with it."""
        if (earlier := self._newest()) is not None:
            earlier.leave_device()
        parked = Parked(tensor.detach(), self._newest)
        self._newest = weakref.ref(parked)
        return parked
