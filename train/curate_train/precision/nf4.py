"""NF4 (Dettmers et al., 2023): each value is one of 16 levels times the largest magnitude in its block of 64.

The levels, the packing and the second quantisation of the scales are those of bitsandbytes, so files pass between us.
A CPU has compiled kernels for FP32 and BF16, and a GPU can unpack with Triton. All else takes plain torch.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from curate_kernels import NF4_BLOCK
from curate_train.fused.switch import uses_triton
from curate_train.fused.threads import HAS_NUMBA, flat, over_rows, suits_kernels

if HAS_NUMBA:
    from curate_kernels.cpu import nf4 as kernels

BLOCK = NF4_BLOCK
# How many scales share a range, under double quantisation.
GROUP = 256
_NORMAL_QUANTILES = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


@cache
def levels(device: torch.device) -> Tensor:
    return torch.tensor(_NORMAL_QUANTILES, dtype=torch.float32, device=device)


@cache
def scale_levels(device: torch.device) -> Tensor:
    """The 256 dynamic levels of Dettmers (2016): 64 in the top decade of each sign, and half as many in each below."""
    decades = []
    for decade in range(7):
        edges = torch.linspace(0.1, 1, 2**decade + 1, dtype=torch.float32, device="cpu")
        decades.append(_midpoints(edges) * 10 ** (decade - 6))
    positive = torch.cat(decades)
    return torch.cat([-positive.flip(0), positive.new_zeros(1), positive, positive.new_ones(1)]).to(device)


class Packed(NamedTuple):
    """A matrix in NF4, row after row, filled up to a whole block.

    With double quantisation `scales` are bytes, each standing for its level · its group's range + an offset, and
    `statistics` has the ranges and then the offset. Without, they are FP32.
    """

    shape: tuple[int, int]
    codes: Tensor
    scales: Tensor
    statistics: Tensor | None = None


def quantize(weight: Tensor, double_quant: bool = True) -> Packed:
    blocks = _in_rows(weight.detach(), BLOCK)
    scales = _largest(blocks)
    if suits_kernels(BLOCK, blocks):
        codes = torch.empty(blocks.numel() // 2, dtype=torch.uint8, device="cpu")
        over_rows(kernels.encode, blocks, blocks, _inverse(scales), _midpoints(levels(blocks.device)), codes)
    else:
        high, low = _nearest(blocks, scales, levels(blocks.device)).view(-1, 2).unbind(1)
        codes = high << 4 | low
    shape = (weight.shape[0], weight.shape[1])
    if not double_quant:
        return Packed(shape, codes, scales)
    # Summed in FP64, so that the order of the sum, and so the device and its threads, hardly matter.
    offset = scales.mean(0, keepdim=True, dtype=torch.float64).float()
    groups = _in_rows(scales - offset, GROUP)
    ranges = _largest(groups)
    narrow = _nearest(groups, ranges, scale_levels(groups.device)).view(-1)[: len(scales)]
    return Packed(shape, codes, narrow, torch.cat([ranges, offset]))


def dequantize(packed: Packed, dtype: torch.dtype) -> Tensor:
    """Computed in FP32, and rounded once."""
    device = packed.codes.device
    blocks = torch.empty(len(packed.scales), BLOCK, dtype=dtype, device=device)
    if uses_triton("nf4", blocks, packed.codes, packed.scales):
        from curate_kernels.gpu.nf4 import decode

        decode(packed.codes, packed.scales, packed.statistics, levels(device), scale_levels(device), GROUP, blocks)
        return _as_matrix(blocks, packed.shape)
    if not suits_kernels(BLOCK, blocks):
        return plain_dequantize(packed, dtype)
    scales = flat(packed.scales)
    if packed.statistics is not None:
        narrow, scales = scales, flat(blocks.new_empty(len(blocks), dtype=torch.float32))
        kernels.decode_scales(narrow, flat(scale_levels(device)), flat(packed.statistics), GROUP, scales)
    values = flat(blocks)
    over_rows(kernels.decode, blocks, values, packed.codes, scales, levels(device), values)
    return _as_matrix(blocks, packed.shape)


def plain_dequantize(packed: Packed, dtype: torch.dtype) -> Tensor:
    scales, device = packed.scales, packed.codes.device
    if packed.statistics is not None:
        ranges = packed.statistics[:-1].repeat_interleave(GROUP)[: len(scales)]
        scales = scale_levels(device)[scales.int()] * ranges + packed.statistics[-1]
    blocks = _pairs(device).index_select(0, packed.codes.int()).view(torch.float32).view(-1, BLOCK)
    return _as_matrix(blocks.mul_(scales[:, None]).to(dtype), packed.shape)


@cache
def _pairs(device: torch.device) -> Tensor:
    """The two levels of each byte, as one item to gather."""
    return torch.cartesian_prod(*[levels(torch.device("cpu"))] * 2).view(torch.int64).view(-1).to(device)


def _in_rows(values: Tensor, width: int) -> Tensor:
    values = values.reshape(-1)
    return (pad(values, (0, lacking)) if (lacking := -len(values) % width) else values).view(-1, width)


def _as_matrix(blocks: Tensor, shape: tuple[int, int]) -> Tensor:
    count = shape[0] * shape[1]
    return (blocks if blocks.numel() == count else blocks.view(-1)[:count]).view(shape)


def _largest(rows: Tensor) -> Tensor:
    return torch.maximum(rows.amax(1), -rows.amin(1)).float().abs()


def _inverse(scales: Tensor) -> Tensor:
    return 1 / scales.clamp(min=torch.finfo(torch.float32).tiny)


def _midpoints(values: Tensor) -> Tensor:
    return (values[1:] + values[:-1]) / 2


def _nearest(rows: Tensor, scales: Tensor, table: Tensor) -> Tensor:
    return torch.bucketize(rows * _inverse(scales)[:, None], _midpoints(table), out_int32=True).to(torch.uint8)
