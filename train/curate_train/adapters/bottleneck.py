"""Bottleneck adapters (Houlsby et al., 2019): h + up(f(down(h))), on a sublayer's output before the residual sum."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear, relu, silu

from curate.errors import SettingError
from curate.settings import check_choice, check_enum, check_number, refuse
from curate_train.adapters.config import PeftConfig, PeftType, take
from curate_train.adapters.layer import Adapter, shape_of
from curate_train.adapters.low_rank import uniform
from curate_train.adapters.targets import ends_attention, ends_feed_forward, linear_layers

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": relu, "gelu": gelu, "silu": silu, "tanh": torch.tanh}
_SETTINGS = ("bottleneck_dim", "non_linearity")


class AdapterPlacement(StrEnum):
    """Which sublayers of each block a bottleneck adapter follows: attention, the feed-forward, or both."""

    AFTER_ATTN = "after_attn"
    AFTER_FF = "after_ff"
    BOTH = "both"


@dataclass(frozen=True, kw_only=True)
class AdapterConfig(PeftConfig):
    """Small networks of two layers, which start as the identity.

    Args:
        target_modules: The layers that an adapter follows, in the place of those that placement chooses.
        bottleneck_dim: The width between the two layers.
        non_linearity: The function between them.
        placement: Whether an adapter follows each attention, each feed-forward, or both.
    """

    peft_type = PeftType.ADAPTER
    mergeable = False

    bottleneck_dim: int = 64
    non_linearity: Literal["relu", "gelu", "silu", "tanh"] = "relu"
    placement: AdapterPlacement | str = AdapterPlacement.BOTH

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "bottleneck_dim", low=1, whole=True)
        check_choice(self, "non_linearity", list(_FUNCTIONS))
        check_enum(self, "placement", AdapterPlacement)
        if self.target_modules and self.placement != AdapterPlacement.BOTH:
            refuse(self, "placement", "left out when target_modules names the layers")

    def _default_targets(self, model: nn.Module) -> list[str]:
        linear, paths = linear_layers(model), []
        for sublayer, ends_it, left_out_by in (
            ("attention", ends_attention, AdapterPlacement.AFTER_FF),
            ("feed-forward", ends_feed_forward, AdapterPlacement.AFTER_ATTN),
        ):
            if self.placement != left_out_by:
                if not (found := list(filter(ends_it, linear))):
                    raise SettingError(
                        f"No layer of {type(model).__name__} is known to end its {sublayer}. Name the layers that "
                        "adapters should follow in target_modules."
                    )
                paths += found
        return paths

    def _adapter_for(self, layer: nn.Module, generator: torch.Generator) -> Adapter:
        return Bottleneck(uniform(self.bottleneck_dim, shape_of(layer)[0], generator), self.non_linearity)

    def _to_peft(self) -> dict[str, Any]:
        """peft has no such method, and refuses the folder."""
        return {"peft_type": "ADAPTER"} | {name: getattr(self, name) for name in _SETTINGS}

    @classmethod
    def _from_peft(cls, options: dict[str, Any], **common: Any) -> Self:
        return cls(**take(options, {name: name for name in _SETTINGS}), **common)


class Bottleneck(Adapter):
    def __init__(self, down: Tensor, non_linearity: str) -> None:
        super().__init__()
        narrow, wide = down.shape
        self.down_weight, self.down_bias = nn.Parameter(down), nn.Parameter(torch.zeros(narrow))
        self.up_weight, self.up_bias = nn.Parameter(torch.zeros(wide, narrow)), nn.Parameter(torch.zeros(wide))
        self.non_linearity = non_linearity

    def forward(self, base: nn.Module, x: Tensor) -> Tensor:
        h: Tensor = base(x)
        inner = _FUNCTIONS[self.non_linearity](linear(h, self.down_weight.to(h.dtype), self.down_bias.to(h.dtype)))
        return h + linear(inner, self.up_weight.to(h.dtype), self.up_bias.to(h.dtype))

    def _merged(self, weight: Tensor) -> Tensor:
        raise SettingError("A bottleneck adapter is not linear, so it cannot be merged.")

    def _stored(self) -> dict[str, Tensor]:
        return {f"bottleneck.{name}": weight for name, weight in self.named_parameters()}
