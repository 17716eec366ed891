"""The settings of training in FP8."""

from dataclasses import dataclass

from curate.settings import check_number


@dataclass(frozen=True, kw_only=True)
class FP8TrainingConfig:
    """How linear layers multiply in FP8.

    Args:
        rolling_window_size: A scale follows the largest magnitude of so many steps.
    """

    rolling_window_size: int = 16

    def __post_init__(self) -> None:
        check_number(self, "rolling_window_size", low=1, whole=True)
