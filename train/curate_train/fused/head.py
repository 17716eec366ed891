"""The functions of losses/logprobs.py, through the Triton kernels where those are asked for.

The matrix products are the same in number: two for a frozen head, and four for one that trains.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from curate_train.fused.switch import uses_triton
from curate_train.losses import logprobs as plain
from curate_train.losses.logprobs import Head

# In BF16 that is 512 MiB, about what the plain way holds in its smaller tiles of FP32.
TILE_LOGITS = 1 << 28
# The backward pass takes many rows and few columns, so that it seldom adds to the weight's gradient twice.
_BACKWARD_ROWS = 16384
# Also what cuBLAS needs for its fast kernels, which an odd vocabulary would miss.
_MULTIPLE = 16


def token_logprobs(hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
    if not _suits(hidden, head, targets):
        return plain.token_logprobs(hidden, head, targets)
    return _apply(hidden, head, targets, None)


def token_logprobs_and_entropies(hidden: Tensor, head: Head, targets: Tensor) -> tuple[Tensor, Tensor]:
    if not _suits(hidden, head, targets):
        return plain.token_logprobs_and_entropies(hidden, head, targets)
    entropies = hidden.new_empty(len(hidden), dtype=torch.float32)
    return _apply(hidden, head, targets, entropies), entropies


def _suits(hidden: Tensor, head: Head, targets: Tensor) -> bool:
    return uses_triton("head", hidden, head.weight, targets)


def _apply(hidden: Tensor, head: Head, targets: Tensor, entropies: Tensor | None) -> Tensor:
    wants_gradient = torch.is_grad_enabled() and hidden.requires_grad
    with torch.autocast("cuda" if hidden.is_cuda else "cpu", enabled=False):
        result: Tensor = _TokenLogprobs.apply(hidden, *head, targets.contiguous(), wants_gradient, entropies)  # type: ignore[no-untyped-call]
    return result


def _spans(size: int, most: int) -> list[slice]:
    """Nearly equal spans, each a whole multiple but the last."""
    most = max(1, most // _MULTIPLE) * _MULTIPLE
    step = -(-size // (_MULTIPLE * -(-size // most))) * _MULTIPLE if size else most
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _operands(weight: Tensor, bias: Tensor | None, columns: slice, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    weight, bias = weight[columns].to(dtype), None if bias is None else bias[columns].to(dtype)
    if lacking := -len(weight) % _MULTIPLE:
        return pad(weight, (0, 0, 0, lacking)), None if bias is None else pad(bias, (0, lacking))
    return weight, bias


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: float,
        softcap: float | None,
        targets: Tensor,
        wants_gradient: bool,
        entropies: Tensor | None,
    ) -> Tensor:
        from curate_kernels.gpu.head import LIFT, scan

        ctx.head_trains, ctx.shaping = any(ctx.needs_input_grad[1:3]), (scale, softcap)
        slopes = hidden.new_empty(hidden.shape) if wants_gradient and not ctx.head_trains else None
        # With rows of another length, Triton would compile again for each alignment of the three.
        results = hidden.new_empty((3, len(hidden) + -len(hidden) % _MULTIPLE), dtype=torch.float32)[:, : len(hidden)]
        operands = _operands(weight, bias, slice(None), hidden.dtype)
        for rows in _spans(len(hidden), TILE_LOGITS // len(operands[0])):
            tile, own = linear(hidden[rows], *operands), None if entropies is None else entropies[rows]
            scan(tile, len(weight), targets[rows], scale, softcap, results[:, rows], own, slopes is not None)
            if slopes is not None:
                torch.mm(tile, operands[0], out=slopes[rows])
            del tile
        if ctx.head_trains:
            ctx.save_for_backward(hidden, weight, bias, targets, results)
        elif slopes is not None:
            ctx.save_for_backward(slopes, results[2] * (scale / LIFT))
        return results[0].clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        from curate_kernels.gpu.head import differentiate

        if not ctx.head_trains:
            slopes, factors = ctx.saved_tensors
            return slopes * (factors * upstream)[:, None], *[None] * 7
        hidden, weight, bias, targets, results = ctx.saved_tensors
        upstream = upstream.contiguous()
        of_hidden, of_weight, of_bias = (
            torch.zeros_like(each, dtype=torch.float32) if is_needed else None
            for each, is_needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        )
        scale, softcap = ctx.shaping
        for rows in _spans(len(hidden), _BACKWARD_ROWS):
            for columns in _spans(len(weight), TILE_LOGITS // (rows.stop - rows.start)):
                operands, count = _operands(weight, bias, columns, hidden.dtype), columns.stop - columns.start
                tile = linear(hidden[rows], *operands)
                differentiate(
                    tile, columns.start, len(weight), targets[rows], scale, softcap, results[:, rows], upstream[rows]
                )
                if of_hidden is not None:
                    of_hidden[rows].add_(tile @ operands[0])
                if of_weight is not None:
                    of_weight[columns].add_((tile.T @ hidden[rows])[:count])
                if of_bias is not None:
                    of_bias[columns].add_(tile.sum(0, dtype=torch.float32)[:count])
                del tile
        return of_hidden, of_weight, of_bias, *[None] * 5
