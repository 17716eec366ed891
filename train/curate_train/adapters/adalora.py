"""AdaLoRA (Zhang et al., 2023): y = W x + (alpha / init_r) · B diag(e) A x, with e pruned to a budget."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from curate.settings import check_number, check_order, check_positive, refuse
from curate_train.adapters.companion import Companion
from curate_train.adapters.config import PeftConfig, PeftType, Saved, check_dropout, take
from curate_train.adapters.layer import Adapter, shape_of
from curate_train.adapters.lora import LoraConfig
from curate_train.adapters.low_rank import LowRank
from curate_train.adapters.rank_budget import RankBudget
from curate_train.adapters.saving import PREFIX

_START_DEVIATION = 0.02
_PEFT_NAMES = {
    **{name: name for name in ("init_r", "target_r", "lora_alpha", "lora_dropout")},
    "total_step": "total_steps",
    "tinit": "warmup_steps",
    "tfinal": "final_steps",
    "deltaT": "delta_t",
    "beta1": "beta_k",
    "beta2": "beta_uncertainty",
    "orth_reg_weight": "orthogonal_reg_coeff",
}


@dataclass(frozen=True, kw_only=True)
class AdaLoraConfig(PeftConfig):
    """Low-rank adapters whose ranks go to the layers that need them.

    Args:
        total_steps: The optimizer steps that the schedule spans, which should be those of the run.
        init_r: The rank with which each layer starts.
        target_r: The mean rank at the end.
        warmup_steps: Steps before the pruning begins. By default, a tenth of total_steps.
        final_steps: Steps at the end, in which the ranks are fixed. By default, a fifth of total_steps.
        delta_t: Steps between prunings.
        beta_k: The decay of the moving average of each weight's sensitivity.
        beta_uncertainty: The decay of the moving average of its distance from that.
        orthogonal_reg_coeff: The weight of the penalty that keeps A and B orthogonal.
        lora_alpha: The adapter's output is scaled by lora_alpha / init_r.
        lora_dropout: The share of the adapter's inputs that is dropped in training.
    """

    peft_type = PeftType.ADALORA

    total_steps: int
    init_r: int = 12
    target_r: int = 4
    warmup_steps: int | None = None
    final_steps: int | None = None
    delta_t: int = 10
    beta_k: float = 0.85
    beta_uncertainty: float = 0.85
    orthogonal_reg_coeff: float = 0.1
    lora_alpha: float = 8
    lora_dropout: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "total_steps", "init_r", "target_r", "delta_t", low=1, whole=True)
        check_order(self, "target_r", "init_r")
        check_number(self, "warmup_steps", "final_steps", whole=True, optional=True)
        check_number(self, "orthogonal_reg_coeff")
        check_positive(self, "lora_alpha", "beta_k", "beta_uncertainty")
        for name in ("beta_k", "beta_uncertainty"):
            if getattr(self, name) >= 1:
                refuse(self, name, "below 1")
        check_dropout(self, "lora_dropout")
        start, end = self._pruning_span()
        if start >= end:
            refuse(self, "total_steps", f"more than warmup_steps and final_steps ({start + self.total_steps - end})")

    def _pruning_span(self) -> tuple[int, int]:
        """The last step with all ranks, and the step at which the ranks are fixed."""
        warmup = self.total_steps // 10 if self.warmup_steps is None else self.warmup_steps
        return warmup, self.total_steps - (self.total_steps // 5 if self.final_steps is None else self.final_steps)

    def _adapter_for(self, layer: nn.Module, generator: torch.Generator) -> Adapter:
        return AdaLoraLayer(*shape_of(layer), self, generator)

    def _companion_for(self, model: nn.Module, adapters: Mapping[str, Adapter]) -> Companion:
        return RankBudget([cast(AdaLoraLayer, each) for each in adapters.values()], self)

    def _to_peft(self) -> dict[str, Any]:
        return LoraConfig(lora_dropout=self.lora_dropout)._to_peft()

    def _finish_export(self, saved: Saved, model: Any, name: str, folder: Path) -> None:
        """As plain LoRA with the ranks that are left. Every scale is 1, also for a reader that knows no patterns."""
        layers, ranks = model._adapters(name), {}
        is_new = not any(layer.lora_E.any() for layer in layers.values())
        for path, layer in layers.items():
            down, up, left = (saved.tensors.pop(f"{PREFIX}{path}.lora_{part}") for part in "ABE")
            if (kept := (left[:, 0] != 0) | is_new).any():
                saved.tensors[f"{PREFIX}{path}.lora_A.weight"] = down[kept]
                saved.tensors[f"{PREFIX}{path}.lora_B.weight"] = (up * left.T * layer.scale)[:, kept]
                ranks[path] = int(kept.sum())
        if len(ranks) < len(layers):
            saved.options["target_modules"] = list(ranks)
        highest = max(ranks.values())
        lower = {path: rank for path, rank in ranks.items() if rank < highest}
        saved.options |= {"r": highest, "lora_alpha": highest, "rank_pattern": lower, "alpha_pattern": lower}
        saved.notes["method"] = str(PeftType.LORA)

    @classmethod
    def _from_saved(cls, saved: Saved, options: dict[str, Any], model: nn.Module, **common: Any) -> PeftConfig:
        """peft saves only the ranks that are left. The others come back as zeros."""
        is_pruned = options.pop("rank_pattern", None)
        config, saved.tensors = cls._from_peft(options, **common), dict(saved.tensors)
        for key, tensor in saved.tensors.items():
            if is_pruned and key.endswith((".lora_A", ".lora_E")):
                saved.tensors[key] = pad(tensor, (0, 0, 0, max(0, config.init_r - tensor.shape[0])))
            elif is_pruned and key.endswith(".lora_B"):
                saved.tensors[key] = pad(tensor, (0, max(0, config.init_r - tensor.shape[1])))
        return config

    @classmethod
    def _from_peft(cls, options: dict[str, Any], **common: Any) -> Self:
        for without_effect in ("r", "init_lora_weights"):
            options.pop(without_effect, None)
        if options.get("bias") == "none":
            del options["bias"]
        own = take(options, _PEFT_NAMES)
        # Older versions of peft let the schedule be left out.
        own["total_steps"] = own.get("total_steps") or own.get("warmup_steps", 0) + own.get("final_steps", 0) + 1
        return cls(**own, **common)


class AdaLoraLayer(LowRank):
    def __init__(self, outputs: int, inputs: int, config: AdaLoraConfig, generator: torch.Generator) -> None:
        super().__init__()
        self.lora_A = nn.Parameter(torch.randn(config.init_r, inputs, generator=generator) * _START_DEVIATION)
        self.lora_B = nn.Parameter(torch.randn(outputs, config.init_r, generator=generator) * _START_DEVIATION)
        self.lora_E = nn.Parameter(torch.zeros(config.init_r))
        self.scale, self.dropout = config.lora_alpha / config.init_r, config.lora_dropout

    def _factors(self) -> tuple[Tensor, Tensor, float]:
        return self.lora_A * self.lora_E[:, None], self.lora_B, self.scale

    def _stored(self) -> dict[str, Tensor]:
        return {"lora_A": self.lora_A, "lora_B": self.lora_B, "lora_E": self.lora_E[:, None]}
