"""LoRA (Hu et al., 2021): y = W x + (alpha / r) · B A dropout(x), where B starts at zero."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Self

import torch
from torch import Tensor, nn

import curate_train
from curate.errors import SettingError
from curate.settings import check_enum, check_flags, check_number, check_positive, refuse
from curate_train.adapters.config import BiasMode, PeftConfig, PeftType, Saved, check_dropout, take
from curate_train.adapters.files import CONFIG_NAMES
from curate_train.adapters.layer import Adapter, shape_of
from curate_train.adapters.low_rank import LowRank, uniform
from curate_train.adapters.peft_layers import drop_idle_patterns
from curate_train.adapters.targets import pattern_of, plain_modules

# Written only where they are used, so that older readers load every other folder.
_EXTRAS = ("use_rslora", "rank_pattern", "alpha_pattern")


class InitLoraWeights(StrEnum):
    """How a LoRA adapter starts: with a uniform A, with a normal one, or by LoftQ on a base that is then quantised."""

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
        use_rslora: Whether the scale is lora_alpha / sqrt(r) instead, which suits high ranks.
        rank_pattern: Other ranks for some layers, by a regular expression for the path's end. The first match counts.
        alpha_pattern: Other values of lora_alpha, likewise.
    """

    peft_type = PeftType.LORA

    r: int = 8
    lora_alpha: float = 8
    lora_dropout: float = 0.0
    bias_mode: BiasMode | str = BiasMode.NONE
    init_lora_weights: InitLoraWeights | str = InitLoraWeights.KAIMING
    use_rslora: bool = False
    rank_pattern: Mapping[str, int] = field(default_factory=dict, hash=False)
    alpha_pattern: Mapping[str, float] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "r", low=1, whole=True)
        check_positive(self, "lora_alpha")
        check_dropout(self, "lora_dropout")
        check_enum(self, "bias_mode", BiasMode)
        check_enum(self, "init_lora_weights", InitLoraWeights)
        check_flags(self, "use_rslora")
        self._check_pattern("rank_pattern", (int,), "whole numbers")
        self._check_pattern("alpha_pattern", (int, float), "numbers")

    def _check_pattern(self, name: str, kinds: tuple[type, ...], values: str) -> None:
        given, expected = getattr(self, name), f"a dict from regular expressions to {values} above 0"
        if not isinstance(given, Mapping):
            refuse(self, name, expected)
        for key, value in given.items():
            if not isinstance(key, str) or type(value) not in kinds or not 0 < value < math.inf:
                refuse(self, name, expected)
            try:
                pattern_of(key)
            except re.error as error:
                refuse(self, name, f"{expected} ({error})")
        object.__setattr__(self, name, dict(given))

    def resolved(self) -> PeftConfig:
        if self.init_lora_weights != InitLoraWeights.LOFTQ or self.peft_type == PeftType.LOFTQ:
            return self
        if self.peft_type not in (PeftType.LORA, PeftType.QLORA):
            refuse(self, "init_lora_weights", '"kaiming" or "gaussian" for this method')
        kind: type[LoraConfig] = getattr(curate_train, CONFIG_NAMES[PeftType.LOFTQ])
        return kind(**{name: value for name, value in vars(self).items() if name != "init_lora_weights"})

    def _adapters_for(self, model: nn.Module) -> dict[str, Adapter]:
        layers = self._layers_in(model)
        ranks, alphas = (self._by_layer(name, list(layers)) for name in ("rank_pattern", "alpha_pattern"))
        adapters = {}
        for path, layer in layers.items():
            r, alpha = ranks.get(path, self.r), alphas.get(path, self.lora_alpha)
            alpha *= math.sqrt(r) if self.use_rslora else 1
            own = replace(self, r=r, lora_alpha=alpha, use_rslora=False, rank_pattern={}, alpha_pattern={})
            adapters[path] = own._adapter_for(layer, self._generator_for(path))
        return adapters

    def _by_layer(self, name: str, paths: list[str]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in getattr(self, name).items():
            if not (found := list(filter(pattern_of(key).fullmatch, paths))):
                raise SettingError(f"{name}: {key!r} matches the end of no targeted layer, such as {paths[0]}.")
            values = dict.fromkeys(found, value) | values
        return values

    def _start(self, outputs: int, inputs: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """A and B."""
        if self.init_lora_weights == InitLoraWeights.GAUSSIAN:
            down = torch.empty(self.r, inputs).normal_(std=1 / self.r, generator=generator)
        else:
            down = uniform(self.r, inputs, generator)
        return down, torch.zeros(outputs, self.r)

    def _adapter_for(self, layer: nn.Module, generator: torch.Generator) -> Adapter:
        return LoraLayer(*self._start(*shape_of(layer), generator), self.lora_alpha, self.lora_dropout)

    def _trained_biases(self, model: nn.Module, paths: Sequence[str]) -> list[str]:
        if self.bias_mode == BiasMode.NONE:
            return []
        biased = [path for path, module in plain_modules(model) if module._parameters.get("bias") is not None]
        if not (chosen := [path for path in biased if self.bias_mode == BiasMode.ALL or path in paths]):
            refuse(self, "bias_mode", '"none" where the layers have no biases')
        return chosen

    def _to_peft(self) -> dict[str, Any]:
        whole = float(self.lora_alpha).is_integer()
        return {
            "peft_type": "LORA",
            "r": self.r,
            "lora_alpha": int(self.lora_alpha) if whole else self.lora_alpha,
            "lora_dropout": self.lora_dropout,
            "bias": str(self.bias_mode),
            "init_lora_weights": "gaussian" if self.init_lora_weights == InitLoraWeights.GAUSSIAN else True,
        } | {name: value for name in _EXTRAS if (value := getattr(self, name))}

    @classmethod
    def _from_saved(cls, saved: Saved, options: dict[str, Any], model: nn.Module, **common: Any) -> PeftConfig:
        if options.get("rank_pattern") or options.get("alpha_pattern"):
            drop_idle_patterns(options, list(LoraConfig(**common)._layers_in(model)))
        return super()._from_saved(saved, options, model, **common)

    @classmethod
    def _from_peft(cls, options: dict[str, Any], **common: Any) -> Self:
        own = take(options, {"r": "r", "lora_alpha": "lora_alpha", "lora_dropout": "lora_dropout", "bias": "bias_mode"})
        own |= {name: value for name, value in take(options, {name: name for name in _EXTRAS}).items() if value}
        # Any other start also changed the base weights, so it stays behind and is refused.
        if options.get("init_lora_weights") in (True, False, "gaussian"):
            gaussian = options.pop("init_lora_weights") == "gaussian"
            own["init_lora_weights"] = InitLoraWeights.GAUSSIAN if gaussian else InitLoraWeights.KAIMING
        return cls(**own, **common)


class LoraLayer(LowRank):
    """The LoRA adapter of one layer, which `model.get_submodule(path).adapter` gives.

    It has the parameters `lora_A` and `lora_B`, and the numbers `r`, `alpha` and `dropout`.

    Args:
        down: A, of the shape [r, inputs].
        up: B, of the shape [outputs, r].
        alpha: The adapter's output is scaled by alpha / r.
        dropout: The share of its inputs that is dropped in training.
    """

    def __init__(self, down: Tensor, up: Tensor, alpha: float, dropout: float) -> None:
        super().__init__()
        self.lora_A, self.lora_B = nn.Parameter(down), nn.Parameter(up)
        self.r, self.alpha, self.dropout = len(down), alpha, dropout

    @property
    def scale(self) -> float:
        """alpha / r."""
        return self.alpha / self.r

    def _factors(self) -> tuple[Tensor, Tensor, float]:
        return self.lora_A, self.lora_B, self.scale

    def _stored(self) -> dict[str, Tensor]:
        return {"lora_A.weight": self.lora_A, "lora_B.weight": self.lora_B}

    def extra_repr(self) -> str:
        """The settings, for `print(model)`."""
        return f"r={self.r}, alpha={self.alpha}, dropout={self.dropout}"
