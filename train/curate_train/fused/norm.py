"""RMS normalisation that keeps only its input and one number a row, where autograd keeps three FP32 copies."""

from typing import Any

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """weight · x / sqrt(mean(x²) + epsilon), with the statistics in FP32."""
    result: Tensor = _RmsNorm.apply(x, weight, epsilon)  # type: ignore[no-untyped-call]
    return result


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = x.to(torch.float32, copy=True)
        inverse = (
            torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        )
        ctx.save_for_backward(x, weight, inverse)
        return wide.mul_(inverse).mul_(weight.float()).to(torch.promote_types(x.dtype, weight.dtype))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse = ctx.saved_tensors
        unit, upstream = x.to(torch.float32, copy=True).mul_(inverse), upstream.to(torch.float32, copy=True)
        of_weight = (upstream * unit).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        upstream *= weight.float()
        along = (upstream * unit).mean(-1, keepdim=True)
        return upstream.addcmul_(unit, along, value=-1).mul_(inverse).to(x.dtype), of_weight, None
