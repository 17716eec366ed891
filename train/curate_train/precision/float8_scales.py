"""Delayed scaling: a tensor's scale comes from the largest magnitudes of earlier steps.

All of it stays on the device, so no layer waits for the host.
"""

import math
from typing import Any, cast

import torch
from torch import Tensor, distributed, nn

from curate.errors import InputError, SettingError
from curate_train.loop import ranks
from curate_train.loop.hooks import StepHooks
from curate_train.precision.float8_config import FP8Format, check_scaling

FORMAT_VERSION = 1


def scale_for(max_value: Tensor | float, known: Tensor, own: Tensor) -> Tensor:
    """From the magnitude that is `known`, or where that is zero from the tensor's `own`."""
    # With this floor, the product of two inverse scales does not underflow in FP32.
    return max_value / torch.where(known > 0, known, own).clamp(min=1e-12)


class Magnitudes(nn.Module):
    """One layer's, forward and then backward: those of the last steps, newest first, and of the step under way."""

    history: Tensor
    seen: Tensor

    def __init__(self, window: int) -> None:
        super().__init__()
        self.register_buffer("history", torch.zeros(2, window, dtype=torch.float32))
        self.register_buffer("seen", torch.zeros(2, dtype=torch.float32), persistent=False)

    def largest(self) -> Tensor:
        return self.history.amax(1).float()


class FP8ScaleManager(nn.Module):
    """For each name, the largest magnitudes of the last steps. A tensor times its scale fits the format.

    The arguments are those of `FP8TrainingConfig`.
    """

    format_version: Tensor

    def __init__(
        self,
        rolling_window_size: int = 16,
        *,
        forward_format: FP8Format | str = FP8Format.E4M3,
        backward_format: FP8Format | str = FP8Format.E5M2,
        forward_max_value: float = 448.0,
        backward_max_value: float = 57344.0,
    ) -> None:
        super().__init__()
        self.rolling_window_size = rolling_window_size
        self.forward_format, self.backward_format = forward_format, backward_format
        self.forward_max_value, self.backward_max_value = forward_max_value, backward_max_value
        check_scaling(self)
        self.register_buffer("format_version", torch.tensor(FORMAT_VERSION))

    @property
    def names(self) -> list[str]:
        """The layers that have a window."""
        return [key.removeprefix("/").replace("/", ".") for key in self._modules]

    def get_forward_scale(self, name: str, activation: Tensor) -> Tensor:
        """forward_max_value over the window's largest magnitude, or with no history over the activation's own."""
        return self._scale(name, activation, self.forward_max_value, backward=False)

    def get_backward_scale(self, name: str, gradient: Tensor) -> Tensor:
        """backward_max_value over the window's largest gradient, or with no history over this one's."""
        return self._scale(name, gradient, self.backward_max_value, backward=True)

    def _scale(self, name: str, tensor: Tensor, max_value: float, backward: bool) -> Tensor:
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or not tensor.numel():
            raise SettingError(f"A scale is for a tensor of floating-point numbers, not {tensor!r:.60}.")
        own = tensor.detach().abs().amax().float()
        return scale_for(max_value, self._magnitudes(name, tensor.device).largest()[int(backward)], own)

    @torch.no_grad()
    def update(self, name: str, absmax: Tensor | float, *, backward: bool = False) -> None:
        """Add a step's largest activation, or with `backward` its largest gradient. It is dropped if not finite."""
        is_tensor = isinstance(absmax, Tensor)
        if cast(Tensor, absmax).numel() != 1 if is_tensor else not isinstance(absmax, int | float) or absmax < 0:
            raise SettingError(f"absmax must be one magnitude, such as tensor.abs().max(), not {absmax!r:.60}.")
        history = self._magnitudes(name, getattr(absmax, "device", None)).history[int(backward)]
        newest = torch.as_tensor(absmax).to(history).abs().reshape(1)
        history.copy_(torch.where(newest.isfinite(), torch.cat([newest, history[:-1]]), history))

    def _magnitudes(self, name: str, device: torch.device | None = None) -> Magnitudes:
        if not isinstance(name, str) or not name:
            raise SettingError(f"A scale belongs to a layer's name, not to {name!r:.60}.")
        # A module's name has no dots, and the first slash keeps it apart from the attributes.
        if (key := "/" + name.replace(".", "/")) not in self._modules:
            self._modules[key] = Magnitudes(self.rolling_window_size)
        found = cast(Magnitudes, self._modules[key])
        return found if device in (None, found.history.device) else found.to(device)

    @torch.no_grad()
    def step(self) -> None:
        """After an optimizer step, on every rank: add what the backward passes of `float8_layers` saw.

        If any of it is not finite, on any rank, all of it is dropped.
        """
        if not (layers := self._all()):
            return
        # The maximum over ranks may pass over a NaN.
        seen = torch.stack([each.seen for each in layers]).nan_to_num(math.inf, math.inf)
        if ranks.processes() > 1:
            ranks.settle()
            distributed.all_reduce(seen, distributed.ReduceOp.MAX)
        histories = [each.history for each in layers]
        before = torch.stack(histories)
        after = torch.where(seen.isfinite().all(), torch.cat([seen[..., None], before[..., :-1]], 2), before)
        torch._foreach_copy_(histories, list(after))
        self.discard()

    def discard(self) -> None:
        """Forget what was seen since the last step, as after one that is skipped."""
        if layers := self._all():
            torch._foreach_zero_([each.seen for each in layers])

    def _all(self) -> list[Magnitudes]:
        return cast(list[Magnitudes], list(self._modules.values()))

    def step_hooks(self) -> StepHooks:
        """Hooks that call `step` and `discard` at the right times. The trainers use these."""
        return _Hooks(self)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """A new manager learns the names from the state."""
        _check_version(state.get(f"{prefix}format_version", FORMAT_VERSION))
        for key in (key for key in state if key.startswith(f"{prefix}/")):
            if (window := state[key].shape[-1]) != self.rolling_window_size:
                raise InputError(f"These scales have rolling_window_size={window}, not {self.rolling_window_size}.")
            self._magnitudes(key.removeprefix(f"{prefix}/").removesuffix(".history"))
        super()._load_from_state_dict(state, prefix, *others)


def _check_version(version: Tensor | int) -> None:
    if int(version) > FORMAT_VERSION:
        raise InputError("These FP8 scales were written by a newer version of curate. Upgrade to continue from them.")


class _Hooks(StepHooks):
    def __init__(self, scales: FP8ScaleManager) -> None:
        self._scales = scales

    def before_run(self, total_steps: int) -> None:
        _check_version(self._scales.format_version)

    def before_step(self, step: int) -> None:
        """What a skipped step saw, or a callback's backward pass."""
        self._scales.discard()

    def after_update(self, step: int) -> None:
        self._scales.step()
