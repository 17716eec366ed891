"""LoRA (Hu et al., 2021): y = W x + (alpha / r) · B A dropout(x), where B starts at zero."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear

import curate_train
from curate.settings import check_enum, check_number, check_positive, refuse
from curate_train.adapters.config import BiasMode, PeftConfig, PeftType, take
from curate_train.adapters.files import CONFIG_NAMES
from curate_train.adapters.layer import Adapter, is_frozen_and_plain, matrix, shape_of
from curate_train.adapters.targets import plain_modules
from curate_train.fused.projections import Projection, project


class InitLoraWeights(StrEnum):
    KAIMING = "kaiming"
    GAUSSIAN = "gaussian"
    LOFTQ = "loftq"


@dataclass(frozen=True, kw_only=True)
class LoraConfig(PeftConfig):
    """Low-rank adaptation.

    Args:
        r: The rank.
        lora_alpha: The adapter's output is scaled by lora_alpha / r.
        lora_dropout: The share of the adapter's inputs that is dropped in training.
        bias_mode: Which of the model's biases train too: none, all, or those of the targeted layers.
        init_lora_weights: How A starts: uniform within 1 / sqrt(inputs), or normal with deviation 1 / r.
            loftq makes these settings a LoftQConfig, which quantises the base model.
    """

    peft_type = PeftType.LORA

    r: int = 8
    lora_alpha: float = 8
    lora_dropout: float = 0.0
    bias_mode: BiasMode | str = BiasMode.NONE
    init_lora_weights: InitLoraWeights | str = InitLoraWeights.KAIMING

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "r", low=1, whole=True)
        check_positive(self, "lora_alpha")
        check_number(self, "lora_dropout")
        if self.lora_dropout >= 1:
            refuse(self, "lora_dropout", "below 1")
        check_enum(self, "bias_mode", BiasMode)
        check_enum(self, "init_lora_weights", InitLoraWeights)

    def resolved(self) -> PeftConfig:
        if self.init_lora_weights != InitLoraWeights.LOFTQ or self.peft_type == PeftType.LOFTQ:
            return self
        if self.peft_type not in (PeftType.LORA, PeftType.QLORA):
            refuse(self, "init_lora_weights", '"kaiming" or "gaussian" for this method')
        kind: type[LoraConfig] = getattr(curate_train, CONFIG_NAMES[PeftType.LOFTQ])
        return kind(**{name: value for name, value in vars(self).items() if name != "init_lora_weights"})

    def adapter_for(self, layer: nn.Module, generator: torch.Generator) -> Adapter:
        outputs, inputs = shape_of(layer)
        down = torch.empty(self.r, inputs)
        if self.init_lora_weights == InitLoraWeights.GAUSSIAN:
            down.normal_(std=1 / self.r, generator=generator)
        else:
            down.uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
        return LoraLayer(down, torch.zeros(outputs, self.r), self.lora_alpha, self.lora_dropout)

    def trained_biases(self, model: nn.Module, paths: Sequence[str]) -> list[str]:
        if self.bias_mode == BiasMode.NONE:
            return []
        biased = [path for path, module in plain_modules(model) if module._parameters.get("bias") is not None]
        if not (chosen := [path for path in biased if self.bias_mode == BiasMode.ALL or path in paths]):
            refuse(self, "bias_mode", '"none" where the layers have no biases')
        return chosen

    def to_peft(self) -> dict[str, Any]:
        whole = float(self.lora_alpha).is_integer()
        return {
            "peft_type": "LORA",
            "r": self.r,
            "lora_alpha": int(self.lora_alpha) if whole else self.lora_alpha,
            "lora_dropout": self.lora_dropout,
            "bias": str(self.bias_mode),
            "init_lora_weights": "gaussian" if self.init_lora_weights == InitLoraWeights.GAUSSIAN else True,
        }

    @classmethod
    def from_peft(cls, options: dict[str, Any], **common: Any) -> Self:
        own = take(options, {"r": "r", "lora_alpha": "lora_alpha", "lora_dropout": "lora_dropout", "bias": "bias_mode"})
        # Any other start also changed the base weights, so it stays behind and is refused.
        if options.get("init_lora_weights") in (True, False, "gaussian"):
            gaussian = options.pop("init_lora_weights") == "gaussian"
            own["init_lora_weights"] = InitLoraWeights.GAUSSIAN if gaussian else InitLoraWeights.KAIMING
        return cls(**own, **common)


class LoraLayer(Adapter):
    def __init__(self, down: Tensor, up: Tensor, alpha: float, dropout: float) -> None:
        super().__init__()
        self.lora_A, self.lora_B = nn.Parameter(down), nn.Parameter(up)
        self.r, self.alpha, self.dropout = len(down), alpha, dropout

    @property
    def scale(self) -> float:
        return self.alpha / self.r

    def projection(self, base: Any) -> Projection | None:
        if (self.training and self.dropout) or not is_frozen_and_plain(base):
            return None
        return Projection(partial(matrix, base), base.bias, self.lora_A, self.lora_B, self.scale)

    def forward(self, base: nn.Module, x: Tensor) -> Tensor:
        if (projection := self.projection(base)) is not None:
            return project(x, [projection])[0]
        output: Tensor = base(x)
        image = linear(dropout(x, self.dropout, self.training).to(output.dtype), self.lora_A.to(output.dtype))
        return output + linear(image, (self.lora_B * self.scale).to(output.dtype))

    def merged(self, weight: Tensor) -> Tensor:
        return torch.addmm(weight, self.lora_B.float(), self.lora_A.float(), alpha=self.scale)

    def stored(self) -> dict[str, Tensor]:
        return {"lora_A.weight": self.lora_A, "lora_B.weight": self.lora_B}

    def extra_repr(self) -> str:
        return f"r={self.r}, alpha={self.alpha}, dropout={self.dropout}"
