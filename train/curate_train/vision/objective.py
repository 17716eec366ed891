"""The policy loss on prompts with images. Only the forward pass, and where passes are cut, differ from text's."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from curate.buffers import to_numpy
from curate_train.data.replies import PROMPT, token_lists
from curate_train.forward.packed import PackedModel
from curate_train.objectives.objective import spans_within
from curate_train.objectives.policy_gradient import PolicyGradient, Trial
from curate_train.rollouts import experience
from curate_train.vision.prompts import ImagePrompts
from curate_train.vision.sight import Sight


class VisionPolicyGradient(PolicyGradient):
    """`second` is the reference's model, if it has one of its own."""

    def __init__(self, model: nn.Module, second: nn.Module | None, prompts: ImagePrompts, **others: Any) -> None:
        super().__init__(model, **others)
        self.prompts = prompts
        self.sights = {each: Sight(each, prompts) for each in (model, second) if each is not None}

    @contextmanager
    def active(self) -> Iterator[None]:
        with super().active():
            for sight in self.sights.values():
                sight.try_out()
            yield

    def identity(self) -> dict[str, Any]:
        return super().identity() | self.prompts.identity()

    def _spans(self, rows: pa.RecordBatch) -> list[slice]:
        """Whole groups, as each pass computes its images anew. One is cut only if its completions pass the limit."""
        lengths, prompts = experience.completion_lengths(rows), token_lists(rows, PROMPT).lengths
        edges = [0, *(np.flatnonzero(np.diff(to_numpy(rows.column(experience.GROUP)))) + 1).tolist(), len(rows)]
        pieces = [
            slice(first + span.start, first + span.stop)
            for first, end in pairwise(edges)
            for span in spans_within(lengths[first:end].tolist(), self.pass_limit)
        ]
        if self.sights[self.model].encoder_trains and self.pass_limit:
            # An encoder's activations for one image outweigh those of a whole pass of text.
            return pieces
        sizes = [int(prompts[piece.start] + lengths[piece].sum()) for piece in pieces]
        return [slice(pieces[span][0].start, pieces[span][-1].stop) for span in spans_within(sizes, self.pass_limit)]

    def _states(self, model: PackedModel, trial: Trial) -> Tensor:
        rows, replies, _ = trial
        if experience.IMAGES not in rows.schema.names:
            return super()._states(model, trial)
        model.check_ids(replies.input_ids, replies.lengths, replies.origins)
        column = rows.column(experience.IMAGES)
        groups = column.indices.to_pylist()
        files = {group: column.dictionary[group].as_py() for group in set(groups)}
        # An image token that the policy wrote is an ordinary token, as it was in sampling.
        pieces = replies.input_ids.split(
            torch.stack([replies.prompt_lengths, replies.reply_lengths], 1).ravel().tolist()
        )
        with self.sights[model.model].showing(pieces[::2], [files[group] for group in groups]) as prompts:
            ids = torch.cat([piece for pair in zip(prompts, pieces[1::2], strict=True) for piece in pair])
            return model.states(ids, replies.lengths, replies.targets - 1)
