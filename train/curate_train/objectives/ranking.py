"""A reward model's objective: Bradley–Terry on the scores of a chosen and a rejected reply, a mean over the pairs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
from torch import nn

from curate_train.data.replies import PAIR, Replies
from curate_train.forward.scores import Scorer
from curate_train.losses.preference import bradley_terry_loss
from curate_train.models.parts import evaluating
from curate_train.objectives.objective import Loss, Objective, Pass, pass_limit
from curate_train.objectives.pairs import pair_metrics
from curate_train.objectives.replies import cut_rows


class Ranking(Objective[Replies]):
    def __init__(
        self, model: nn.Module, centring: float, max_length: int | None, pass_tokens: int | None, dropout: bool
    ) -> None:
        self.model, self._scorer, self._centring = model, Scorer(model), centring
        self._max_length, self._pass_tokens, self._dropout = max_length, pass_tokens, dropout

    @contextmanager
    def active(self) -> Iterator[None]:
        with evaluating(self.model, training=self._dropout), self._scorer.active():
            yield

    def passes(self, micro_batches: Sequence[pa.RecordBatch]) -> list[Pass[Replies]]:
        passes = []
        for rows, tokens in cut_rows(micro_batches, PAIR, pass_limit(self._pass_tokens, self._scorer.device)):
            replies = Replies.from_rows(rows, PAIR, self._max_length)
            passes.append(Pass(replies, len(rows), tokens, replies.origins[::2]))
        return passes

    def loss(self, data: Replies) -> Loss:
        scores = self._scorer.scores(data.input_ids, data.lengths, data.origins).view(-1, 2)
        return Loss(bradley_terry_loss(scores) + self._centring * scores.sum(1).square(), pair_metrics(scores))
