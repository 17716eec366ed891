"""DoRA (Liu et al., 2024): W' = m · V / ‖V‖ for each output, with V = W + (alpha / r) · B A.

As in the paper, no gradient flows through the norm.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.nn.functional import dropout, linear

from curate.settings import check_flags, check_number, refuse
from curate_train.adapters.companion import Companion
from curate_train.adapters.config import PeftConfig, PeftType, Saved
from curate_train.adapters.layer import Adapter, matrix, shape_of
from curate_train.adapters.lora import LoraConfig
from curate_train.adapters.low_rank import LowRank

_LEAST_NORM = 1e-12


@dataclass(frozen=True, kw_only=True)
class DoraConfig(LoraConfig):
    """Low-rank adaptation of each weight's direction, with a learnt magnitude for each output.

    Args:
        use_dora_decomposition: Without it, this is plain LoRA.
        magnitude_lr: The magnitudes' peak learning rate. By default, that of the run.
    """

    peft_type = PeftType.DORA

    use_dora_decomposition: bool = True
    magnitude_lr: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flags(self, "use_dora_decomposition")
        check_number(self, "magnitude_lr", optional=True)
        if self.magnitude_lr is not None and not self.use_dora_decomposition:
            refuse(self, "magnitude_lr", "None without use_dora_decomposition")

    def resolved(self) -> PeftConfig:
        if self.use_dora_decomposition:
            return super().resolved()
        return LoraConfig(**{field.name: getattr(self, field.name) for field in fields(LoraConfig)}).resolved()

    def _adapter_for(self, layer: nn.Module, generator: torch.Generator) -> Adapter:
        down, up = self._start(*shape_of(layer), generator)
        magnitude = vector_norm(matrix(layer).detach(), dim=1, dtype=torch.float32)
        return DoraLayer(down, up, magnitude, self.lora_alpha / self.r, self.lora_dropout)

    def _companion_for(self, model: nn.Module, adapters: Mapping[str, Adapter]) -> Companion | None:
        if self.magnitude_lr is None:
            return None
        return _MagnitudeRate([cast(DoraLayer, each) for each in adapters.values()], self.magnitude_lr)

    def _finish_export(self, saved: Saved, model: Any, name: str, folder: Path) -> None:
        saved.notes["settings"] = {"magnitude_lr": self.magnitude_lr}

    def _to_peft(self) -> dict[str, Any]:
        return super()._to_peft() | {"use_dora": True}

    @classmethod
    def _from_peft(cls, options: dict[str, Any], **common: Any) -> Self:
        options.pop("use_dora", None)
        return super()._from_peft(options, **common)


class DoraLayer(LowRank):
    def __init__(self, down: Tensor, up: Tensor, magnitude: Tensor, scale: float, dropout: float) -> None:
        super().__init__()
        self.lora_A, self.lora_B, self.magnitude = nn.Parameter(down), nn.Parameter(up), nn.Parameter(magnitude)
        self.scale, self.dropout = scale, dropout
        self._base_squares: tuple[object, Tensor | None] = None, None

    def _factors(self) -> tuple[Tensor, Tensor, float]:
        return self.lora_A, self.lora_B, self.scale

    def _projection(self, base: nn.Module) -> None:
        """The magnitudes are no part of that form."""

    def forward(self, base: Any, x: Tensor) -> Tensor:
        # Less one, since BF16 has too few digits for a factor near one.
        gain = self.magnitude / self._norms(base) - 1
        if self.training and self.dropout:
            dropped = dropout(x, self.dropout)
            scaled = base(dropped)
            addition = self._addition(dropped.to(scaled.dtype))
            output, scaled = base(x) + addition, scaled + addition
        else:
            output = scaled = super().forward(base, x)
        output = torch.addcmul(output, scaled, gain.to(output.dtype))
        return output if base.bias is None else output - (gain * base.bias).to(output.dtype)

    @torch.no_grad()
    def _norms(self, base: nn.Module) -> Tensor:
        """‖w + b A‖² = ‖w‖² + b · (2 A w + A Aᵀ b) for each row, so no matrix of the weight's size is made."""
        weight = matrix(base)
        across = linear(weight, self.lora_A.to(weight.dtype)).float()
        with torch.autocast(weight.device.type, enabled=False):
            down, up = self.lora_A.float(), self.lora_B.float() * self.scale
            change = torch.addmm(across, up, down @ down.T, beta=2).mul_(up).sum(1)
        return change.add_(self._squares(base, weight)).clamp_(min=_LEAST_NORM**2).sqrt_()

    def _squares(self, base: nn.Module, weight: Tensor) -> Tensor:
        """‖w‖², which is kept for as long as the base layer has the same frozen weights."""
        if torch.compiler.is_compiling():  # A graph cannot tell whether they are the same.
            return cast(Tensor, vector_norm(weight, dim=1, dtype=torch.float32).square())
        own = [each for name, each in base.named_parameters() if name != "bias"]
        state = [(each.data_ptr(), each.dtype, each.is_inference() or each._version) for each in own]
        known, squares = self._base_squares
        if squares is None or known != state or any(each.requires_grad for each in own):
            squares = vector_norm(weight, dim=1, dtype=torch.float32).square_()
            self._base_squares = state, squares
        return cast(Tensor, squares)

    def _merged(self, weight: Tensor) -> Tensor:
        direction = super()._merged(weight)
        return direction.mul_((self.magnitude / vector_norm(direction, dim=1).clamp_(min=_LEAST_NORM))[:, None])

    def _stored(self) -> dict[str, Tensor]:
        return {"lora_A.weight": self.lora_A, "lora_B.weight": self.lora_B, "lora_magnitude_vector": self.magnitude}


class _MagnitudeRate(Companion):
    def __init__(self, layers: list[DoraLayer], rate: float) -> None:
        super().__init__()
        self._adapters, self._rate = layers, rate

    def learning_rates(self) -> dict[nn.Parameter, float]:
        return {layer.magnitude: self._rate for layer in self._adapters}
