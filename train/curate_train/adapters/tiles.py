"""The low-rank terms of many adapters on one layer, as two batched products.

Rows are dealt into tiles of equal size, each with one adapter. No product mixes two adapters, so not even a weight that
is infinite reaches another's rows.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

# From this many tokens a row, copying each row's factors costs less than moving its activations.
_LONG_ROW = 32
# Up to this many tokens, a CPU takes longer to set up a BF16 product than to do it in FP32.
_FEW_TOKENS = 8


class Factors(NamedTuple):
    """They add scale · x @ downᵀ @ upᵀ."""

    down: Tensor
    up: Tensor
    scale: float


class Tiles(NamedTuple):
    """`owners` has each tile's adapter. `rows` fills the tiles, and `places` finds each row again, if any moves."""

    owners: Sequence[int]
    rows: Tensor | None = None
    places: Tensor | None = None


def deal(owners: Sequence[int], tokens_a_row: int, device: torch.device) -> Tiles:
    """Short rows take at most two tiles for each adapter, however they are ordered and however unevenly shared."""
    size, count = math.gcd(*(len(list(run)) for _, run in groupby(owners))), len(set(owners))
    if len(owners) <= 2 * count * size or tokens_a_row >= _LONG_ROW:
        return Tiles(owners[::size])
    size, members = -(-len(owners) // count), defaultdict(list)
    for row, owner in enumerate(owners):
        members[owner].append(row)
    rows: list[int] = []
    for own in members.values():
        rows += own + own[-1:] * (-len(own) % size)
    places = {row: place for place, row in enumerate(rows)}
    return Tiles(
        [owners[row] for row in rows[::size]],
        torch.tensor(rows, device=device),
        torch.tensor([places[row] for row in range(len(owners))], device=device),
    )


class Stack:
    """Each tile's factors, in the format for outputs like `y`. Lower ranks, and absent adapters, are zeros."""

    def __init__(self, tiles: Tiles, factors: Sequence[Factors | None], y: Tensor) -> None:
        self._tiles = tiles
        dtype = y.dtype
        present = [each for each in factors if each is not None]
        if len(factors) == 1:
            down, up, self._scale = present[0].down[None], present[0].up[None], present[0].scale
            if y.is_cpu and dtype.itemsize < 4 and y.numel() <= _FEW_TOKENS * y.shape[-1]:
                dtype = torch.float32
        else:
            widest = max(present, key=lambda each: len(each.down))
            padded = [_padded(each, widest) for each in factors]
            down, up = torch.stack([each.down for each in padded]), torch.stack([each.up for each in padded])
            self._scale = widest.scale
            if any(each.scale != widest.scale for each in padded):
                down, self._scale = down * down.new_tensor([each.scale for each in padded])[:, None, None], 1.0
        self._down, self._up = down.to(y.device, dtype).mT, up.to(y.device, dtype).mT

    def added(self, x: Tensor, y: Tensor) -> Tensor:
        """`y`, the base layer's output for `x`, with the terms. It is changed in place where that is safe."""
        (count, inputs, _), (_, rows, places) = self._down.shape, self._tiles
        if y.requires_grad or not y.is_contiguous():
            y = y.clone(memory_format=torch.contiguous_format)
        if rows is not None and places is not None:
            x = x.reshape(len(places), -1).index_select(0, rows)
        image = torch.bmm(x.reshape(count, -1, inputs).to(self._down.dtype), self._down)
        if rows is None and y.dtype == self._up.dtype:
            y.view(count, -1, y.shape[-1]).baddbmm_(image, self._up, alpha=self._scale)
            return y
        terms = torch.bmm(image, self._up)
        if rows is not None and places is not None:
            terms = terms.view(len(rows), -1).index_select(0, places)
        return y.add_(terms.view_as(y), alpha=self._scale)


def _padded(factors: Factors | None, widest: Factors) -> Factors:
    if factors is None:
        return Factors(torch.zeros_like(widest.down), torch.zeros_like(widest.up), widest.scale)
    if lacking := widest.down.shape[0] - factors.down.shape[0]:
        return Factors(pad(factors.down, (0, 0, 0, lacking)), pad(factors.up, (0, lacking)), factors.scale)
    return factors
