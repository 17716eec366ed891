"""What the methods share whose change to a weight is a product of two thin matrices."""

from abc import abstractmethod
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear

from curate_train.adapters.layer import Adapter, is_frozen_and_plain, matrix
from curate_train.fused.projections import Projection, project


def uniform(rows: int, columns: int, generator: torch.Generator) -> Tensor:
    """As torch starts a linear layer."""
    return torch.empty(rows, columns).uniform_(-(columns**-0.5), columns**-0.5, generator=generator)


class LowRank(Adapter):
    """y = base(x) + scale · up down dropout(x)"""

    dropout: float = 0.0

    @abstractmethod
    def _factors(self) -> tuple[Tensor, Tensor, float]:
        """down, up and scale."""

    def _refer_to(self, name: str, companion: nn.Module) -> None:
        """As an attribute that is no submodule, so that the model holds and saves the companion once."""
        vars(self)[name] = companion

    def _projection(self, base: nn.Module) -> Projection | None:
        return self._fused(base)

    def _fused(self, base: Any) -> Projection | None:
        if torch.compiler.is_compiling() or (self.training and self.dropout) or not is_frozen_and_plain(base):
            return None
        return Projection(partial(matrix, base), base.bias, *self._factors())

    def forward(self, base: nn.Module, x: Tensor) -> Tensor:
        """The output of the linear layer `base` on `x`, with the adapter's term added."""
        if (projection := self._fused(base)) is not None:
            return project(x, [projection])[0]
        output: Tensor = base(x)
        return output + self._addition(dropout(x, self.dropout, self.training).to(output.dtype))

    def _addition(self, x: Tensor) -> Tensor:
        down, up, scale = self._factors()
        return linear(linear(x, down.to(x.dtype)), (up * scale).to(x.dtype))

    def _merged(self, weight: Tensor) -> Tensor:
        down, up, scale = self._factors()
        return torch.addmm(weight, up.float(), down.float(), alpha=scale)
