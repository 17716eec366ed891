"""Rewards as trainers see them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import count
from numbers import Real
from typing import Any

from torch import nn

from curate.errors import SettingError

# The data's columns, with `completion`, `completion_ids` and `truncated`.
Sample = Mapping[str, Any]


@dataclass(frozen=True)
class Score:
    """`value` is None if the reward failed, and `failure` then says how. `parts` are logged by name."""

    value: float | None
    parts: Mapping[str, float] = field(default_factory=dict)
    failure: str | None = None


class RewardFunction(ABC):
    name: str

    @abstractmethod
    def _scores(self, samples: Sequence[Sample]) -> list[Score]: ...

    def _check(self, columns: Collection[str]) -> None:  # noqa: B027
        """Before any work, refuse samples that have only these keys."""

    def _active(self, policy: nn.Module) -> AbstractContextManager[Any]:
        """Open while a trainer runs."""
        return nullcontext()

    def _identity(self) -> object:
        """As JSON, what must be the same for a checkpoint to belong to a run with this reward."""
        return self.name

    def _models(self) -> list[nn.Module]:
        """Those that it holds frozen."""
        return []

    def __call__(self, completion: str | None = None, **columns: Any) -> float | None:
        """The reward of one completion, or None if it failed."""
        sample = columns if completion is None else columns | {"completion": completion}
        self._check(list(sample))
        return self._scores([sample])[0].value


def check_weight(weight: float) -> float:
    if not isinstance(weight, Real) or isinstance(weight, bool) or not math.isfinite(weight):
        raise SettingError(f"A reward's weight must be a finite number, not {weight!r}.")
    return float(weight)


def fresh_name(name: str, taken: Collection[str]) -> str:
    return next(each for number in count(1) if (each := name if number == 1 else f"{name}_{number}") not in taken)


def require(name: str, needed: Collection[str], columns: Collection[str]) -> None:
    if lacking := [each for each in needed if each not in columns]:
        advice = " A model with no tokenizer gives only completion_ids." * (lacking[0] == "completion")
        raise SettingError(f"The reward {name} needs {lacking[0]!r}, and there are only: {', '.join(columns)}.{advice}")
