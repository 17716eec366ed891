"""NF4 dequantisation in one pass: half a byte read and one value written, where torch makes five passes."""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import torch
import triton
import triton.language as tl
from torch import Tensor

# Blocks for each program. With blocks of 64 and four warps, a thread has four 16-byte stores of BF16 in flight.
_BLOCKS = 64


@triton.jit
def _decode(
    codes,
    scales,
    statistics,
    levels,
    scale_levels,
    out,
    count,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
):
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    real = block < count
    scale = tl.load(scales + block, mask=real, other=0)
    if statistics is not None:
        spread = tl.load(statistics + block // GROUP, mask=real, other=0)
        scale = tl.load(scale_levels + scale.to(tl.int32)) * spread + tl.load(statistics + tl.cdiv(count, GROUP))
    # A word of codes holds eight values, which in BF16 are one 16-byte store.
    word = block[:, None] * (BLOCK // 8) + tl.arange(0, BLOCK // 8)[None, :]
    eight = tl.load(codes + word, mask=real[:, None], other=0)
    place = tl.arange(0, 8)
    # Bytes are little-endian in the word, and the first value of a byte is its high half.
    code = (eight[:, :, None] >> ((place ^ 1) * 4)[None, None, :]) & 15
    values = tl.load(levels + code) * scale[:, None, None]
    tl.store(
        out + word[:, :, None] * 8 + place[None, None, :], values.to(out.dtype.element_ty), mask=real[:, None, None]
    )


def decode(
    codes: Tensor,
    scales: Tensor,
    statistics: Tensor | None,
    levels: Tensor,
    scale_levels: Tensor,
    group: int,
    out: Tensor,
) -> None:
    """Fill `out`, which has a row for each block. The tensors are contiguous.

    With `statistics`, each scale is a byte that stands for its level · its group's range + an offset.
    """
    count, block = out.shape
    if codes.storage_offset() % 4:
        codes = codes.clone()
    with torch.cuda.device_of(out):
        # A fused multiply-add would round a scale once where torch rounds it twice.
        _decode[(triton.cdiv(count, _BLOCKS),)](
            codes.view(torch.int32), scales, statistics, levels, scale_levels, out, count,
            BLOCKS=_BLOCKS, BLOCK=block, GROUP=group, num_warps=4, enable_fp_fusion=False,
        )  # fmt: skip
