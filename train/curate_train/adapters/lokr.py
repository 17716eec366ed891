"""LoKr (Yeh et al., 2023): the weight changes by (alpha / r) · W₁ ⊗ W₂, where each may be a product of rank r.

With the input folded into a matrix X, (W₁ ⊗ W₂) x is W₁ X W₂ᵀ, so the change is formed only to merge it.
"""

from dataclasses import dataclass
from math import isqrt
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from curate.settings import check_flags, check_number, check_positive
from curate_train.adapters.config import PeftConfig, PeftType, Saved, take
from curate_train.adapters.layer import Adapter, shape_of
from curate_train.adapters.low_rank import uniform


@dataclass(frozen=True, kw_only=True)
class LokrConfig(PeftConfig):
    """The Kronecker product of two small matrices.

    Args:
        r: The rank of the second matrix. One whose sides are at most 2 r is kept whole.
        alpha: The adapter's output is scaled by alpha / r.
        decompose_factor: The side of the first matrix, or the nearest below it that divides the layer's. By default,
            near the square root of the layer's side.
        decompose_both: Whether the first matrix has the rank r too.
    """

    peft_type = PeftType.LOKR

    r: int = 8
    alpha: float = 8
    decompose_factor: int | None = None
    decompose_both: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "r", low=1, whole=True)
        check_positive(self, "alpha")
        check_number(self, "decompose_factor", low=1, whole=True, optional=True)
        check_flags(self, "decompose_both")

    def _split(self, size: int) -> tuple[int, int]:
        first = self.decompose_factor
        if first is None or size % first:
            first = next(side for side in range(min(first or size, isqrt(size)), 0, -1) if size % side == 0)
        return first, size // first

    def _adapter_for(self, layer: nn.Module, generator: torch.Generator) -> Adapter:
        def parts(name: str, rows: int, columns: int, may_factor: bool) -> dict[str, Tensor]:
            if may_factor and 2 * self.r < max(rows, columns):
                return {f"{name}_a": uniform(rows, self.r, generator), f"{name}_b": uniform(self.r, columns, generator)}
            return {name: uniform(rows, columns, generator)}

        rows, columns = map(self._split, shape_of(layer))
        first = parts("lokr_w1", rows[0], columns[0], self.decompose_both)
        next(iter(first.values())).zero_()
        return LokrLayer(first | parts("lokr_w2", rows[1], columns[1], True), self.alpha / self.r)

    def _finish_export(self, saved: Saved, model: Any, name: str, folder: Path) -> None:
        del saved.options["fan_in_fan_out"]

    def _to_peft(self) -> dict[str, Any]:
        split = {"decompose_factor": self.decompose_factor or -1, "decompose_both": self.decompose_both}
        return {"peft_type": "LOKR", "r": self.r, "alpha": self.alpha, **split}

    @classmethod
    def _from_peft(cls, options: dict[str, Any], **common: Any) -> Self:
        for without_effect in ("init_weights", "use_effective_conv2d", "rank_dropout_scale"):
            options.pop(without_effect, None)
        factor = options.pop("decompose_factor", -1)
        own = take(options, {name: name for name in ("r", "alpha", "decompose_both")})
        return cls(**own, decompose_factor=None if factor == -1 else factor, **common)


class LokrLayer(Adapter):
    def __init__(self, parts: dict[str, Tensor], scale: float) -> None:
        super().__init__()
        for name, part in parts.items():
            self.register_parameter(name, nn.Parameter(part))
        self.scale = scale

    def _whole(self, name: str) -> Tensor:
        parts = self._stored()
        return parts[name] if name in parts else parts[f"{name}_a"] @ parts[f"{name}_b"]

    def forward(self, base: nn.Module, x: Tensor) -> Tensor:
        output: Tensor = base(x)
        parts, dtype = self._stored(), output.dtype
        first = (self._whole("lokr_w1") * self.scale).to(dtype)
        inner = parts["lokr_w2" if "lokr_w2" in parts else "lokr_w2_b"].to(dtype)
        folded = x.to(dtype).reshape(-1, first.shape[1], inner.shape[1])
        # Each product is one tall matrix times a small one. A batch of tiny products would be far slower.
        change = linear(linear(folded, inner).mT.contiguous(), first).mT.contiguous()
        if "lokr_w2_a" in parts:
            change = linear(change, parts["lokr_w2_a"].to(dtype))
        return output + change.view(output.shape)

    def _merged(self, weight: Tensor) -> Tensor:
        return weight + torch.kron(self._whole("lokr_w1") * self.scale, self._whole("lokr_w2"))

    def _stored(self) -> dict[str, Tensor]:
        return dict(self.named_parameters())
