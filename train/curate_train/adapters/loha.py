"""LoHa (Hyeon-Woo et al., 2021): the weight changes by (alpha / r) · (B₁ A₁) ⊙ (B₂ A₂).

That is a product of rank r², whose factors hold the products of each pair of rows, so the change need not be formed.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from curate.settings import check_number, check_positive
from curate_train.adapters.config import PeftConfig, PeftType, Saved, take
from curate_train.adapters.layer import Adapter, shape_of
from curate_train.adapters.low_rank import LowRank, uniform
from curate_train.fused.projections import Projection


@dataclass(frozen=True, kw_only=True)
class LohaConfig(PeftConfig):
    """The elementwise product of two low-rank matrices.

    Args:
        r: The rank of each.
        loha_alpha: The adapter's output is scaled by loha_alpha / r.
    """

    peft_type = PeftType.LOHA

    r: int = 8
    loha_alpha: float = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "r", low=1, whole=True)
        check_positive(self, "loha_alpha")

    def _adapter_for(self, layer: nn.Module, generator: torch.Generator) -> Adapter:
        return LohaLayer(*shape_of(layer), self.r, self.loha_alpha / self.r, generator)

    def _finish_export(self, saved: Saved, model: Any, name: str, folder: Path) -> None:
        del saved.options["fan_in_fan_out"]

    def _to_peft(self) -> dict[str, Any]:
        return {"peft_type": "LOHA", "r": self.r, "alpha": self.loha_alpha}

    @classmethod
    def _from_peft(cls, options: dict[str, Any], **common: Any) -> Self:
        for without_effect in ("init_weights", "use_effective_conv2d"):
            options.pop(without_effect, None)
        return cls(**take(options, {"r": "r", "alpha": "loha_alpha"}), **common)


class LohaLayer(LowRank):
    def __init__(self, outputs: int, inputs: int, r: int, scale: float, generator: torch.Generator) -> None:
        super().__init__()
        self.hada_w1_a = nn.Parameter(uniform(outputs, r, generator))
        self.hada_w1_b = nn.Parameter(uniform(r, inputs, generator))
        self.hada_w2_a = nn.Parameter(uniform(outputs, r, generator))
        self.hada_w2_b = nn.Parameter(torch.zeros(r, inputs))
        self.scale = scale
        # With a high rank, the factors would be larger than the change itself.
        self._is_thin = r * r * (inputs + outputs) <= inputs * outputs

    def _factors(self) -> tuple[Tensor, Tensor, float]:
        down = (self.hada_w1_b[:, None] * self.hada_w2_b[None]).flatten(0, 1)
        up = (self.hada_w1_a[:, :, None] * self.hada_w2_a[:, None]).flatten(1)
        return down, up, self.scale

    def _change(self) -> Tensor:
        return ((self.hada_w1_a * self.scale) @ self.hada_w1_b) * (self.hada_w2_a @ self.hada_w2_b)

    def _fused(self, base: Any) -> Projection | None:
        return super()._fused(base) if self._is_thin else None

    def _addition(self, x: Tensor) -> Tensor:
        return super()._addition(x) if self._is_thin else linear(x, self._change().to(x.dtype))

    def _merged(self, weight: Tensor) -> Tensor:
        return weight + self._change()

    def _stored(self) -> dict[str, Tensor]:
        return dict(self.named_parameters())
