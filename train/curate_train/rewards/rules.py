"""Rewards that need no model: on a completion's length, its form, and its answer."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from decimal import Decimal
from typing import Literal, NamedTuple, NoReturn, Self

from curate.errors import SettingError
from curate_train.rewards.answers import final_number
from curate_train.rewards.base import RewardFunction, Sample, Score, check_weight, fresh_name, require

_LENGTHS: dict[str, tuple[str, Callable[[Sample], int]]] = {
    "tokens": ("completion_ids", lambda sample: len(sample["completion_ids"])),
    "words": ("completion", lambda sample: len(sample["completion"].split())),
    "characters": ("completion", lambda sample: len(sample["completion"])),
}


class _Rule(NamedTuple):
    needs: tuple[str, ...]
    holds: Callable[[Sample], bool]
    weight: float
    settings: str


class _Unjudgeable(Exception):
    """The row, and not the completion, is at fault."""


class RuleBasedRewardFunction(RewardFunction):
    """The sum of the weights of the rules that hold. Each method adds a rule, and returns this same object."""

    name = "rules"

    def __init__(self) -> None:
        self._rules: dict[str, _Rule] = {}

    def penalize_length(
        self, max_length: int, penalty: float = 1.0, unit: Literal["tokens", "words", "characters"] = "tokens"
    ) -> Self:
        """A completion that is longer than `max_length` loses `penalty`. Its stop token counts as a token."""
        if type(max_length) is not int or max_length < 0 or unit not in _LENGTHS or check_weight(penalty) < 0:
            raise SettingError(
                f"penalize_length takes a whole number and a penalty, neither below 0, and a unit out of "
                f"{', '.join(_LENGTHS)}; not {max_length!r}, {penalty!r} and {unit!r}."
            )
        key, length = _LENGTHS[unit]
        return self._add("length", (key,), lambda sample: length(sample) > max_length, -penalty, f"{max_length} {unit}")

    def require_json_format(self, weight: float = 1.0) -> Self:
        """The whole completion is a JSON object or array. A bare number would be too easy."""
        return self._add("json", ("completion",), lambda sample: _is_json(sample["completion"]), weight, "")

    def require_pattern(self, pattern: str | re.Pattern[str], weight: float = 1.0) -> Self:
        """The regular expression is found somewhere in the completion."""
        try:
            found = re.compile(pattern)
        except (re.error, TypeError) as error:
            raise SettingError(f"require_pattern: {pattern!r} is no regular expression: {error}.") from None
        settings = f"{found.pattern} {found.flags}"
        return self._add("pattern", ("completion",), lambda s: bool(found.search(s["completion"])), weight, settings)

    def require_answer(self, column: str = "answer", weight: float = 1.0) -> Self:
        """The completion's final number equals that of the column, which holds a number or a worked solution."""

        def holds(sample: Sample) -> bool:
            value = sample[column]
            text = format(Decimal(repr(value)), "f") if isinstance(value, float) else str(value)
            if (expected := final_number(text)) is None:
                raise _Unjudgeable(f"{column} has no plain number: {value!r:.60}")
            return final_number(sample["completion"]) == expected

        return self._add("answer", ("completion", column), holds, weight, column)

    def _add(
        self, name: str, needs: tuple[str, ...], holds: Callable[[Sample], bool], weight: float, settings: str
    ) -> Self:
        self._rules[fresh_name(name, self._rules)] = _Rule(needs, holds, check_weight(weight), settings)
        return self

    def _identity(self) -> object:
        return {name: [rule.weight, rule.settings] for name, rule in self._rules.items()}

    def _check(self, columns: Collection[str]) -> None:
        if not self._rules:
            raise SettingError("This RuleBasedRewardFunction has no rules. Add one, as with .require_answer().")
        for name, rule in self._rules.items():
            require(name, rule.needs, columns)

    def _scores(self, samples: Sequence[Sample]) -> list[Score]:
        return [self._score(sample) for sample in samples]

    def _score(self, sample: Sample) -> Score:
        try:
            parts = {name: rule.weight if rule.holds(sample) else 0.0 for name, rule in self._rules.items()}
        except _Unjudgeable as error:
            return Score(None, failure=str(error))
        return Score(sum(parts.values()), parts)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(name)


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text, parse_constant=_refuse_constant), dict | list)
    except (ValueError, RecursionError):
        return False
