"""DyLoRA (Valipour et al., 2023): LoRA that trains only its first b ranks, scaled by alpha / b, for a random b.

A trainer draws one b for each optimizer step, so that the update does not depend on how the step is cut.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from curate.errors import SettingError
from curate.settings import check_number, check_order, check_positive
from curate_train.adapters.companion import Companion
from curate_train.adapters.config import PeftConfig, PeftType, Saved, check_dropout, take
from curate_train.adapters.layer import Adapter, shape_of
from curate_train.adapters.lora import LoraConfig
from curate_train.adapters.low_rank import LowRank, uniform


@dataclass(frozen=True, kw_only=True)
class DyLoraConfig(PeftConfig):
    """One low-rank adapter that serves at any rank in a range.

    Args:
        min_r: The lowest rank.
        max_r: The highest, at which it serves until set_serving_rank chooses another.
        lora_alpha: At the rank b, the adapter's output is scaled by lora_alpha / b.
        lora_dropout: The share of the adapter's inputs that is dropped in training.
    """

    peft_type = PeftType.DYLORA

    min_r: int = 1
    max_r: int = 16
    lora_alpha: float = 16
    lora_dropout: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "min_r", "max_r", low=1, whole=True)
        check_order(self, "min_r", "max_r")
        check_positive(self, "lora_alpha")
        check_dropout(self, "lora_dropout")

    def _adapter_for(self, layer: nn.Module, generator: torch.Generator) -> Adapter:
        outputs, inputs = shape_of(layer)
        return DyLoraLayer(uniform(self.max_r, inputs, generator), torch.zeros(outputs, self.max_r), self)

    def _companion_for(self, model: nn.Module, adapters: Mapping[str, Adapter]) -> Companion:
        choice = RankChoice(self)
        for adapter in adapters.values():
            cast(DyLoraLayer, adapter)._refer_to("choice", choice)
        return choice

    def _finish_export(self, saved: Saved, model: Any, name: str, folder: Path) -> None:
        saved.options["r"] = rank = model._companion(name).serving
        saved.notes["settings"] = {"min_r": self.min_r}
        for key, tensor in saved.tensors.items():
            if key.endswith((".lora_A.weight", ".lora_B.weight")):
                saved.tensors[key] = tensor[:rank] if key.endswith("A.weight") else tensor[:, :rank]

    def _to_peft(self) -> dict[str, Any]:
        return LoraConfig(r=self.max_r, lora_alpha=self.lora_alpha, lora_dropout=self.lora_dropout)._to_peft()

    @classmethod
    def _from_peft(cls, options: dict[str, Any], **common: Any) -> Self:
        for name, usual in (("bias", "none"), ("init_lora_weights", True)):
            if options.get(name) == usual:
                del options[name]
        return cls(
            **take(options, {"r": "max_r", "lora_alpha": "lora_alpha", "lora_dropout": "lora_dropout"}), **common
        )


class RankChoice(Companion):
    """The rank that all layers use at present."""

    def __init__(self, config: DyLoraConfig) -> None:
        super().__init__()
        self.serving, self._config = config.max_r, config
        self._of_step: int | None = None
        self._of_call: int | None = None
        self._in_training_call = False

    def serve_at(self, rank: int) -> None:
        low, high = self._config.min_r, self._config.max_r
        if type(rank) is not int or not low <= rank <= high:
            raise SettingError(f"The serving rank must be a whole number from {low} to {high}, not {rank!r}.")
        self.serving = rank

    def drawn(self) -> int | None:
        trains = self._in_training_call or (self.training and torch.is_grad_enabled())
        return self._of_step or (self._of_call if trains else None)

    def _draw(self, generator: torch.Generator | None = None) -> int:
        return int(torch.randint(self._config.min_r, self._config.max_r + 1, (), generator=generator))

    def before_step(self, step: int) -> None:
        self._of_step = self._draw(self._config._generator_for(f"step {step}"))

    def after_step(self) -> None:
        self._of_step = None

    def before_call(self) -> None:
        """In a loop that calls no hooks, each forward pass in training mode draws its own."""
        # Reentrant checkpointing turns gradients off within the call.
        self._in_training_call = self.training and torch.is_grad_enabled()
        if self._of_step is None and self._in_training_call:
            self._of_call = self._draw()

    def after_call(self) -> None:
        self._in_training_call = False


def refuse_drawn_ranks(model: nn.Module, trainer: str) -> None:
    if isinstance(getattr(model, "_active_companion", None), RankChoice):
        raise SettingError(
            f"{trainer} compares the policy with an earlier state of it, and DyLoRA makes it another at each step. Use "
            "LoraConfig."
        )


class DyLoraLayer(LowRank):
    choice: RankChoice

    def __init__(self, down: Tensor, up: Tensor, config: DyLoraConfig) -> None:
        super().__init__()
        self.lora_A, self.lora_B = nn.Parameter(down), nn.Parameter(up)
        self.alpha, self.dropout = config.lora_alpha, config.lora_dropout

    def _factors(self) -> tuple[Tensor, Tensor, float]:
        if (rank := self.choice.drawn()) is None:
            rank = self.choice.serving
            return self.lora_A[:rank], self.lora_B[:, :rank], self.alpha / rank
        # Zeros instead of a cut: on a CPU, each new shape of a BF16 product compiles code.
        is_used = torch.arange(len(self.lora_A), device=self.lora_A.device) < rank
        return self.lora_A, self.lora_B * is_used, self.alpha / rank

    def _stored(self) -> dict[str, Tensor]:
        return {"lora_A.weight": self.lora_A, "lora_B.weight": self.lora_B}
