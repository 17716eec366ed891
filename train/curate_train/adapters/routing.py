"""Adapters chosen for one call, in one thread, without changing the model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

# While set, it gives each adapted layer's output.
route: ContextVar[Callable[[Any, Tensor], Tensor] | None] = ContextVar("route", default=None)


@contextmanager
def per_row(model: Any, names: Sequence[str | None]) -> Iterator[None]:
    """Each row of the batch goes through the adapter that it names, or with None through none."""

    def output(layer: Any, x: Tensor) -> Tensor:
        base, rows = layer.base_layer, zip(names, x.split(1), strict=True)
        return torch.cat([layer.adapters[n](base, row) if n in layer.adapters else base(row) for n, row in rows])

    token = route.set(output)
    try:
        yield
    finally:
        route.reset(token)
