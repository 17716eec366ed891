"""The attribute predictor's objective: loss = Σ (prediction − label)² / number of labels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from curate.buffers import offsets_of, to_arrow
from curate_train.data.sequences import sequences_of, wrong_row
from curate_train.forward.scores import Scorer
from curate_train.models.parts import evaluating
from curate_train.objectives.objective import Loss, Objective, Pass, pass_limit, spans_within
from curate_train.steering.attributes import values_of


class Labelled(NamedTuple):
    ids: Tensor
    lengths: list[int]
    origins: Sequence[str]
    labels: Tensor  # NaN where there is none.


class Regression(Objective[Labelled]):
    def __init__(self, model: nn.Module, names: Sequence[str], max_length: int | None, pass_tokens: int | None) -> None:
        self.model, self._scorer, self._names = model, Scorer(model), names
        self._max_length, self._pass_tokens = max_length, pass_tokens

    @contextmanager
    def active(self) -> Iterator[None]:
        with evaluating(self.model, training=True), self._scorer.active():
            yield

    def passes(self, micro_batches: Sequence[pa.RecordBatch]) -> list[Pass[Labelled]]:
        passes = []
        for batch in micro_batches:
            labels = values_of(batch, self._names)
            has_any = ~np.isnan(labels).all(1)
            rows, labels = batch.filter(to_arrow(has_any)), labels[has_any]
            ids, _, lengths, origins = sequences_of(rows, self._max_length)
            if len(lengths) != len(rows):
                odd = np.array([len(sequences_of(rows[n : n + 1], None).lengths) != 1 for n in range(len(rows))])
                raise wrong_row(rows, odd, "a row with attributes must hold one sequence: not a pack, and not none.")
            starts, sizes = offsets_of(lengths), lengths.tolist()
            for span in spans_within(sizes, pass_limit(self._pass_tokens, self._scorer.device)):
                own = torch.tensor(ids[starts[span.start] : starts[span.stop]])
                data = Labelled(own, sizes[span], origins[span], torch.tensor(labels[span], dtype=torch.float32))
                passes.append(Pass(data, int((~data.labels.isnan()).sum()), len(own), data.origins))
        return passes

    def loss(self, data: Labelled) -> Loss:
        scores, known = self._scorer.scores(data.ids, data.lengths, data.origins), ~data.labels.isnan()
        errors = (scores - data.labels.nan_to_num().to(scores.device)) * known.to(scores.device)
        totals, counts = errors.detach().abs().sum(0), known.sum(0).tolist()
        return Loss(
            errors.square().sum(1), {f"mae_{name}": (totals[n], counts[n]) for n, name in enumerate(self._names)}
        )
