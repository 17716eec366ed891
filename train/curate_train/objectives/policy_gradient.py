"""The clipped policy loss on rollouts. GRPO, DAPO, Dr. GRPO and GSPO are settings of it, and PPO adds a critic."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from curate.buffers import to_numpy
from curate_train.data.replies import COMPLETION, PROMPT, Replies, token_lists
from curate_train.forward.packed import PackedModel
from curate_train.forward.replies import states_at
from curate_train.loop import ranks
from curate_train.losses.policy import clipped_policy_loss, kl_estimate
from curate_train.objectives.objective import Loss, Pass, spans_within
from curate_train.objectives.reference import Reference
from curate_train.objectives.replies import ReplyObjective
from curate_train.rewards.base import RewardFunction
from curate_train.rollouts import experience
from curate_train.rollouts.advantages import Floats
from curate_train.rollouts.experience import ADVANTAGES, GROUP, OLD_LOGPROBS, REFERENCE_LOGPROBS, TEMPERATURE

Metrics = dict[str, tuple[Tensor | float, float]]


@dataclass(frozen=True, kw_only=True)
class Surrogate:
    """Args:
    clip: How far the ratio may fall below 1, and rise above it.
    kl_coeff: The weight of the KL estimate in each token's loss.
    mean_over: Each completion's own tokens and then the completions; all tokens of the step; or the completions,
        with each one's sum divided by this number.
    sequence_ratio: Whether a completion has one ratio, the geometric mean of its tokens'.
    """

    clip: tuple[float, float]
    kl_coeff: float = 0.0
    mean_over: Literal["completions", "tokens"] | int = "completions"
    sequence_ratio: bool = False


class Trial(NamedTuple):
    """Completions that were sampled at one temperature."""

    rows: pa.RecordBatch
    replies: Replies
    temperature: float


class PolicyGradient(ReplyObjective[Trial]):
    def __init__(
        self,
        model: nn.Module,
        reference: Reference | None,
        reward: RewardFunction,
        surrogate: Surrogate,
        batch_size: int,
        pass_tokens: int | None,
    ) -> None:
        super().__init__(model, reference, pass_tokens)
        self._reward, self._surrogate, self._batch_size = reward, surrogate, batch_size

    @contextmanager
    def active(self) -> Iterator[None]:
        with super().active(), self._reward._active(self.policy.model):
            yield

    def identity(self) -> dict[str, Any]:
        # Another Python compiles a function to other code, so there this entry is passed over.
        return super().identity() | {f"the reward ({sys.implementation.cache_tag})": self._reward._identity()}

    def passes(self, micro_batches: Sequence[pa.RecordBatch]) -> list[Pass[Trial]]:
        passes = []
        for rows, temperature in (run for batch in filter(len, micro_batches) for run in _by_temperature(batch)):
            lengths = experience.completion_lengths(rows)
            for span in self._spans(rows):
                replies, targets = Replies.from_rows(rows[span], [COMPLETION]), int(lengths[span].sum())
                count = targets if self._surrogate.mean_over == "tokens" else len(replies)
                passes.append(Pass(Trial(rows[span], replies, temperature), count, targets, replies.origins))
        return passes

    def _spans(self, rows: pa.RecordBatch) -> list[slice]:
        """The rows of each pass. A group's prompt is computed once, so each completion bears its share."""
        groups, prompts = to_numpy(rows.column(GROUP)), token_lists(rows, PROMPT).lengths
        sizes = experience.completion_lengths(rows) + prompts // np.bincount(groups)[groups]
        return spans_within(sizes.tolist(), self.pass_limit)

    def _states(self, model: PackedModel, trial: Trial) -> Tensor:
        """Those that predict the completions' tokens."""
        return states_at(model, trial.replies, trial.replies.targets - 1)

    def _logprobs(self, model: PackedModel, trial: Trial) -> Tensor:
        targets = trial.replies.input_ids[trial.replies.targets]
        return model.logprobs(self._states(model, trial), targets, trial.temperature)

    @torch.no_grad()
    def measured(self, rows: pa.RecordBatch, measure: Callable[[Trial], Tensor]) -> Floats:
        """A number for each token of a round's completions. The ranks share the work."""
        own = [measure(work.data).double().cpu() for work in self.passes(experience.share(rows, self._batch_size))]
        return torch.cat([part for parts in ranks.gather(own) for part in parts]).numpy()

    def reference_logprobs(self, rows: pa.RecordBatch) -> Floats:
        assert self.reference is not None
        with self.reference.in_use() as model:
            return self.measured(rows, lambda trial: self._logprobs(model, trial))

    def with_logprobs(self, rows: pa.RecordBatch, is_reused: bool) -> pa.RecordBatch:
        """Adds what must be known before the first update changes the policy."""
        if self.reference is not None:
            rows = experience.with_per_token(rows, **{REFERENCE_LOGPROBS: self.reference_logprobs(rows)})
        if is_reused:
            old = self.measured(rows, lambda trial: self._logprobs(self.policy, trial))
            rows = experience.with_per_token(rows, **{OLD_LOGPROBS: old})
        return rows

    def loss(self, data: Trial) -> Loss:
        replies = data.replies
        states = self._states(self.policy, data)
        logprobs, entropies = self.policy.logprobs_and_entropies(
            states, replies.input_ids[replies.targets], data.temperature
        )
        terms, metrics = self.policy_terms(data, logprobs, entropies)
        return Loss(self.by_completion(replies, terms), metrics)

    def policy_terms(self, trial: Trial, logprobs: Tensor, entropies: Tensor) -> tuple[Tensor, Metrics]:
        (rows, replies, _), surrogate, count = trial, self._surrogate, len(logprobs)

        def column(name: str) -> Tensor:
            return experience.per_token(rows, name).to(logprobs)

        log_ratios = logprobs - (column(OLD_LOGPROBS) if OLD_LOGPROBS in rows.schema.names else logprobs.detach())
        if surrogate.sequence_ratio:
            means = replies.totals(log_ratios) / replies.reply_lengths.to(logprobs)
            log_ratios = means[replies.owners.to(means.device)]
        terms, is_clipped = clipped_policy_loss(log_ratios, column(ADVANTAGES), *surrogate.clip)
        metrics: Metrics = {
            "entropy": (entropies.sum(), count),
            "clip_share": (is_clipped.sum(), count),
            "ratio": (log_ratios.detach().exp().sum(), count),
        }
        if REFERENCE_LOGPROBS in rows.schema.names:
            kl = kl_estimate(logprobs, column(REFERENCE_LOGPROBS))
            terms = terms + surrogate.kl_coeff * kl if surrogate.kl_coeff else terms
            metrics["kl"] = kl.sum(), count
        return terms, metrics

    def by_completion(self, replies: Replies, terms: Tensor) -> Tensor:
        totals, over = replies.totals(terms), self._surrogate.mean_over
        if isinstance(over, int):
            return totals / over
        return totals / replies.reply_lengths.to(totals) if over == "completions" else totals


def _by_temperature(rows: pa.RecordBatch) -> Iterator[tuple[pa.RecordBatch, float]]:
    first = 0
    for temperature, run in groupby(rows.column(TEMPERATURE).to_pylist()):
        yield rows.slice(first, size := len(list(run))), temperature
        first += size
