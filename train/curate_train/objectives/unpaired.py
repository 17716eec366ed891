"""KTO: single replies, each desirable or not, measured from how far the policy has drifted on unrelated replies."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from curate.buffers import to_numpy
from curate.schema import user_columns
from curate_train.data.replies import COMPLETION, PROMPT, Replies
from curate_train.data.sequences import wrong_row
from curate_train.forward.replies import reply_logprobs
from curate_train.loop import ranks
from curate_train.losses.preference import kto_loss
from curate_train.objectives.objective import Loss, Pass
from curate_train.objectives.reference import Reference, ReferenceTotals
from curate_train.objectives.replies import ReplyObjective

LABEL = "label"


class Judged(NamedTuple):
    replies: Replies
    desirable: Tensor
    reference: Tensor
    kl: float


def desirable_in(rows: pa.RecordBatch, threshold: float) -> Tensor:
    if LABEL not in rows.schema.names:
        columns = ", ".join(user_columns(rows.schema))
        raise wrong_row(rows, np.ones(1, bool), f"this row has no {LABEL}. The columns are: {columns}.")
    labels = rows.column(LABEL)
    is_flag = pa.types.is_boolean(labels.type)
    is_usable = is_flag or pa.types.is_integer(labels.type) or pa.types.is_floating(labels.type)
    if (unusable := to_numpy(labels.is_null(nan_is_null=True)) | (not is_usable)).any():
        found = labels[int(unusable.argmax())].as_py()
        raise wrong_row(rows, unusable, f"{LABEL} must be true, false or a score, not {found!r}.")
    return torch.tensor(to_numpy(labels) if is_flag else to_numpy(labels) >= threshold)


class Prospects(ReplyObjective[Judged]):
    reference: Reference

    def __init__(
        self,
        model: nn.Module,
        reference: Reference,
        beta: float,
        threshold: float,
        weights: tuple[float, float],
        max_length: int | None,
        **others: Any,
    ) -> None:
        super().__init__(model, reference, **others)
        self._beta, self._threshold, self._weights, self._max_length = beta, threshold, weights, max_length
        self._known = ReferenceTotals(reference)

    def passes(self, micro_batches: Sequence[pa.RecordBatch]) -> list[Pass[Judged]]:
        cuts = self.cut(micro_batches, [COMPLETION])
        own = [Replies.from_rows(rows, [COMPLETION], self._max_length) for rows, _ in cuts]
        labels = [desirable_in(rows, self._threshold) for rows, _ in cuts]
        known, kl = self._known.of(own), self._drift(micro_batches)
        return [
            Pass(Judged(replies, desirable, reference, kl), len(rows), tokens, replies.origins)
            for (rows, tokens), replies, desirable, reference in zip(cuts, own, labels, known, strict=True)
        ]

    @torch.no_grad()
    def _drift(self, micro_batches: Sequence[pa.RecordBatch]) -> float:
        """The mean log-ratio, at least 0, with each prompt of the whole step given the reply of the row before it."""
        strangers = [rows for rows, _ in self.cut(self._mismatched(micro_batches), [COMPLETION])]
        passes = [Replies.from_rows(rows, [COMPLETION]) for rows in strangers]
        total = sum(float(reply_logprobs(self.policy, replies).sum()) for replies in passes)
        with self.reference.in_use() as reference:
            total -= sum(float(reply_logprobs(reference, replies).sum()) for replies in passes)
        totals, counts = zip(*ranks.gather((total, sum(map(len, passes)))), strict=True)
        return max(0.0, sum(totals) / sum(counts)) if sum(counts) > 1 else 0.0

    def _mismatched(self, micro_batches: Sequence[pa.RecordBatch]) -> list[pa.RecordBatch]:
        """A borrowed reply is cut where it would pass the length that the rows themselves may have."""
        own: list[list[list[int]]] = [
            rows.column(COMPLETION).to_pylist() if len(rows) else [] for rows in micro_batches
        ]
        # A step's rows are dealt out a micro-batch at a time, to each rank in turn.
        dealt = [replies for turn in zip(*ranks.gather(own), strict=True) for replies in turn]
        everyone = [reply for replies in dealt for reply in replies]
        limit = min(filter(None, (self._max_length, self.policy.max_positions)), default=None)
        batches = []
        for number, rows in enumerate(micro_batches):
            if len(rows):
                first = sum(map(len, dealt[: number * ranks.world_size() + ranks.rank()]))
                borrowed = [
                    everyone[first + place - 1][: limit and limit - len(prompt)]
                    for place, prompt in enumerate(rows.column(PROMPT))
                ]
                batches.append(rows.set_column(rows.schema.get_field_index(COMPLETION), COMPLETION, pa.array(borrowed)))
        return batches

    def loss(self, data: Judged) -> Loss:
        logprobs = data.replies.totals(reply_logprobs(self.policy, data.replies))
        ratios, desirable = logprobs - data.reference.to(logprobs), data.desirable.to(logprobs.device)
        rewards, count, liked = self._beta * ratios.detach(), len(ratios), int(data.desirable.sum())
        side = (ratios.detach() - data.kl).sign()
        metrics: dict[str, tuple[Tensor | float, float]] = {
            "accuracy": (((torch.where(desirable, side, -side) + 1) / 2).sum(), count),
            "chosen_reward": ((rewards * desirable).sum(), liked),
            "rejected_reward": ((rewards * ~desirable).sum(), count - liked),
            "kl": (data.kl * count, count),
        }
        return Loss(kto_loss(ratios, desirable, data.kl, self._beta, self._weights), metrics)

    def state_dict(self) -> dict[str, Any]:
        return self._known.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._known.load_state_dict(state)
