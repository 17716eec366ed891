"""A weighted sum of rewards."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Self

from torch import nn

from curate.errors import SettingError
from curate_train.rewards.base import RewardFunction, Sample, Score, check_weight, fresh_name
from curate_train.rewards.functions import as_reward


class CompositeRewardFunction(RewardFunction):
    """A weighted sum of rewards. If one part fails, the completion has no reward.

    Args:
        parts: Rewards, or pairs of a reward and its weight. A plain function is a reward too.
    """

    name = "sum"

    def __init__(self, parts: Iterable[object] = ()) -> None:
        self._parts: dict[str, tuple[RewardFunction, float]] = {}
        for part in parts:
            self.add(*part) if isinstance(part, tuple) else self.add(part)

    def add(self, reward: object, weight: float = 1.0, name: str | None = None) -> Self:
        """Add a part, and return this same object. The logs have it, before its weight, as `reward/NAME`."""
        part = as_reward(reward)
        self._parts[fresh_name(name or part.name, self._parts)] = part, check_weight(weight)
        return self

    def _identity(self) -> object:
        return {name: [weight, part._identity()] for name, (part, weight) in self._parts.items()}

    def _check(self, columns: Collection[str]) -> None:
        if not self._parts:
            raise SettingError("This CompositeRewardFunction has no parts. Give it one with .add(reward, weight).")
        for part, _ in self._parts.values():
            part._check(columns)

    @contextmanager
    def _active(self, policy: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for part, _ in self._parts.values():
                stack.enter_context(part._active(policy))
            yield

    def _models(self) -> list[nn.Module]:
        return [model for part, _ in self._parts.values() for model in part._models()]

    def _scores(self, samples: Sequence[Sample]) -> list[Score]:
        by_part = [part._scores(samples) for part, _ in self._parts.values()]
        return [self._sum(scores) for scores in zip(*by_part, strict=True)]

    def _sum(self, scores: Sequence[Score]) -> Score:
        total = 0.0
        parts: dict[str, float] = {}
        for (name, (_, weight)), score in zip(self._parts.items(), scores, strict=True):
            if score.value is None:
                return score
            total += weight * score.value
            parts |= {name: score.value} | {f"{name}/{inner}": value for inner, value in score.parts.items()}
        return Score(total, parts)


def one_reward(reward: object) -> RewardFunction:
    """What a trainer was given as `reward`. A list is a sum."""
    return CompositeRewardFunction(reward) if isinstance(reward, list | tuple) else as_reward(reward)
