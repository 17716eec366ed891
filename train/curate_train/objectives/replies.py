"""What the objectives on replies share: the policy, its reference, and cutting rows into passes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import pyarrow as pa
from torch import nn

from curate_train.data.replies import PROMPT, token_lists
from curate_train.forward.packed import PackedModel
from curate_train.models.parts import evaluating
from curate_train.objectives.objective import Data, Objective, pass_limit, spans_within
from curate_train.objectives.reference import Reference


class ReplyObjective(Objective[Data]):
    """Without `dropout`, the policy and a reference with its weights give the same numbers."""

    def __init__(
        self, model: nn.Module, reference: Reference | None, pass_tokens: int | None, dropout: bool = False
    ) -> None:
        self.model, self.policy, self.reference = model, PackedModel(model), reference
        self._pass_tokens, self._dropout = pass_tokens, dropout

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(evaluating(self.model, training=self._dropout))
            stack.enter_context(self.policy.active())
            if self.reference is not None:
                stack.enter_context(self.reference.active(self.policy))
            yield

    def identity(self) -> dict[str, Any]:
        return {} if self.reference is None else self.reference.identity()

    @property
    def pass_limit(self) -> int | None:
        return pass_limit(self._pass_tokens, self.policy.device)

    def cut(self, micro_batches: Sequence[pa.RecordBatch], columns: Sequence[str]) -> list[tuple[pa.RecordBatch, int]]:
        return cut_rows(micro_batches, columns, self.pass_limit)


def cut_rows(
    micro_batches: Sequence[pa.RecordBatch], columns: Sequence[str], limit: int | None
) -> list[tuple[pa.RecordBatch, int]]:
    """The rows of each pass, and its tokens: those of each row's prompt and replies."""
    passes = []
    for rows in filter(len, micro_batches):
        sizes = [token_lists(rows, name).lengths.tolist() for name in (PROMPT, *columns)]
        tokens = list(map(sum, zip(*sizes, strict=True)))
        passes += [(rows[span], sum(tokens[span])) for span in spans_within(tokens, limit)]
    return passes
