"""Virtual tokens, which stand before every sequence: their place in a flat row, and in a padded batch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from curate_train.forward.layout import Layout


def position_limit(config: Any) -> int | None:
    """Rotary positions go on without end. A table of them does not."""
    limit = None if hasattr(config, "rope_parameters") else getattr(config, "max_position_embeddings", None)
    return int(limit) if limit and limit > 0 else None


class VirtualTokens(ABC):
    """What `PackedModel` needs of an adapter that has them."""

    count: int

    @abstractmethod
    def lead(self, ids: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
        """The row with room for the virtual tokens, once for all runs. Any new ids come first."""


@dataclass(frozen=True)
class Slots:
    """Where the virtual tokens go in each row: after its left padding, so that this changes no distance or window.

    `taken` is [rows, count + tokens], and true at the virtual ones.
    """

    taken: Tensor

    @classmethod
    def after(cls, padding: Tensor, count: int, tokens: int) -> Self:
        rank = torch.arange(count + tokens, device=padding.device) - padding[:, None]
        return cls((rank >= 0) & (rank < count))

    def write(self, virtual: Tensor, rows: Tensor) -> Tensor:
        """`rows` of [rows, count + tokens, ...], with `virtual` of [count, ...] in the slots of each."""
        return rows.masked_scatter(self._mask_for(rows), virtual.to(rows).expand(len(rows), *virtual.shape))

    def widen(self, rows: Tensor, fill: float = 0) -> Tensor:
        """From [rows, tokens, ...] to [rows, count + tokens, ...]."""
        wide = rows.new_full((*self.taken.shape, *rows.shape[2:]), fill)
        return wide.masked_scatter(~self._mask_for(wide), rows.expand(len(wide), *rows.shape[1:]))

    def _mask_for(self, rows: Tensor) -> Tensor:
        return self.taken.view(*self.taken.shape, *[1] * (rows.ndim - 2)).to(rows.device)
