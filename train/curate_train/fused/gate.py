"""SwiGLU that keeps its two inputs, and neither the activation nor the product."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from curate_train.fused.remake import remakeable
from curate_train.fused.switch import gpu_layers, uses_triton
from curate_train.fused.threads import HAS_NUMBA, over_rows, suits_kernels

if HAS_NUMBA:
    from curate_kernels.cpu import layers


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) · up"""
    if torch.compiler.is_compiling():
        return silu(gate) * up
    return remakeable(_SwiGlu.apply(gate, up), _product, gate, up)  # type: ignore[no-untyped-call]


def _suits_triton(gate: Tensor, up: Tensor) -> bool:
    return uses_triton("layers", gate, up) and gate.shape == up.shape and gate.dtype == up.dtype


def _product(gate: Tensor, up: Tensor) -> Tensor:
    if _suits_triton(gate, up):
        product: Tensor = gpu_layers().swiglu(gate.contiguous(), up.contiguous())
        return product
    if not suits_kernels(gate.shape[-1], gate, up):
        return silu(gate) * up
    y = gate.new_empty(gate.shape)
    over_rows(layers.swiglu, gate, gate, up, gate.shape[-1], y)
    return y


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _product(gate, up)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        if _suits_triton(gate, up):
            of_gate, of_up = gpu_layers().swiglu_backward(gate.contiguous(), up.contiguous(), upstream.contiguous())
            return of_gate, of_up
        if not suits_kernels(gate.shape[-1], gate, up, upstream):
            return torch.ops.aten.silu_backward(upstream * up, gate.to(upstream.dtype)), silu(gate) * upstream
        of_gate, of_up = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
        over_rows(layers.swiglu_backward, gate, gate, up, upstream, gate.shape[-1], of_gate, of_up)
        return of_gate, of_up
