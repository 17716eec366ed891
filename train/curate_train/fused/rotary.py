"""Rotary positions in one pass over queries and keys, where autograd makes about sixteen."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from curate_train.fused.switch import gpu_layers, uses_triton
from curate_train.fused.threads import HAS_NUMBA, over_rows, suits_kernels

if HAS_NUMBA:
    from curate_kernels.cpu import layers


def rotate_pair(
    own: Callable[..., Any], query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *more: Any, **options: Any
) -> Any:
    """x · cos + (−second half, first half) · sin, for [batch, heads, tokens, width]. Other calls go to `own`."""
    if torch.compiler.is_compiling():
        return own(query, key, cos, sin, *more, **options)
    fits = query.ndim == 4 and cos.shape == (query.shape[0], *query.shape[2:]) == (key.shape[0], *key.shape[2:])
    if more or options or not fits or cos.requires_grad:
        return own(query, key, cos, sin, *more, **options)
    if uses_triton("layers", query, key, cos, sin) and sin.shape == cos.shape and query.shape[-1] % 2 == 0:
        return _RotateBoth.apply(query, key, cos.contiguous(), sin.contiguous())  # type: ignore[no-untyped-call]
    if not suits_kernels(query.shape[-1] // 2, query, key):
        return own(query, key, cos, sin)
    return tuple(_Rotate.apply(x.transpose(1, 2), cos, sin).transpose(1, 2) for x in (query, key))  # type: ignore[no-untyped-call]


def _mix(x: Tensor, own: Tensor, *other: Tensor) -> Tensor:
    y = x.new_empty(x.shape)
    factors = own.float(), torch.cat(other, -1).float()
    over_rows(layers.mix_halves, x.flatten(2), x, *factors, x.shape[2], x.shape[3] // 2, y)
    return y


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first, second = sin.chunk(2, -1)
        return _mix(x, cos, -first, second)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        first, second = sin.chunk(2, -1)
        return _mix(upstream, cos, second, -first), None, None


def _launch(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> tuple[Tensor, Tensor]:
    query, key = gpu_layers().rotate(*(x.transpose(1, 2).contiguous() for x in (query, key)), cos, sin, backward)
    return query.transpose(1, 2), key.transpose(1, 2)


class _RotateBoth(torch.autograd.Function):
    """In one launch, as a small model on a GPU waits for its launches more than for their work."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return _launch(query, key, cos, sin, backward=False)

    @staticmethod
    def backward(ctx: Any, of_query: Tensor, of_key: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return *_launch(of_query, of_key, cos, sin, backward=True), None, None
