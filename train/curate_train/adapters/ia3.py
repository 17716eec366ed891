"""IA3 (Liu et al., 2022): learnt factors on the keys, the values and the feed-forward's inner activation."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from curate.errors import SettingError
from curate_train.adapters.config import PeftConfig, PeftType, Saved, check_targets
from curate_train.adapters.layer import Adapter, shape_of
from curate_train.adapters.targets import KEYS_AND_VALUES, ends_feed_forward, linear_layers, matches, usual_names


@dataclass(frozen=True, kw_only=True)
class IA3Config(PeftConfig):
    """A vector of factors on each targeted layer's outputs, or in the feed-forward on its inputs.

    Args:
        target_modules: Layer names, a regular expression or "all-linear". By default, the key and value projections
            and the last layer of each feed-forward.
        target_modules_for_feedforward: The layers whose inputs are scaled. They are targets too. By default, those
            targets that end a feed-forward.
    """

    peft_type = PeftType.IA3

    target_modules_for_feedforward: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target_modules_for_feedforward is not None:
            check_targets(self, "target_modules_for_feedforward")

    def _adapters_for(self, model: nn.Module) -> dict[str, Adapter]:
        linear, named = linear_layers(model), self.target_modules_for_feedforward
        inner = self._layers_in(model, named) if named else {}
        if self.target_modules:
            layers = self._layers_in(model)
        else:
            usual = [*usual_names(linear, KEYS_AND_VALUES), *filter(ends_feed_forward, linear if named is None else ())]
            if not usual and not inner:
                raise SettingError(f"There are no usual target_modules for {type(model).__name__}, so name them.")
            layers = self._layers_in(model, usual) if usual else {}
        return {
            path: IA3Layer(layer, on_inputs=ends_feed_forward(path) if named is None else path in inner)
            for path, layer in (layers | inner).items()
        }

    def _adapter_for(self, layer: nn.Module, generator: torch.Generator) -> Adapter:
        return IA3Layer(layer, on_inputs=False)

    def _finish_export(self, saved: Saved, model: Any, name: str, folder: Path) -> None:
        """peft wants the feed-forward's names to be among those of the targets."""
        adapters = model._adapters(name)
        inner = [path for path, adapter in adapters.items() if adapter.on_inputs]
        names = [each for each in saved.options["target_modules"] if any(matches(path, [each]) for path in inner)]
        if _feed_forward_in_peft(list(adapters), names) != inner:
            saved.options["target_modules"], names = list(adapters), inner
        saved.options["feedforward_modules"] = names

    def _to_peft(self) -> dict[str, Any]:
        return {"peft_type": "IA3"}

    @classmethod
    def _from_saved(cls, saved: Saved, options: dict[str, Any], model: nn.Module, **common: Any) -> PeftConfig:
        paths = list(cls(**common)._layers_in(model))
        options["feedforward_modules"] = _feed_forward_in_peft(paths, options.get("feedforward_modules") or ())
        return super()._from_saved(saved, options, model, **common)

    @classmethod
    def _from_peft(cls, options: dict[str, Any], **common: Any) -> Self:
        options.pop("init_ia3_weights", None)
        return cls(target_modules_for_feedforward=options.pop("feedforward_modules"), **common)


def _feed_forward_in_peft(paths: list[str], names: str | Sequence[str]) -> list[str]:
    """Here alone, peft takes any ending of a name, and not only one after a dot."""
    return [path for path in paths if (matches(path, names) if isinstance(names, str) else path.endswith(tuple(names)))]


class IA3Layer(Adapter):
    def __init__(self, layer: nn.Module, on_inputs: bool) -> None:
        super().__init__()
        self.ia3_l, self.on_inputs = nn.Parameter(torch.ones(shape_of(layer)[on_inputs])), on_inputs

    def forward(self, base: nn.Module, x: Tensor) -> Tensor:
        output: Tensor = base(self._scaled(x)) if self.on_inputs else self._scaled(base(x))
        return output

    def _scaled(self, x: Tensor) -> Tensor:
        # Less one, since BF16 has too few digits for a factor near one.
        return torch.addcmul(x, x, (self.ia3_l - 1).to(x.dtype))

    def _merged(self, weight: Tensor) -> Tensor:
        return weight * self._stored()["ia3_l"]

    def _merged_bias(self, bias: Tensor) -> Tensor:
        return bias if self.on_inputs else bias * self.ia3_l

    def _stored(self) -> dict[str, Tensor]:
        return {"ia3_l": self.ia3_l[None] if self.on_inputs else self.ia3_l[:, None]}
