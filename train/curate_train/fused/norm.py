"""RMS normalisation that keeps only its input and one number a row, where autograd keeps three FP32 copies."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from curate_train.fused.remake import remakeable
from curate_train.fused.switch import gpu_layers, uses_triton
from curate_train.fused.threads import HAS_NUMBA, over_rows, suits_kernels

if HAS_NUMBA:
    from curate_kernels.cpu import layers


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """weight · x / sqrt(mean(x²) + epsilon), computed in FP32, in the format of `x`."""
    if torch.compiler.is_compiling():
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight).to(x.dtype)
    result = _RmsNorm.apply(x, weight, epsilon)  # type: ignore[no-untyped-call]
    return remakeable(result, partial(_again, epsilon), x, weight)


def _again(epsilon: float, x: Tensor, weight: Tensor) -> Tensor:
    return _normalise(x, weight, epsilon)[0]


def _suits_triton(x: Tensor, weight: Tensor) -> bool:
    return uses_triton("layers", x, weight) and x.shape[-1] == weight.numel() <= gpu_layers().WIDEST_NORM


def _normalise(x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    if _suits_triton(x, weight):
        y, inverses = gpu_layers().rms_norm(x.contiguous(), weight.contiguous(), epsilon)
        return y, inverses
    if suits_kernels(len(weight), x):
        y, inverses = x.new_empty(x.shape), x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
        over_rows(layers.rms_norm, x, x, weight.float(), epsilon, y, inverses)
        return y, inverses
    norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    inverses = norms.square_().div_(len(weight)).add_(epsilon).rsqrt_()
    return (x * inverses).mul_(weight).to(x.dtype), inverses


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        y, inverses = _normalise(x, weight, epsilon)
        ctx.save_for_backward(x, weight, inverses)
        return y

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverses = ctx.saved_tensors
        if _suits_triton(x, weight):
            parts = (each.contiguous() for each in (x, weight, inverses, upstream))
            return *gpu_layers().rms_norm_backward(*parts, ctx.needs_input_grad[1]), None
        of_weight = (x * inverses).mul_(upstream).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        if suits_kernels(len(weight), x, upstream):
            of_x = x.new_empty(x.shape)
            over_rows(layers.rms_norm_backward, x, x, weight.float(), inverses, upstream, of_x)
            return of_x, of_weight, None
        unit, of_unit = x * inverses, upstream * weight.float()
        along = (of_unit * unit).mean(-1, keepdim=True)
        return of_unit.addcmul_(unit, along, value=-1).mul_(inverses).to(x.dtype), of_weight, None
