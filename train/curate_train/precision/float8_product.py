"""A linear layer's three matrix products, each on two FP8 matrices.

Scales are powers of two, which change no mantissa: any two round a number alike, unless it underflows or is clamped.
A weight is scaled by its own largest magnitude at each call, and so may be swapped or gathered between calls.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from curate_train.precision.float8_config import FP8Format, FP8TrainingConfig
from curate_train.precision.float8_scales import scale_for

# cuBLAS takes only inner sizes and widths that are multiples of this.
MULTIPLE = 16
_DTYPES = {FP8Format.E4M3: torch.float8_e4m3fn, FP8Format.E5M2: torch.float8_e5m2}
# E5M2 has range to spare, and a gradient can jump from one step to the next.
_MARGINS = {FP8Format.E4M3: 1, FP8Format.E5M2: 6}
_EXPONENT = 0x7F800000


class Rounding(NamedTuple):
    """The numbers are tensors, as torch.compile cannot follow a float of dynamic value into a backward pass."""

    dtype: torch.dtype
    max_value: Tensor
    headroom: Tensor

    @classmethod
    def of(cls, kind: str, max_value: float, margin: int | None, device: torch.device) -> Self:
        kind = FP8Format(kind)
        numbers = max_value, 2 ** (_MARGINS[kind] if margin is None else margin)
        return cls(_DTYPES[kind], *(torch.tensor(each, dtype=torch.float32, device=device) for each in numbers))

    def scale(self, known: Tensor, own: Tensor) -> Tensor:
        """NaN where `own` is not finite: clamping would hide an infinity, and the step would be applied."""
        exact = scale_for(self.max_value, known * self.headroom, own)
        return torch.where(own.isfinite(), (exact.view(torch.int32) & _EXPONENT).view(torch.float32), torch.nan)

    def cast(self, values: Tensor, scale: Tensor) -> Tensor:
        """Row-major. Without the clamp, E5M2 overflows to infinity and E4M3 to NaN."""
        values = values.float() if values.dtype == torch.float16 else values
        scaled = (values * scale.to(values.dtype)).clamp_(-self.max_value, self.max_value)
        return scaled.to(self.dtype, memory_format=torch.contiguous_format)


class Roundings(NamedTuple):
    inputs: Rounding
    weights: Rounding
    gradients: Rounding

    @classmethod
    def of(cls, config: FP8TrainingConfig, device: torch.device) -> Self:
        return cls(
            Rounding.of(config.forward_format, config.forward_max_value, config.margin, device),
            Rounding.of(FP8Format.E4M3, FP8Format.E4M3.max_value, 0, device),
            Rounding.of(config.backward_format, config.backward_max_value, config.margin, device),
        )


def _largest_in_rows(matrix: Tensor) -> Tensor:
    return torch.maximum(matrix.amax(1, keepdim=True), -matrix.amin(1, keepdim=True)).float()


def _multiply(left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor, dtype: torch.dtype) -> Tensor:
    """left @ rightᵀ. Both are row-major, which gives cuBLAS the column-major second matrix that it needs."""
    return torch._scaled_mm(left, right.T, left_scale.reciprocal(), right_scale.reciprocal(), out_dtype=dtype)


def _along_tokens(matrix: Tensor) -> Tensor:
    """For the product that sums over the tokens. Those that are added are zero."""
    return pad(matrix.T, (0, -matrix.shape[0] % MULTIPLE)).contiguous()


class Product(torch.autograd.Function):
    """x @ weightᵀ + bias, in the dtype of x. It keeps x in FP8, if the weight trains, and no copy of the weight.

    `known` has the windows' largest input and gradient. Only the backward pass writes to `seen`, so no pass without one
    leaves a mark. `unpack` makes the weight, if it is quantised and `weight` is None.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        known: Tensor,
        seen: Tensor,
        roundings: Roundings,
        unpack: Callable[[torch.dtype], Tensor] | None,
    ) -> Tensor:
        inputs, weights, _ = roundings
        # With no history each token has its own scale, so that its rounding does not depend on its micro-batch.
        largest = _largest_in_rows(x)
        scales = inputs.scale(known[0], largest)
        common = inputs.scale(known[0], largest.nan_to_num(0, 0).amax())
        rest, narrow = common / scales, inputs.cast(x, scales)
        matrix = _matrix(weight, unpack, x.dtype)
        weight_scale = weights.scale(known.new_zeros(()), _largest_in_rows(matrix).amax())
        product = _multiply(narrow, weights.cast(matrix, weight_scale), common, weight_scale, x.dtype)
        kept = narrow if weight is not None and weight.requires_grad else None
        ctx.save_for_backward(kept, weight, weight_scale, common, rest, largest, known)
        # Not a saved tensor: another call's backward pass may write to it first.
        ctx.seen, ctx.roundings, ctx.unpack = seen, roundings, unpack
        if torch.compiler.is_compiling():
            # torch 2.11 silently gives a zero gradient to an output that was changed in place, or cast to no effect.
            output = product * rest if bias is None else product * rest + bias
            return output.to(x.dtype, copy=True)
        return product.mul_(rest) if bias is None else product.mul_(rest).add_(bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        narrow, weight, weight_scale, common, rest, inputs, known = ctx.saved_tensors
        (_, weights, rounding), gradients = ctx.roundings, _largest_in_rows(upstream)
        largest = gradients.amax()
        # Padding has no gradient, and how much there is depends on how the step was cut.
        counted = torch.where(gradients != 0, inputs, 0).amax()
        ctx.seen.copy_(torch.maximum(ctx.seen, torch.stack([counted, largest])))
        scale = rounding.scale(known[1], largest)
        of_x = of_weight = of_bias = None
        if ctx.needs_input_grad[0]:
            matrix = weights.cast(_matrix(weight, ctx.unpack, upstream.dtype).T, weight_scale)
            of_x = _multiply(rounding.cast(upstream, scale), matrix, scale, weight_scale, upstream.dtype)
        if ctx.needs_input_grad[1]:
            # The tokens' own scales cannot be taken out of a sum over tokens, so they go into the gradient.
            weighted = rounding.cast(upstream, scale * rest)
            of_weight = _multiply(_along_tokens(weighted), _along_tokens(narrow), scale, common, weight.dtype)
        if ctx.needs_input_grad[2]:
            of_bias = upstream.sum(0, dtype=torch.float32)
        return of_x, of_weight, of_bias, None, None, None, None


def _matrix(weight: Tensor | None, unpack: Any, dtype: torch.dtype) -> Tensor:
    """By way of `dtype`, in which FSDP sends it, so that a sharded model rounds as a whole one does."""
    matrix: Tensor = unpack(dtype) if weight is None else weight.to(dtype)
    return matrix
