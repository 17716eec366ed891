"""Matrices as 8- or 4-bit integers with scales: w ≈ code · scale. Export and QAT both round here, so they agree.

torchao rounds. The packing is ours: its 4-bit tensors need a GPU, and the one that does not takes a byte for each code.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from curate.errors import CurateError, install_hint

# Divides the width of nearly every model, which 128 does not.
GROUP = 32
_SMALLEST_SCALE = 2.0**-100
# Narrowing moves arbitrary values by 0.0017 of their norm.
_NEARLY_BF16 = 0.0014


class Integers(NamedTuple):
    """8 bits: int8 codes, and a scale for each row. 4 bits: uint8, and a scale for each `GROUP` of a row.

    A byte then holds two codes plus 8, the first in its low half. Scales are BF16, [rows, groups].
    """

    codes: Tensor
    scales: Tensor


def require_torchao() -> Any:
    try:
        from torchao import quantization
    except ImportError as error:
        raise CurateError(f"Rounding to int8 or int4 needs torchao. {install_hint('quantize')}") from error
    return quantization


def _narrowed(matrix: Tensor) -> Tensor:
    """An FP32 master weight and its BF16 copy must get the same codes: training may see one, and export the other."""
    return matrix.detach().bfloat16().float()


def _round(values: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    ao, values = require_torchao(), values.contiguous()
    block, limits = (1, GROUP if bits == 4 else values.shape[1]), (-(1 << bits - 1), (1 << bits - 1) - 1)
    scales, zeros = ao.choose_qparams_affine(
        values, ao.MappingType.SYMMETRIC, block, torch.int8, *limits, _SMALLEST_SCALE, torch.bfloat16
    )
    return ao.quantize_affine(values, block, scales.float(), zeros, torch.int8, *limits), scales.view(len(values), -1)


def _scaled(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    # The product is exact in FP32, so it is rounded once at most. FP16 could not hold every scale.
    wide = torch.float32 if dtype == torch.float16 else dtype
    groups = codes.to(wide).unflatten(-1, (scales.shape[-1], -1))
    values: Tensor = groups.mul_(scales.to(wide)[..., None])
    return values.flatten(-2).to(dtype)


def pack(matrix: Tensor, bits: int) -> Integers:
    values, exact = _narrowed(matrix), matrix.detach().float()
    # A BF16 weight that was tuned a little lies nearer to BF16 than chance would have it. Narrowing would undo that.
    if (exact - values).norm() < _NEARLY_BF16 * exact.norm():
        values = exact
    codes, scales = _round(values, bits)
    if bits == 4:
        raised = (codes + 8).view(torch.uint8)
        codes = raised[:, ::2] | raised[:, 1::2] << 4
    return Integers(codes, scales)


def unpack(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Of a whole matrix, or of any choice of its rows."""
    if codes.dtype == torch.uint8:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).view(torch.int8).sub_(8)
    return _scaled(codes, scales, dtype)


# An operator of its own, since a compiler would drop the casts through BF16.
@torch.library.custom_op("curate::rounded", mutates_args=())
def rounded(rows: Tensor, bits: int) -> Tensor:
    """The values that packing and unpacking give. The gradient passes straight through."""
    if not rows.numel():
        return rows.clone()
    return _scaled(*_round(_narrowed(rows).reshape(-1, rows.shape[-1]), bits), rows.dtype).view(rows.shape)


rounded.register_fake(lambda rows, bits: rows.new_empty(rows.shape))
rounded.register_autograd(lambda _, upstream: (upstream, None))
