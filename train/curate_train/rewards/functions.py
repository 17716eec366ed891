"""Users' functions as rewards."""

import hashlib
import inspect
import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from types import CodeType
from typing import Any

from torch import nn

from curate.errors import SettingError
from curate_train.rewards.base import RewardFunction, Sample, Score, require

_BATCHED = {"prompts": "prompt", "completions": "completion"}


def as_reward(reward: object) -> RewardFunction:
    if isinstance(reward, RewardFunction):
        return reward
    if not callable(reward) or isinstance(reward, nn.Module):
        raise SettingError(
            f"A reward is a function such as `lambda completion, answer: answer in completion`, and not a "
            f"{type(reward).__name__}. A model goes into ModelRewardFunction(model)."
        )
    return _Function(reward)


class _Function(RewardFunction):
    """Its parameters are filled by name. One that has `completions` takes whole lists, as TRL's rewards do."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        named = getattr(function, "func", function)
        self.name = getattr(named, "__name__", type(named).__name__).strip("<>")
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:
            raise SettingError(f"The reward {self.name} does not name its parameters. Wrap it in a lambda.") from None
        if any(each.kind == each.POSITIONAL_ONLY and each.default is each.empty for each in parameters):
            raise SettingError(f"The reward {self.name} must take its arguments by name. Wrap it in a lambda.")
        by_name = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        self._takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters)
        self._names = {each.name for each in by_name}
        self._is_batched = "completions" in self._names
        self._required = [each.name for each in by_name if each.default is each.empty]

    def _identity(self) -> object:
        """By its own instructions and constants. What it calls, and the values that it closes over, are not seen."""
        given, function = self._function, getattr(self._function, "func", self._function)
        parts = [getattr(function, name, None) for name in ("__code__", "__defaults__", "__kwdefaults__")]
        parts += [given.args, given.keywords] if isinstance(given, partial) else []
        settled = [_settled(tuple(each.items()) if isinstance(each, dict) else each) for each in parts]
        return f"{self.name}, with the code {hashlib.sha256(repr(settled).encode()).hexdigest()[:8]}"

    def _check(self, columns: Collection[str]) -> None:
        renamed = _BATCHED if self._is_batched else {}
        require(self.name, [renamed.get(name, name) for name in self._required], columns)

    def _scores(self, samples: Sequence[Sample]) -> list[Score]:
        if not samples:
            return []
        if not self._is_batched and len(samples) > 1:
            return [score for sample in samples for score in self._scores([sample])]
        try:
            values = list(self._call(_as_lists(samples))) if self._is_batched else [self._call(samples[0])]
        except Exception as error:
            if len(samples) > 1:  # Only the samples that are to blame are to be lost.
                return [score for sample in samples for score in self._scores([sample])]
            return [Score(None, failure=f"{self.name} raised {type(error).__name__}: {error}")]
        if len(values) != len(samples):
            raise SettingError(f"The reward {self.name} gave {len(values)} values for {len(samples)} completions.")
        return [self._as_score(value) for value in values]

    def _call(self, arguments: Sample) -> Any:
        return self._function(
            **{name: each for name, each in arguments.items() if self._takes_all or name in self._names}
        )

    def _as_score(self, value: Any) -> Score:
        try:
            number = math.nan if isinstance(value, str | bytes) else float(value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            number = math.nan
        return Score(number) if math.isfinite(number) else Score(None, failure=f"{self.name} gave {value!r:.80}")


def _settled(value: Any) -> object:
    """What is the same in every process. Lists and dicts are left out, as they may be a function's running state."""
    if isinstance(value, CodeType):
        return _settled((value.co_code, value.co_names, value.co_varnames, value.co_consts))
    if isinstance(value, tuple):
        return [_settled(each) for each in value]
    if isinstance(value, frozenset):
        return sorted(repr(_settled(each)) for each in value)
    return value if isinstance(value, str | bytes | int | float) else None


def _as_lists(samples: Sequence[Sample]) -> dict[str, list[Any]]:
    lists = {name: [sample[name] for sample in samples] for name in samples[0]}
    if "completion" in lists and isinstance(samples[0].get("prompt"), list):
        lists["completion"] = [[{"role": "assistant", "content": text}] for text in lists["completion"]]
    return lists | {plural: lists.pop(name) for plural, name in _BATCHED.items() if name in lists}
