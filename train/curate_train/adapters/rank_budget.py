"""AdaLoRA's schedule: which ranks are important, how many may stay at each step, and the orthogonal penalty.

Its state is in buffers, which checkpoints hold.
"""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from curate.errors import SettingError
from curate_train.adapters.companion import Companion

if TYPE_CHECKING:
    from curate_train.adapters.adalora import AdaLoraConfig, AdaLoraLayer


class RankBudget(Companion):
    # Moving averages for every entry of every layer's A, B and e, end to end.
    sensitivity: Tensor
    uncertainty: Tensor
    kept: Tensor
    is_fixed: Tensor

    def __init__(self, layers: list["AdaLoraLayer"], config: "AdaLoraConfig") -> None:
        super().__init__()
        self._adapters, self._config = layers, config
        size = sum(weight.numel() for weight in self._weights())
        self.register_buffer("sensitivity", torch.zeros(size))
        self.register_buffer("uncertainty", torch.zeros(size))
        self.register_buffer("kept", torch.ones(len(layers), config.init_r, dtype=torch.bool))
        self.register_buffer("is_fixed", torch.tensor(False))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The averages follow the model to a device, and stay in FP32."""
        averages = self.sensitivity, self.uncertainty
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.sensitivity, self.uncertainty = (each.to(self.kept.device) for each in averages)
        return self

    def _weights(self) -> list[Tensor]:
        return [weight for layer in self._adapters for weight in (layer.lora_A, layer.lora_B, layer.lora_E)]

    def before_run(self, total_steps: int) -> None:
        if total_steps < (end := self._config._pruning_span()[1]) and not self.is_fixed:
            logging.getLogger("curate").warning(
                f"The run ends after {total_steps} steps, and AdaLoRA reaches target_r only at step {end}. Set its "
                f"total_steps to {total_steps}."
            )

    def penalty(self) -> Tensor | None:
        """coefficient · the mean of ‖A Aᵀ − I‖ and ‖Bᵀ B − I‖ over the layers, in Frobenius' norm."""
        if not self._config.orthogonal_reg_coeff:
            return None
        grams = torch.stack([part @ part.T for layer in self._adapters for part in (layer.lora_A, layer.lora_B.T)])
        distances: Tensor = torch.linalg.matrix_norm(grams - torch.eye(grams.shape[1], device=grams.device))
        return self._config.orthogonal_reg_coeff * distances.mean()

    @torch.no_grad()
    def after_update(self, step: int) -> None:
        if not self.is_fixed:
            start, end = self._config._pruning_span()
            if step < end or step == 1:
                self._observe()
            if step < end and (step <= start or step % self._config.delta_t):
                # Until the next pruning, a rank that was pruned may grow back.
                return
            self._choose(min(1.0, (step - start) / (end - start)))
            self.is_fixed.fill_(step >= end)
        for layer, kept in zip(self._adapters, self.kept, strict=True):
            layer.lora_E.masked_fill_(~kept, 0)

    def _observe(self) -> None:
        if all(each.grad is None for each in self._weights()):
            raise SettingError("AdaLoRA finds no gradients to rank by. Call after_update before zero_grad.")
        products = [torch.zeros_like(each) if each.grad is None else each * each.grad for each in self._weights()]
        now = torch.cat([product.flatten() for product in products]).float().abs_()
        self.sensitivity.lerp_(now, 1 - self._config.beta_k)
        self.uncertainty.lerp_(now.sub_(self.sensitivity).abs_(), 1 - self._config.beta_uncertainty)

    def _choose(self, progress: float) -> None:
        """Keep the ranks with the highest scores, in whichever layers. Their number falls as a cubic."""
        first, last = self.kept.numel(), self._config.target_r * len(self.kept)
        budget = int((first - last) * (1 - progress) ** 3 + last)
        weights = self._weights()
        flat = (self.sensitivity * self.uncertainty).split([weight.numel() for weight in weights])
        parts = [part.view(weight.shape) for part, weight in zip(flat, weights, strict=True)]
        scores = [a.mean(1) + b.mean(0) + e for a, b, e in zip(parts[::3], parts[1::3], parts[2::3], strict=True)]
        best = torch.cat(scores).argsort(descending=True, stable=True)[:budget]
        self.kept.fill_(False).view(-1)[best] = True
