"""The flags for what a trainer takes beside its model: a reference, a teacher, a reward and a value model."""

import runpy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from curate.errors import InputError, SettingError
from curate_train.cli.general import GeneralFlags
from curate_train.cli.output import model_in
from curate_train.models.scoring import load_reward_model
from curate_train.rewards.composite import CompositeRewardFunction
from curate_train.rewards.model import ModelRewardFunction
from curate_train.rewards.rules import RuleBasedRewardFunction

Load = Callable[[str], nn.Module]


@dataclass(frozen=True, kw_only=True)
class ReferenceFlags:
    """The policy to stay near.

    Args:
        reference: A hub name or a folder. By default it is the model as it starts, with no second copy.
    """

    reference: str | None = None

    def keywords(self, load: Load) -> dict[str, Any]:
        return {} if self.reference is None else {"reference": load(self.reference)}


@dataclass(frozen=True, kw_only=True)
class TeacherFlags:
    """The model to learn from.

    Args:
        teacher: A hub name or a folder. Without one, the data must come from `teacher-targets`.
    """

    teacher: str | None = None

    def keywords(self, load: Load) -> dict[str, Any]:
        return {} if self.teacher is None else {"teacher": load(self.teacher)}


@dataclass(frozen=True, kw_only=True)
class CriticFlags:
    """The critic.

    Args:
        value_model: A reward model, a copy of which trains as the critic. By default it is a head on the policy.
    """

    value_model: str | None = None

    def keywords(self, load: Load) -> dict[str, Any]:
        return {} if self.value_model is None else {"value_model": load_reward_model(model_in(self.value_model))}


@dataclass(frozen=True, kw_only=True)
class RewardFlags:
    """The reward: a sum of the parts that are given.

    Args:
        answer: 1 if the completion's final number equals that in this column.
        pattern: 1 if this regular expression is found in the completion.
        json: 1 if the completion is a JSON object or array.
        max_length: −1 if the completion has more tokens than this.
        model: The score of this reward model: a hub name, a folder, or the --out of `reward-model`.
        function: FILE.py:NAME, a function of `completion` and the data's columns. The file is run.
        weights: For the parts, by these names. The default is 1.
    """

    keyword: ClassVar[str] = "reward"
    answer: str | None = None
    pattern: str | None = None
    json: bool = False
    max_length: int | None = None
    model: str | None = None
    function: str | None = None
    weights: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        given, flag = self._given(), f"--{self.keyword.replace('_', '-')}"
        if not given and self.keyword == "reward":
            flags = ", ".join(f"{flag}.{name.replace('_', '-')}" for name in _PARTS)
            raise SettingError(f"There is no reward. Give one of {flags}.")
        if stray := [name for name in self.weights or () if name not in given]:
            raise SettingError(f"{flag}.weights names {stray[0]!r}, and its parts are: {', '.join(given) or 'none'}.")

    def _given(self) -> dict[str, Any]:
        return {name: value for name in _PARTS if (value := getattr(self, name)) is not None and value is not False}

    def keywords(self, load: Load) -> dict[str, Any]:
        reward = CompositeRewardFunction()
        for name, value in self._given().items():
            reward.add(_PARTS[name](value), (self.weights or {}).get(name, 1.0), name)
        return {self.keyword: reward} if self._given() else {}


@dataclass(frozen=True, kw_only=True)
class TextRewardFlags(RewardFlags):
    """A second reward, which does not see the images."""

    keyword: ClassVar[str] = "text_reward"


def _function(address: str) -> object:
    file, _, name = address.rpartition(":")
    if not (path := Path(file).expanduser()).is_file():
        raise InputError(f"A reward's function is given as FILE.py:NAME, and {file or address} is no file.")
    if not callable(function := runpy.run_path(str(path)).get(name)):
        raise InputError(f"{file} defines no function {name!r}.")
    return function


_PARTS: dict[str, Callable[[Any], object]] = {
    "answer": lambda column: RuleBasedRewardFunction().require_answer(column),
    "pattern": lambda pattern: RuleBasedRewardFunction().require_pattern(pattern),
    "json": lambda _: RuleBasedRewardFunction().require_json_format(),
    "max_length": lambda tokens: RuleBasedRewardFunction().penalize_length(tokens),
    "model": lambda name: ModelRewardFunction(model_in(name)),
    "function": _function,
}
# For each keyword of a trainer: its flags, and the prefix that they have.
FLAGS: dict[str, tuple[Any, str | None]] = {
    "general": (GeneralFlags, None),
    "reference": (ReferenceFlags, None),
    "reward": (RewardFlags, "reward"),
    "teacher": (TeacherFlags, None),
    "text_reward": (TextRewardFlags, "text_reward"),
    "value_model": (CriticFlags, None),
}
