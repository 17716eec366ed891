"""Dynamic loss scaling for FP16.

torch's GradScaler unscales an optimizer's gradients on one rank. The loop sums them over passes and ranks first.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from curate.errors import InputError, SettingError
from curate.settings import check_number, check_positive, refuse
from curate_train.loop import ranks
from curate_train.parallel.shards import local

FORMAT_VERSION = 1
# Beyond this the scaled loss itself would overflow, in a run whose gradients are all zero.
_HIGHEST = 2.0**64


class LossScaler:
    """Dynamic loss scaling, which keeps FP16 gradients from underflowing. `current_scale` is the present factor.

    Args:
        initial_scale: What the loss is first multiplied by.
        scale_window: Steps without an overflow after which the scale rises.
        scale_factor: By what it rises, and falls after an overflow.
    """

    def __init__(self, initial_scale: float = 65536.0, scale_window: int = 2000, scale_factor: float = 2.0) -> None:
        self.initial_scale, self.scale_window, self.scale_factor = initial_scale, scale_window, scale_factor
        check_positive(self, "initial_scale", "scale_factor")
        check_number(self, "scale_window", low=1, whole=True)
        if scale_factor <= 1:
            refuse(self, "scale_factor", "above 1")
        self.current_scale, self._good_steps = float(initial_scale), 0
        self._unscaled: set[Tensor] = set()

    def scale(self, loss: Tensor) -> Tensor:
        """The loss times the scale, in FP32, for the backward pass."""
        return loss.float() * self.current_scale

    def unscale_and_check(self, parameters: Iterable[Tensor]) -> bool:
        """Divide the parameters' gradients in place. False, on every rank, if any rank has one that is not finite."""
        if not isinstance(parameters, Iterable):
            raise SettingError(f"unscale_and_check takes model.parameters(), not {type(parameters).__name__}.")
        # A tied weight may be listed twice.
        found = {weight: local(weight.grad) for weight in parameters if weight.grad is not None}
        if not self._unscaled.isdisjoint(found):
            raise SettingError(
                "These gradients were unscaled already. Call unscale_and_check once for each optimizer step, after its "
                "last backward pass, and then update."
            )
        gradients = [each._values() if each.is_sparse else each for each in found.values()]
        if not gradients:
            raise SettingError("LossScaler found no gradient. Give it model.parameters(), after the backward pass.")
        if any(each.dtype == torch.float16 for each in gradients):
            raise SettingError("Unscaled gradients would underflow in FP16. Hold what trains in FP32.")
        self._unscaled.update(found)
        torch._foreach_div_(gradients, self.current_scale)
        return all(ranks.everyone(bool(torch.stack([each.isfinite().all() for each in gradients]).all())))

    def update(self, valid: bool) -> None:
        """End a step. `valid` is what `unscale_and_check` gave."""
        self._unscaled.clear()
        self._good_steps = self._good_steps + 1 if valid else 0
        if not valid:
            self.current_scale /= self.scale_factor
        elif self._good_steps >= self.scale_window:
            self.current_scale, self._good_steps = min(self.current_scale * self.scale_factor, _HIGHEST), 0

    def state_dict(self) -> dict[str, Any]:
        """The scale and the steps since it changed, as plain JSON."""
        return {"format_version": FORMAT_VERSION, "scale": self.current_scale, "good_steps": self._good_steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` gave."""
        if not isinstance(state, Mapping):
            raise SettingError(f"LossScaler takes what its state_dict() gave, not a {type(state).__name__}.")
        if state.get("format_version", 1) > FORMAT_VERSION:
            raise InputError("This loss scale was written by a newer version of curate. Upgrade to continue from it.")
        if not state.keys() >= {"scale", "good_steps"}:
            raise SettingError(f"This is not the state of a LossScaler: {state!r:.200}. Pass what state_dict() gave.")
        self.current_scale, self._good_steps = state["scale"], state["good_steps"]
