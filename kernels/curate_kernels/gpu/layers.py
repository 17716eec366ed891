"""RMS normalisation, SwiGLU and rotary positions, each one pass over memory in either direction, computed in FP32.

All tensors are contiguous. The number of tokens changes with every pack, so no kernel is compiled for one.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import torch
import triton
import triton.language as tl
from torch import Tensor

# A row of a norm must fit in a block's registers.
WIDEST_NORM = 8192
_ELEMENTS = 2048
# Where the norm's weight trains, a program adds up its gradient over so many tiles before it writes it.
_TILES = 16
_HEADS = 8


def _above(count: int, each: int) -> int:
    """triton.cdiv takes microseconds to call, which adds up over a model's layers."""
    return -(-count // each)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


@triton.jit(do_not_specialize=["count"])
def _norm(x, weight, y, inverses, count, epsilon, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    place, real = row[:, None] * WIDTH + column[None, :], (row < count)[:, None] & (column < WIDTH)[None, :]
    values = tl.load(x + place, mask=real, other=0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)
    gains = tl.load(weight + column, mask=column < WIDTH, other=0).to(tl.float32)
    tl.store(inverses + row, inverse, mask=row < count)
    tl.store(y + place, (values * inverse[:, None] * gains[None, :]).to(y.dtype.element_ty), mask=real)


@triton.jit(do_not_specialize=["count"])
def _norm_backward(
    x, weight, inverses, upstream, of_x, of_weight, count,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    gains = tl.load(weight + column, mask=column < WIDTH, other=0).to(tl.float32)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(TILES):
        row = (program * TILES + tile) * ROWS + tl.arange(0, ROWS)
        place, real = row[:, None] * WIDTH + column[None, :], (row < count)[:, None] & (column < WIDTH)[None, :]
        inverse = tl.load(inverses + row, mask=row < count, other=0)[:, None]
        unit = tl.load(x + place, mask=real, other=0).to(tl.float32) * inverse
        given = tl.load(upstream + place, mask=real, other=0).to(tl.float32)
        total += given * unit
        of_unit = given * gains[None, :]
        along = tl.sum(of_unit * unit, 1)[:, None] / WIDTH
        tl.store(of_x + place, ((of_unit - unit * along) * inverse).to(of_x.dtype.element_ty), mask=real)
    if of_weight is not None:
        tl.store(of_weight + program * WIDTH + column, tl.sum(total, 0), mask=column < WIDTH)


def _tile_of_norm(width: int) -> dict[str, int]:
    block = _power_of_two(width)
    return {"WIDTH": width, "ROWS": max(1, _ELEMENTS // block), "BLOCK": block, "num_warps": max(4, block // 512)}


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """With each row's 1 / sqrt(mean(x²) + epsilon)."""
    y, inverses = torch.empty_like(x), x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    count, tile = inverses.numel(), _tile_of_norm(x.shape[-1])
    with torch.cuda.device_of(x):
        _norm[(_above(count, tile["ROWS"]),)](x, weight, y, inverses, count, epsilon, **tile)
    return y, inverses


def rms_norm_backward(
    x: Tensor, weight: Tensor, inverses: Tensor, upstream: Tensor, weight_trains: bool
) -> tuple[Tensor, Tensor | None]:
    count, tile, tiles = inverses.numel(), _tile_of_norm(x.shape[-1]), _TILES if weight_trains else 1
    programs = _above(count, tile["ROWS"] * tiles)
    of_x, parts = torch.empty_like(x), inverses.new_empty(programs, x.shape[-1]) if weight_trains else None
    with torch.cuda.device_of(x):
        _norm_backward[(programs,)](x, weight, inverses, upstream, of_x, parts, count, TILES=tiles, **tile)
    return of_x, None if parts is None else parts.sum(0)


@triton.jit
def _gate(gate, up, y, count, BLOCK: tl.constexpr):
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gates = tl.load(gate + place, mask=place < count).to(tl.float32)
    ups = tl.load(up + place, mask=place < count).to(tl.float32)
    tl.store(y + place, (gates / (1 + tl.exp(-gates)) * ups).to(y.dtype.element_ty), mask=place < count)


@triton.jit
def _gate_backward(gate, up, upstream, of_gate, of_up, count, BLOCK: tl.constexpr):
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real = place < count
    gates = tl.load(gate + place, mask=real).to(tl.float32)
    ups = tl.load(up + place, mask=real).to(tl.float32)
    share = 1 / (1 + tl.exp(-gates))
    given = tl.load(upstream + place, mask=real).to(tl.float32) * share
    tl.store(of_up + place, (given * gates).to(of_up.dtype.element_ty), mask=real)
    tl.store(of_gate + place, (given * ups * (1 + gates * (1 - share))).to(of_gate.dtype.element_ty), mask=real)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    y, count = torch.empty_like(gate), gate.numel()
    with torch.cuda.device_of(gate):
        _gate[(_above(count, _ELEMENTS),)](gate, up, y, count, BLOCK=_ELEMENTS)
    return y


def swiglu_backward(gate: Tensor, up: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor]:
    of_gate, of_up, count = torch.empty_like(gate), torch.empty_like(up), gate.numel()
    with torch.cuda.device_of(gate):
        _gate_backward[(_above(count, _ELEMENTS),)](gate, up, upstream, of_gate, of_up, count, BLOCK=_ELEMENTS)
    return of_gate, of_up


@triton.jit
def _mix_halves(x, y, token, head, column, factors, HEADS: tl.constexpr, HALF: tl.constexpr):
    place, real = (token * HEADS + head) * (2 * HALF) + column, (head < HEADS) & (column < HALF)
    first = tl.load(x + place, mask=real).to(tl.float32)
    second = tl.load(x + place + HALF, mask=real).to(tl.float32)
    tl.store(y + place, (first * factors[0] + second * factors[1]).to(y.dtype.element_ty), mask=real)
    tl.store(y + place + HALF, (second * factors[2] + first * factors[3]).to(y.dtype.element_ty), mask=real)


@triton.jit
def _rotate(
    query, key, cos, sin, new_query, new_key, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    HALF: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head, column = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None], tl.arange(0, BLOCK)[None, :]
    place, real = token * (2 * HALF) + column, column < HALF
    first_cos = tl.load(cos + place, mask=real).to(tl.float32)
    second_cos = tl.load(cos + place + HALF, mask=real).to(tl.float32)
    first_sin = tl.load(sin + place, mask=real).to(tl.float32)
    second_sin = tl.load(sin + place + HALF, mask=real).to(tl.float32)
    if BACKWARD:
        factors = first_cos, second_sin, second_cos, -first_sin
    else:
        factors = first_cos, -first_sin, second_cos, second_sin
    _mix_halves(query, new_query, token, head, column, factors, QUERIES, HALF)
    _mix_halves(key, new_key, token, head, column, factors, KEYS, HALF)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> tuple[Tensor, Tensor]:
    """For [batch, tokens, heads, width], and factors without the heads. `backward` applies the transpose."""
    new_query, new_key = torch.empty_like(query), torch.empty_like(key)
    (batch, tokens, queries, width), keys = query.shape, key.shape[2]
    with torch.cuda.device_of(query):
        _rotate[(batch * tokens, _above(max(queries, keys), _HEADS))](
            query, key, cos, sin, new_query, new_key, QUERIES=queries, KEYS=keys,
            HALF=width // 2, HEADS=_HEADS, BLOCK=_power_of_two(width // 2), BACKWARD=backward, num_warps=1,
        )  # fmt: skip
    return new_query, new_key
