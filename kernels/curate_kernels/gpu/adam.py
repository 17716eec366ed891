"""One step of Adam8bit in place. A program holds one block in registers, so each byte is read and written once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from curate_kernels.cpu import adam_format
from curate_kernels.cpu.adam_format import Factors

# A larger block does not fit a program's registers.
LARGEST_BLOCK = 4096
_PER_WARP = 256

_M_TOP, _M_RANGE = tl.constexpr(float(adam_format.M_TOP)), tl.constexpr(adam_format.M_RANGE)
_V_TOP, _V_RANGE = tl.constexpr(float(adam_format.V_TOP)), tl.constexpr(adam_format.V_RANGE)
_V_LEAST, _LEAST_SCALE = tl.constexpr(float(adam_format.V_LEAST)), tl.constexpr(adam_format.LEAST_SCALE)
_PERIOD, _BY_INDEX = tl.constexpr(adam_format.PERIOD), tl.constexpr(adam_format.BY_INDEX)


@triton.jit  # type: ignore[untyped-decorator]
def _m_code(scaled: tl.tensor, dither: tl.tensor) -> tl.tensor:
    size = tl.abs(scaled)
    low = tl.floor(tl.sqrt(size))
    code = tl.minimum(tl.where(size > low * low + dither * (2.0 * low + 1.0), low + 1.0, low), _M_TOP)
    return tl.where(scaled < 0.0, -code, code).to(tl.int32).to(tl.int8)


@triton.jit  # type: ignore[untyped-decorator]
def _v_code(scaled: tl.tensor, dither: tl.tensor) -> tl.tensor:
    low = tl.floor(tl.sqrt(tl.sqrt(scaled)))
    high = low + 1.0
    below, above = (low * low) * (low * low), (high * high) * (high * high)
    code = tl.minimum(tl.where(scaled > below + dither * (above - below), high, low), _V_TOP)
    return tl.where(scaled > 0.0, tl.maximum(code, _V_LEAST), 0.0).to(tl.int32).to(tl.uint8)


@triton.jit(do_not_specialize=["phase"])  # type: ignore[untyped-decorator]
def adam_update(  # type: ignore[no-untyped-def]
    gradient,
    weight,
    m_codes,
    v_codes,
    scales,
    count,
    phase,
    beta1,
    gain1,
    beta2,
    gain2,
    decay,
    rate,
    eps,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
):
    block, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    at = block * BLOCK + lanes
    inside = (lanes < BLOCK) & (at < count)
    g = tl.load(gradient + at, inside, other=0.0).to(tl.float32)
    w = tl.load(weight + at, inside, other=0.0).to(tl.float32)
    m = tl.load(m_codes + at, inside, other=0).to(tl.float32)
    v = tl.load(v_codes + at, inside, other=0).to(tl.float32)
    m = m * tl.abs(m) * (tl.load(scales + 2 * block) * beta1 / _M_RANGE) + g * gain1
    v = (v * v) * (v * v) * (tl.load(scales + 2 * block + 1) * beta2 / _V_RANGE) + g * gain2 * g
    # Every warp has read the old scales by the time that these reductions end.
    m_scale, v_scale = tl.maximum(tl.max(tl.abs(m), 0), _LEAST_SCALE), tl.maximum(tl.max(v, 0), _LEAST_SCALE)
    dither = ((phase + at * _BY_INDEX) & (_PERIOD - 1)).to(tl.int32).to(tl.float32) * (1.0 / _PERIOD)
    tl.store(weight + at, (w * decay - m * rate / (tl.sqrt(v) + eps)).to(weight.dtype.element_ty), inside)
    tl.store(m_codes + at, _m_code(m * (_M_RANGE / m_scale), dither), inside)
    tl.store(v_codes + at, _v_code(v * (_V_RANGE / v_scale), dither), inside)
    tl.store(scales + 2 * block, m_scale)
    tl.store(scales + 2 * block + 1, v_scale)


def update(
    gradient: Tensor,
    weight: Tensor,
    m_codes: Tensor,
    v_codes: Tensor,
    scales: Tensor,
    block_size: int,
    phase: int,
    factors: Factors,
) -> None:
    """All are contiguous. `scales` is [blocks, 2], and the rest are flat."""
    width = triton.next_power_of_2(block_size)
    shape = {"BLOCK": block_size, "WIDTH": width, "num_warps": max(1, width // _PER_WARP)}
    with torch.cuda.device_of(weight):
        adam_update[(len(scales),)](
            gradient, weight, m_codes, v_codes, scales, len(weight), phase, *map(float, factors), **shape
        )
