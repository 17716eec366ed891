"""What the loop asks of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import pyarrow as pa
import torch
from torch import Tensor, nn

Data = TypeVar("Data")
# A CPU gains no speed from longer passes, and their activations are most of its memory.
CPU_PASS_TOKENS = 1024


@dataclass(frozen=True)
class Pass(Generic[Data]):
    """The work of one forward and backward pass. `count` is its part of the step's denominator."""

    data: Data
    count: float
    tokens: int
    origins: Sequence[str]


@dataclass(frozen=True)
class Loss:
    """Sums, never means: the loop divides by totals over the whole step, on all ranks.

    `by_origin` has one term for each of the pass's origins. Each metric is a sum and its count.
    """

    by_origin: Tensor
    metrics: Mapping[str, tuple[Tensor | float, float]] = field(default_factory=dict)


class Objective(ABC, Generic[Data]):
    """`model` holds everything that trains."""

    model: nn.Module
    # Whether each of its passes calls the whole of `subject`, on tokens alone, as FSDP needs.
    can_spread = True

    @abstractmethod
    def active(self) -> AbstractContextManager[Any]:
        """Open for the whole run, once the model has its device and formats."""

    @abstractmethod
    def passes(self, micro_batches: Sequence[pa.RecordBatch]) -> list[Pass[Data]]:
        """This rank's work for one optimizer step. A micro-batch may have no rows."""

    @abstractmethod
    def loss(self, data: Data) -> Loss: ...

    @property
    def subject(self) -> nn.Module:
        """The user's model, where `model` has more in it."""
        return self.model

    def identity(self) -> dict[str, Any]:
        """What else must be the same for a checkpoint to belong to this run."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """What `state_dict` gave, on a resume."""


def pass_limit(pass_tokens: int | None, device: torch.device) -> int | None:
    return pass_tokens or (CPU_PASS_TOKENS if device.type == "cpu" else None)


def spans_within(sizes: Sequence[int], limit: int | None) -> list[slice]:
    """Cut items, in order, into few and even spans of at most `limit` in all. A larger item is a span of its own."""
    total = sum(sizes)
    even = total / -(-total // limit) if limit and total else total
    spans, start, held = [], 0, 0
    for place, size in enumerate(sizes):
        if held and limit and (held >= even or held + size > limit):
            spans.append(slice(start, place))
            start, held = place, 0
        held += size
    return [*spans, slice(start, len(sizes))] if sizes else []
