"""Cross-entropy of the next token: loss = −Σ log p(target | what precedes it in its sequence) / number of targets."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import Any

import pyarrow as pa
import torch
from torch import nn

from curate_train.data.batches import PaddingFreeBatch
from curate_train.forward.packed import PackedModel
from curate_train.objectives.objective import Loss, Objective, Pass, pass_limit, spans_within


class NextToken(Objective[PaddingFreeBatch]):
    def __init__(self, model: nn.Module, max_length: int | None, pass_tokens: int | None) -> None:
        self.model, self._packed = model, PackedModel(model)
        self._max_length, self._pass_tokens = max_length, pass_tokens

    def active(self) -> AbstractContextManager[Any]:
        return self._packed.active()

    def passes(self, micro_batches: Sequence[pa.RecordBatch]) -> list[Pass[PaddingFreeBatch]]:
        limit = pass_limit(self._pass_tokens, self._packed.device)
        passes = []
        for rows in micro_batches:
            batch = PaddingFreeBatch.from_rows(rows, self._max_length)
            self._packed.check_ids(batch.input_ids[0], batch.seq_lens, batch.origins)
            for _, part in cut_batch(batch, limit):
                passes.append(Pass(part, part.num_targets, part.input_ids.numel(), part.origins))
        return passes

    def loss(self, data: PaddingFreeBatch) -> Loss:
        ids, targets = data.input_ids[0], data.loss_mask[0].nonzero()[:, 0]
        logprobs = self._packed.logprobs(self._packed.states(ids, data.seq_lens, targets - 1), ids[targets])
        owners = torch.bucketize(targets, data.cu_seqlens[1:].long(), right=True).to(logprobs.device)
        return Loss(logprobs.new_zeros(len(data.seq_lens)).index_add(0, owners, -logprobs))


def cut_batch(batch: PaddingFreeBatch, limit: int | None) -> Iterator[tuple[slice, PaddingFreeBatch]]:
    """Parts of about `limit` tokens, each with the span of its sequences."""
    starts = (0, *accumulate(batch.seq_lens))
    for span in spans_within(batch.seq_lens, limit):
        tokens = slice(starts[span.start], starts[span.stop])
        ids, mask = batch.input_ids[:, tokens], batch.loss_mask[:, tokens]
        yield span, PaddingFreeBatch(ids, mask, batch.seq_lens[span], batch.origins[span])
