"""All that lies between the output head's matrix products, on a tile of products [rows, columns].

The products themselves stay with cuBLAS, and so round as the model's own do. These kernels move 2 to 6 bytes for each
logit in BF16, and hold FP32 only in registers. A tile's width is a multiple of 16, which keeps every access 16 bytes
wide; columns from `vocabulary` on are filling.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import torch
import triton
import triton.language as tl
from torch import Tensor

# Probabilities are stored times this, or a large vocabulary's would be subnormal in FP16.
LIFT = 256.0
# A step of a scan takes this many runs of 8 columns: two 16-byte loads for each thread of 16 warps.
_RUNS, _COLUMNS = 1024, 4096


@triton.jit
def _logits(products, scale, softcap):
    """With the slope of the cap."""
    logits = products.to(tl.float32) * scale
    slope = 1.0
    if softcap is not None:
        tanh = 1 - 2 / (tl.exp(logits * (2 / softcap)) + 1)
        logits = softcap * tanh
        slope = 1 - tanh * tanh
    return logits, slope


@triton.jit
def _scan(
    tile, stride, targets, logprobs, normalisers, misses, entropies, scale, softcap,
    VOCABULARY: tl.constexpr, WIDTH: tl.constexpr, RUNS: tl.constexpr, LIFT: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    tile += row * stride
    target = tl.load(targets + row)
    is_known = (target >= 0) & (target < VOCABULARY)
    picked, _ = _logits(tl.load(tile + target, mask=is_known, other=float("nan")), scale, softcap)
    target = target.to(tl.int32)

    # Each run of 8 has sums of its own, so threads meet only after the loop. They are over the tokens other than the
    # target, whose term would swamp them near certainty.
    within = tl.arange(0, RUNS)[:, None] * 8 + tl.arange(0, 8)[None, :]
    peaks = tl.full((RUNS,), -1e30, tl.float32)
    sums = tl.zeros((RUNS,), tl.float32)
    moments = tl.zeros((RUNS,), tl.float32)
    for start in range(0, WIDTH, RUNS * 8):
        columns = start + within
        logits = _logits(tl.load(tile + columns, mask=columns < WIDTH, other=0), scale, softcap)[0]
        logits = tl.where((columns < VOCABULARY) & (columns != target), logits, float("-inf"))
        higher = tl.maximum(peaks, tl.max(logits, 1))
        below = logits - higher[:, None]
        odds = tl.exp(below)
        shrink = tl.exp(peaks - higher)
        if entropies is not None:
            moments = (moments + sums * (peaks - higher)) * shrink + tl.sum(odds * tl.maximum(below, -1e30), 1)
        sums = sums * shrink + tl.sum(odds, 1)
        peaks = higher
    others_peak = tl.max(peaks, 0)
    shrinks = tl.exp(peaks - others_peak)
    others = tl.sum(sums * shrinks, 0)

    peak = tl.maximum(others_peak, picked)
    fall = tl.exp(others_peak - peak)
    own = tl.exp(picked - peak)
    total = others * fall + own
    tl.store(logprobs + row, picked - peak - tl.log(total))
    tl.store(normalisers + row, peak + tl.log(total))
    tl.store(misses + row, others * fall / total)
    if entropies is not None:
        moment = tl.sum((moments + sums * (peaks - peak)) * shrinks, 0) * fall + own * tl.maximum(picked - peak, -1e30)
        tl.store(entropies + row, tl.log(total) - moment / total)

    if LIFT is not None:
        # Every thread has read the target's product before one overwrites it.
        tl.debug_barrier()
        # The sum holds its own peak's 1, unless no other token is possible.
        share = LIFT / tl.maximum(others, 1.0)
        for start in range(0, WIDTH, RUNS * 8):
            # From the end, which is what the cache still has.
            columns = (WIDTH - 1) // (RUNS * 8) * (RUNS * 8) - start + within
            logits, slope = _logits(tl.load(tile + columns, mask=columns < WIDTH, other=0), scale, softcap)
            pulls = tl.where(columns == target, LIFT, -tl.exp(logits - others_peak) * share) * slope
            pulls = tl.where(columns < VOCABULARY, pulls, 0.0)
            tl.store(tile + columns, pulls.to(tile.dtype.element_ty), mask=columns < WIDTH)


@triton.jit
def _differentiate(
    tile, stride, width, first, vocabulary, targets, normalisers, misses, upstream, scale, softcap,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    places = tile + row * stride + columns
    logits, slope = _logits(tl.load(places, mask=columns < width, other=0), scale, softcap)
    is_target = first + columns == tl.load(targets + row).to(tl.int32)
    pulls = tl.where(is_target, tl.load(misses + row), -tl.exp(logits - tl.load(normalisers + row)))
    pulls = tl.where(first + columns < vocabulary, pulls * slope * (scale * tl.load(upstream + row)), 0.0)
    tl.store(places, pulls.to(tile.dtype.element_ty), mask=columns < width)


def scan(
    tile: Tensor,
    vocabulary: int,
    targets: Tensor,
    scale: float,
    softcap: float | None,
    results: Tensor,
    entropies: Tensor | None,
    with_slopes: bool,
) -> None:
    """Fill `results` [3, rows] with each target's log-probability, the log-sum-exp, and the miss, 1 − probability.

    The tile has the whole vocabulary. `with_slopes` overwrites it with the gradient of the log-probability for the
    products, over scale · miss / LIFT.
    """
    with torch.cuda.device_of(tile):
        _scan[(len(tile),)](
            tile, tile.stride(0), targets, *results, entropies, float(scale), float(softcap) if softcap else None,
            VOCABULARY=vocabulary, WIDTH=tile.shape[1], RUNS=_RUNS, LIFT=LIFT if with_slopes else None, num_warps=16,
        )  # fmt: skip


def differentiate(
    tile: Tensor,
    first: int,
    vocabulary: int,
    targets: Tensor,
    scale: float,
    softcap: float | None,
    results: Tensor,
    upstream: Tensor,
) -> None:
    """Overwrite a tile whose columns start at `first` with its gradient, from the `results` of a scan."""
    rows, width = tile.shape
    with torch.cuda.device_of(tile):
        _differentiate[(rows, triton.cdiv(width, _COLUMNS))](
            tile, tile.stride(0), width, first, vocabulary, targets, *results[1:], upstream,
            float(scale), float(softcap) if softcap else None, COLUMNS=_COLUMNS, num_warps=4,
        )  # fmt: skip
