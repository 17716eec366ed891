"""NF4 as operators, for torch.compile and torch.export: they use the same kernels, and keep no unpacked weight."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from curate_train.precision.nf4 import Packed, dequantize


@torch.library.custom_op("curate::nf4_matrix", mutates_args=())
def unpack(
    shape: Sequence[int], codes: Tensor, scales: Tensor, statistics: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return dequantize(from_held(shape, codes, scales, statistics), dtype).detach()


@unpack.register_fake
def _(shape: Sequence[int], codes: Tensor, scales: Tensor, statistics: Tensor | None, dtype: torch.dtype) -> Tensor:
    return codes.new_empty(shape, dtype=dtype)


@torch.library.custom_op("curate::nf4_product", mutates_args=())
def product(
    x: Tensor, shape: Sequence[int], codes: Tensor, scales: Tensor, statistics: Tensor | None, forwards: bool
) -> Tensor:
    """x @ weightᵀ if `forwards`, and else x @ weight, in the format of `x`."""
    weight = dequantize(from_held(shape, codes, scales, statistics), x.dtype)
    with torch.autocast(x.device.type, enabled=False):
        return x @ (weight.T if forwards else weight)


@product.register_fake
def _(x: Tensor, shape: Sequence[int], codes: Tensor, scales: Tensor, statistics: Any, forwards: bool) -> Tensor:
    return x.new_empty(x.shape[0], shape[0 if forwards else 1])


def from_held(shape: Sequence[int], codes: Tensor, scales: Tensor, statistics: Tensor | None) -> Packed:
    """From the integers that a layer holds."""
    if statistics is None:
        return Packed((shape[0], shape[1]), codes.data, scales.view(torch.float32))
    return Packed((shape[0], shape[1]), codes.data, scales.data, statistics.view(torch.float32))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.shape, *held, ctx.forwards = inputs
    ctx.save_for_backward(*held)


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    return product(upstream, ctx.shape, *ctx.saved_tensors, not ctx.forwards), None, None, None, None, None


product.register_autograd(_backward, setup_context=_remember)
