"""Objectives on a chosen and a rejected reply. Each is a mean over the step's pairs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

import pyarrow as pa
import torch
from torch import Tensor, nn

from curate_train.data.replies import PAIR, Replies, spans
from curate_train.forward.replies import reply_logprobs, states_at
from curate_train.loop import ranks
from curate_train.losses.preference import bradley_terry_loss, log_odds, margin
from curate_train.objectives.objective import Loss, Pass
from curate_train.objectives.reference import Reference, ReferenceTotals
from curate_train.objectives.replies import ReplyObjective

Extra = TypeVar("Extra")
# From each reply's summed score and its length, both [pairs, 2], to each pair's loss and each reply's reward.
PairLoss = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Pairs(NamedTuple, Generic[Extra]):
    replies: Replies
    extra: Extra


def pair_metrics(rewards: Tensor) -> dict[str, tuple[Tensor | float, float]]:
    """A tie counts as half right, so a policy that equals its reference has an accuracy of 0.5."""
    rewards, lead = rewards.detach(), margin(rewards.detach())
    terms = {
        "accuracy": (lead.sign() + 1) / 2,
        "margin": lead,
        "chosen_reward": rewards[:, 0],
        "rejected_reward": rewards[:, 1],
    }
    return {name: (each.sum(), len(each)) for name, each in terms.items()}


class PairObjective(ReplyObjective[Pairs[Extra]]):
    def __init__(self, model: nn.Module, reference: Reference | None, max_length: int | None, **others: Any) -> None:
        super().__init__(model, reference, **others)
        self._max_length = max_length

    def pairs(self, micro_batches: Sequence[pa.RecordBatch]) -> list[Pass[Pairs[Any]]]:
        passes = []
        for rows, tokens in self.cut(micro_batches, PAIR):
            replies = Replies.from_rows(rows, PAIR, self._max_length)
            passes.append(Pass(Pairs(replies, None), len(rows), tokens, replies.origins[::2]))
        return passes


class Comparison(PairObjective[Tensor | None]):
    """DPO and its kin. A reply's score is its log-probability, less the reference's if there is one."""

    def __init__(self, model: nn.Module, loss: PairLoss, reference: Reference | None, **others: Any) -> None:
        super().__init__(model, reference, **others)
        self._loss, self._known = loss, None if reference is None else ReferenceTotals(reference)

    def passes(self, micro_batches: Sequence[pa.RecordBatch]) -> list[Pass[Pairs[Tensor | None]]]:
        passes = self.pairs(micro_batches)
        if self._known is None:
            return passes
        known = self._known.of([work.data.replies for work in passes])
        return [replace(work, data=Pairs(work.data.replies, own)) for work, own in zip(passes, known, strict=True)]

    def loss(self, data: Pairs[Tensor | None]) -> Loss:
        replies, reference = data
        logprobs = replies.totals(reply_logprobs(self.policy, replies))
        scores = logprobs if reference is None else logprobs - reference.to(logprobs)
        loss, rewards = self._loss(scores.view(-1, 2), replies.reply_lengths.to(scores).view(-1, 2))
        return Loss(loss, pair_metrics(rewards) | {"chosen_logprob": (logprobs[::2].sum(), len(loss))})

    def state_dict(self) -> dict[str, Any]:
        return {} if self._known is None else self._known.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._known is not None:
            self._known.load_state_dict(state)


class OddsRatio(PairObjective[float]):
    """ORPO: the cross-entropy of the chosen side, a mean over the step's tokens, plus λ times the loss on the odds."""

    def __init__(self, model: nn.Module, weight: float, prompt_loss: bool, **others: Any) -> None:
        super().__init__(model, None, **others)
        self._weight, self._prompt_loss = weight, prompt_loss

    def _prompt_targets(self, replies: Replies) -> Tensor:
        """How many each pair has."""
        return (replies.prompt_lengths[::2] - 1) * self._prompt_loss

    def passes(self, micro_batches: Sequence[pa.RecordBatch]) -> list[Pass[Pairs[float]]]:
        passes = self.pairs(micro_batches)
        own = [work.data.replies for work in passes]
        targets = sum(int((self._prompt_targets(replies) + replies.reply_lengths[::2]).sum()) for replies in own)
        pairs, targets = map(sum, zip(*ranks.gather((sum(work.count for work in passes), targets)), strict=True))
        # The loop divides by the pairs, and this term is to be divided by the targets.
        return [replace(work, data=Pairs(work.data.replies, pairs / targets)) for work in passes]

    def loss(self, data: Pairs[float]) -> Loss:
        replies, share = data
        counts = self._prompt_targets(replies)
        places = torch.cat([replies.targets, spans(replies.starts[::2] + 1, counts)])
        logprobs = self.policy.logprobs(states_at(self.policy, replies, places - 1), replies.input_ids[places])
        of_replies, of_prompts = logprobs.split([len(replies.targets), int(counts.sum())])
        totals = replies.totals(of_replies).view(-1, 2)
        means = totals / replies.reply_lengths.to(totals).view(-1, 2)
        surprise = -totals[:, 0].index_add(0, torch.repeat_interleave(counts).to(totals.device), of_prompts)
        cross_entropy = surprise.sum(), int((counts + replies.reply_lengths[::2]).sum())
        loss = share * surprise + self._weight * bradley_terry_loss(log_odds(means))
        return Loss(loss, pair_metrics(self._weight * means) | {"cross_entropy": cross_entropy})
