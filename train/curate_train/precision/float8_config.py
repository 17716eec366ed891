"""The settings of training in FP8."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from curate.errors import SettingError
from curate.settings import check_enum, check_number, refuse


class FP8Format(StrEnum):
    """An 8-bit float, by the bits of its exponent and of its mantissa."""

    E4M3 = "e4m3"
    E5M2 = "e5m2"

    @property
    def max_value(self) -> float:
        """The largest finite number that it holds."""
        return 448.0 if self is FP8Format.E4M3 else 57344.0


def check_scaling(owner: Any) -> None:
    """The settings that FP8TrainingConfig and FP8ScaleManager share."""
    check_number(owner, "rolling_window_size", low=1, whole=True)
    for direction in ("forward", "backward"):
        check_enum(owner, f"{direction}_format", FP8Format)
        check_number(owner, f"{direction}_max_value", low=1)
        kind = getattr(owner, f"{direction}_format")
        if getattr(owner, f"{direction}_max_value") > kind.max_value:
            refuse(owner, f"{direction}_max_value", f"at most {kind.max_value:g} in {kind.name}")


@dataclass(frozen=True, kw_only=True)
class FP8TrainingConfig:
    """How linear layers multiply in FP8.

    Args:
        rolling_window_size: A scale follows the largest magnitude of so many optimizer steps.
        forward_format: The format of a layer's input, e4m3 or e5m2. Weights are always in e4m3.
        backward_format: The format of the gradient of its output.
        forward_max_value: Scaled inputs are clamped to this.
        backward_max_value: Scaled gradients are clamped to this.
        margin: A magnitude may be 2 to this power times the window's largest before it is clamped. By default 1 in
            e4m3, and 6 in e5m2.
        exclude_modules: Layers that stay out of FP8, by their names or those of modules that hold them, such as
            down_proj or layers.0.
    """

    rolling_window_size: int = 16
    forward_format: FP8Format | str = FP8Format.E4M3
    backward_format: FP8Format | str = FP8Format.E5M2
    forward_max_value: float = 448.0
    backward_max_value: float = 57344.0
    margin: int | None = None
    exclude_modules: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_scaling(self)
        check_number(self, "margin", high=8, whole=True, optional=True)
        if self.forward_format == self.backward_format == FP8Format.E5M2:
            raise SettingError(
                "FP8TrainingConfig: forward_format and backward_format cannot both be e5m2, as a GPU cannot multiply "
                "two such matrices."
            )
        names = self.exclude_modules
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) and name for name in names):
            refuse(self, "exclude_modules", 'a list of names, such as ["down_proj"]')
        object.__setattr__(self, "exclude_modules", tuple(names))
