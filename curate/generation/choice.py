"""Scores for replies, and the columns of those that are kept."""

import inspect
import math
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from curate.chat.columns import message_column
from curate.chat.messages import Message, Unusable, link_calls
from curate.errors import SettingError
from curate.redaction import quoted

# What a scorer gets besides the row's columns.
GIVEN = ("prompt", "completion", "tool_calls", "truncated")


class Candidate(NamedTuple):
    message: Message
    truncated: bool
    score: float = math.nan


class Scorer:
    """A function whose parameters are filled by name, or a reward of curate_train: what has `score` and `check`."""

    def __init__(self, scorer: Any) -> None:
        self._scorer = scorer
        self._is_reward = _is_reward(scorer)
        try:
            parameters = inspect.signature(scorer).parameters.values() if not self._is_reward else []
        except (TypeError, ValueError):
            parameters = None
        if parameters is None or isinstance(scorer, type) or inspect.iscoroutinefunction(scorer):
            raise SettingError(
                "Generate: scorer must be a plain function, such as `lambda completion, answer: answer in completion`, "
                f"or a reward of curate_train, not {scorer!r:.80}."
            )
        if any(each.kind in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL) for each in parameters):
            raise SettingError("Generate: scorer must take its arguments by name. Wrap it in a lambda.")
        self._named = {each.name: each.default is each.empty for each in parameters if each.kind != each.VAR_KEYWORD}
        self._takes_all = len(self._named) < len(parameters)

    def check(self, columns: Collection[str]) -> None:
        known = list(dict.fromkeys([*GIVEN, *columns]))
        if self._is_reward:
            self._scorer.check(known)
        for name, is_required in self._named.items():
            if is_required and name not in known:
                advice = " Wrap a function of lists in curate_train.CompositeRewardFunction([function])."
                advice *= name in ("prompts", "completions")
                raise SettingError(f"Generate: scorer needs {name!r}, and there are only: {', '.join(known)}.{advice}")

    def scores(self, row: Mapping[str, Any], prompt: list[Message], replies: Sequence[Candidate]) -> list[float | str]:
        """For each reply a finite number, or else what went wrong."""
        values = [(prompt, each.message["content"], each.message.get("tool_calls"), each.truncated) for each in replies]
        samples = [{**row, **dict(zip(GIVEN, each, strict=True))} for each in values]
        if not self._is_reward:
            return [self._called(sample) for sample in samples]
        return [score.failure or _finite(score.value) for score in self._scorer.score(samples)]

    def _called(self, sample: dict[str, Any]) -> float | str:
        try:
            return _finite(self._scorer(**{k: v for k, v in sample.items() if self._takes_all or k in self._named}))
        except Exception as error:
            return f"the scorer raised {type(error).__name__}: {quoted(str(error))}"


def _is_reward(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("score", "check"))


def unload(value: Any) -> None:
    """Have a reward and its parts forget what they loaded on first use. A chat template, for one, cannot be pickled."""
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            unload(each)
    elif _is_reward(value):
        held = getattr(value, "__dict__", {})
        for name in [name for name in held if isinstance(getattr(type(value), name, None), cached_property)]:
            del held[name]
        unload([each for each in held.values() if each is not value])


def _finite(value: Any) -> float | str:
    if hasattr(value, "__float__") and not isinstance(value, str) and math.isfinite(value):
        return float(value)
    return f"the scorer gave {quoted(value)}"


def kept(candidates: Sequence[Candidate], keep: str, min_margin: float) -> list[tuple[Candidate, ...]]:
    """One tuple for each row to write. Of equal scores, the earlier reply is taken."""
    if keep == "all":
        return [(each,) for each in candidates]
    best, worst = (pick(candidates, key=lambda each: each.score) for pick in (max, min))
    if keep == "best":
        return [(best,)]
    if best.score == worst.score:
        raise Unusable("tie", f"all {len(candidates)} replies score {best.score:g}")
    if best.score - worst.score < min_margin:
        raise Unusable("small_margin", f"the scores run only from {worst.score:g} to {best.score:g}")
    return [(best, worst)]


def columns_of(
    prompts: Sequence[list[Message]], rows: Sequence[tuple[Candidate, ...]], is_pair: bool, is_scored: bool
) -> dict[str, pa.Array]:
    texts, marks = {"prompt": message_column(prompts)} if is_pair else {}, {}
    for place, name in enumerate(("chosen", "rejected") if is_pair else ("reply",)):
        replies = [row[place] for row in rows]
        whole = [[*prompt, reply.message] for prompt, reply in zip(prompts, replies, strict=True)]
        for messages in whole:
            link_calls(messages)
        texts[name if is_pair else "messages"] = message_column([turns[-1:] for turns in whole] if is_pair else whole)
        marks[f"{name}_truncated"] = pa.array([reply.truncated for reply in replies], pa.bool_())
        if is_scored:
            marks[f"{name}_score"] = pa.array([reply.score for reply in replies], pa.float64())
    return texts | marks
