"""From a step's prompts to rewarded groups of completions, which every rank then holds in the same order."""

import logging
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from statistics import pstdev
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from curate.errors import SettingError
from curate.schema import user_columns
from curate.values import to_rows
from curate_train.data.replies import COMPLETION, PROMPT, row_origins, token_lists
from curate_train.forward.packed import PackedModel
from curate_train.loop import ranks
from curate_train.models.tokenizer import tokenizer_of
from curate_train.rewards.base import RewardFunction, Score
from curate_train.rollouts.interface import Completion, RolloutPrompt, Rollouts, Sampling, sample_groups

log = logging.getLogger("curate")
_GENERATED = ("completion", COMPLETION, "truncated")
_WARNINGS = 5


@dataclass(frozen=True)
class Group:
    origin: str
    prompt: RolloutPrompt
    temperature: float
    completions: Sequence[Completion]
    scores: Sequence[Score]

    @property
    def rewards(self) -> list[float]:
        """Those that did not fail."""
        return [score.value for score in self.scores if score.value is not None]


class Explorer:
    _on_long_prompts = "Drop such prompts with Tokenize(max_length=...)."

    def __init__(self, policy: PackedModel, rollouts: Rollouts, reward: RewardFunction, max_length: int | None) -> None:
        self._policy, self._rollouts, self._reward = policy, rollouts, reward
        self._max_length = min(filter(None, (max_length, policy.max_positions)), default=None)
        self._tokenizer = tokenizer_of(policy.model)
        self._warnings = 0

    def check(self, schema: pa.Schema) -> None:
        columns = user_columns(schema)
        if taken := [name for name in _GENERATED if name in columns]:
            raise SettingError(f"The data has a column {taken[0]!r}, a name that the rollouts need. Rename or drop it.")
        decoded = ("prompt", "completion") if self._tokenizer is not None else ()
        self._reward._check(list(dict.fromkeys([*columns, *decoded, PROMPT, COMPLETION, "truncated"])))

    def explore(
        self, micro_batches: Sequence[pa.RecordBatch], sampling: Sampling, entropy: Sequence[int]
    ) -> list[Group]:
        """A prompt's seed comes from `entropy`, whose last number counts on by the prompt's place in the whole step."""
        sizes = np.array(ranks.gather([len(rows) for rows in micro_batches])).T
        firsts = (sizes.cumsum() - sizes.ravel()).reshape(sizes.shape)[:, ranks.rank()].tolist()
        places: list[int] = []
        origins, prompts = [], []
        for first, rows in zip(firsts, micro_batches, strict=True):
            if len(rows):
                own_places = range(first, first + len(rows))
                seeds = [np.random.SeedSequence([*entropy[:-1], entropy[-1] + place]) for place in own_places]
                prompts += self._prompts(rows, [int(seed.generate_state(1)[0]) for seed in seeds], sampling)
                origins += row_origins(rows)
                places += own_places
        sampled = sample_groups(self._rollouts, self._policy.model, prompts, sampling)
        pairs = list(zip(prompts, sampled, strict=True))
        scores = iter(self._reward._scores([sample for pair in pairs for sample in self._samples(*pair)]))
        own = {
            place: Group(origin, prompt, sampling.temperature, group, [next(scores) for _ in group])
            for place, origin, (prompt, group) in zip(places, origins, pairs, strict=True)
        }
        by_place = {place: group for theirs in ranks.gather(own) for place, group in theirs.items()}
        groups = [by_place[place] for place in sorted(by_place)]
        self._warn_of_failures(groups)
        return groups

    def _prompts(self, rows: pa.RecordBatch, seeds: Sequence[int], sampling: Sampling) -> list[RolloutPrompt]:
        prompts, origins = token_lists(rows, PROMPT), row_origins(rows)
        longest, limit = int(prompts.lengths.max()), self._max_length
        if limit is not None and longest + sampling.max_new_tokens > limit:
            raise SettingError(
                f"{origins[int(prompts.lengths.argmax())]}: this prompt has {longest:,} tokens, and with max_new_tokens"
                f"={sampling.max_new_tokens} it would pass the limit of {limit:,}, which max_seq_length or the model "
                f"sets. {self._on_long_prompts}"
            )
        self._policy.check_ids(torch.tensor(prompts.values), prompts.lengths.tolist(), origins)
        columns = to_rows(rows.select(user_columns(rows.schema)))
        return [RolloutPrompt(row[PROMPT], seed, row) for seed, row in zip(seeds, columns, strict=True)]

    def _samples(self, prompt: RolloutPrompt, group: Sequence[Completion]) -> list[dict[str, Any]]:
        return [self._sample(prompt, completion) for completion in group]

    def _sample(self, prompt: RolloutPrompt, completion: Completion) -> dict[str, Any]:
        # A reward may change what it is given.
        sample = {**deepcopy(dict(prompt.row)), COMPLETION: list(completion.ids), "truncated": completion.truncated}
        if self._tokenizer is not None:
            words = completion.ids if completion.truncated else completion.ids[:-1]
            sample["completion"] = self._tokenizer.decode(words, skip_special_tokens=True)
            if "prompt" not in sample:
                sample["prompt"] = self._tokenizer.decode(prompt.ids, skip_special_tokens=True)
        return sample

    def example(self, group: Group) -> dict[str, Any]:
        """The group's first completion, for the log."""
        sample = self._sample(group.prompt, group.completions[0])
        shown = sample.get("completion", sample[COMPLETION])
        return {"origin": group.origin, "completion": shown, "reward": group.scores[0].value}

    def _warn_of_failures(self, groups: Sequence[Group]) -> None:
        failures = [(group.origin, score.failure) for group in groups for score in group.scores if score.value is None]
        if failures and ranks.is_first() and self._warnings < _WARNINGS:
            self._warnings += 1
            last = " Later ones are only counted, as failed_rewards." * (self._warnings == _WARNINGS)
            origin, failure = failures[0]
            log.warning(f"{len(failures)} completions have no reward, and are left out. On {origin}, {failure}.{last}")


def metrics_of(groups: Sequence[Group]) -> dict[str, tuple[float, float]]:
    completions = [each for group in groups for each in group.completions]
    scores = [score for group in groups for score in group.scores]
    terms: dict[str, list[Any]] = {
        "reward": [reward for group in groups for reward in group.rewards],
        "completion_length": [len(each.ids) for each in completions],
        "truncated_share": [each.truncated for each in completions],
        "failed_share": [score.value is None for score in scores],
    }
    if spreads := [pstdev(group.rewards) for group in groups if len(group.rewards) > 1]:
        terms |= {"reward_std": spreads, "flat_group_share": [not spread for spread in spreads]}
    for score in scores:
        for name, value in score.parts.items():
            terms.setdefault(f"reward/{name}", []).append(value)
    return {name: (float(sum(values)), len(values)) for name, values in terms.items()}
