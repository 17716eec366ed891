"""Causal attention over runs of tokens, forward and backward, in FP32 and without the matrix of scores.

Queries are [tokens, heads, width], and keys and values [key heads, key tokens, width]; `BLOCK` divides the width. The
queries of one key head are numbered token by token, and taken `BLOCK` at a time, one in each lane: the softmax then
needs no sums across lanes, and short runs waste few of them.

A row of `blocks` is (first query, queries, position − token, first chunk, end of its chunks). A row of `chunks` is
(first key, keys up to `CHUNK`, position of the first). A call does every `parts`-th block of one key head.
"""

from typing import Any

import numpy as np

from curate_kernels.cpu.compiled import F32, I64, Floats, Out, inline, kernel, subroutine
from curate_kernels.cpu.lanes import LANES, exp, fma, if_less, load, splat, store, total

BLOCK, CHUNK = 2 * LANES, 64
_HIDDEN = -1e30


def scratch_size(width: int) -> int:
    return BLOCK * (5 * width + 2 * CHUNK + 4)


@subroutine
def _multiply_add(
    a: Any, a_row: int, a_step: int, b: Any, c: Any, rows: int, depth: int, width: int, keep: bool
) -> None:
    """c[row, :] = Σ a[row · a_row + k · a_step] · b[k, :] over k < depth, plus what it held if `keep`."""
    zero = splat(0.0)
    for column in range(0, width, BLOCK):
        for row in range(0, rows - 3, 4):
            c0 = c1 = c2 = c3 = c4 = c5 = c6 = c7 = zero
            for k in range(depth):
                low, high = load(b, k * width + column), load(b, k * width + column + LANES)
                at = row * a_row + k * a_step
                a0, a1 = a[np.uint64(at)], a[np.uint64(at + a_row)]
                a2, a3 = a[np.uint64(at + 2 * a_row)], a[np.uint64(at + 3 * a_row)]
                c0, c1, c2, c3 = fma(a0, low, c0), fma(a0, high, c1), fma(a1, low, c2), fma(a1, high, c3)
                c4, c5, c6, c7 = fma(a2, low, c4), fma(a2, high, c5), fma(a3, low, c6), fma(a3, high, c7)
            at = row * width + column
            _put(c, at, c0, c1, keep)
            _put(c, at + width, c2, c3, keep)
            _put(c, at + 2 * width, c4, c5, keep)
            _put(c, at + 3 * width, c6, c7, keep)
        for row in range(rows - rows % 4, rows):
            c0 = c1 = zero
            for k in range(depth):
                a0, at = a[np.uint64(row * a_row + k * a_step)], k * width + column
                c0, c1 = fma(a0, load(b, at), c0), fma(a0, load(b, at + LANES), c1)
            _put(c, row * width + column, c0, c1, keep)


@inline
def _put(c: Any, at: int, low: Any, high: Any, keep: bool) -> None:
    store(c, at, low + load(c, at) if keep else low)
    store(c, at + LANES, high + load(c, at + LANES) if keep else high)


@inline
def _query_row(query: int, head: int, group: int, key_heads: int) -> int:
    return (query // group * key_heads + head) * group + query % group


@subroutine
def _gather(
    source: Any, first: int, count: int, head: int, group: int, key_heads: int, factor: float, rows: Any, columns: Any
) -> None:
    """A block's vectors times `factor`, as rows and as columns. The unused lanes get zeros."""
    width = len(rows) // BLOCK
    for lane in range(BLOCK):
        start = _query_row(first + lane, head, group, key_heads) * width
        for at in range(0, width, LANES):
            store(rows, lane * width + at, load(source, start + at) * factor if lane < count else splat(0.0))
    for at in range(width):
        for lane in range(BLOCK):
            columns[np.uint64(at * BLOCK + lane)] = rows[np.uint64(lane * width + at)]


@subroutine
def _scores(keys: Any, columns: Any, positions: Any, position: int, count: int, window: int, scores: Any) -> None:
    """[keys, lanes], hidden where a key lies after a lane's position or before its window."""
    width = len(columns) // BLOCK
    _multiply_add(keys, width, 1, columns, scores, count, width, BLOCK, False)
    if position + count - 1 > positions[0] or position <= positions[BLOCK - 1] - window:
        for key in range(count):
            for lane in range(0, BLOCK, LANES):
                distance, at = load(positions, lane) - (position + key), key * BLOCK + lane
                store(scores, at, if_less(distance, 0.0, _HIDDEN, if_less(distance, window, load(scores, at), _HIDDEN)))


@inline
def _set_positions(positions: Any, first: int, count: int, group: int, shift: int) -> None:
    for lane in range(BLOCK):
        positions[lane] = (first + min(lane, count - 1)) // group + shift


@inline
def _keys_in_sight(positions: Any, position: int, count: int, window: int) -> int:
    return 0 if position + count <= positions[0] - window + 1 else min(count, int(positions[BLOCK - 1]) - position + 1)


@inline
def _areas(scratch: Any, width: int) -> Any:
    """Five of [BLOCK, width], two of [CHUNK, BLOCK], and four of [BLOCK]."""
    a, b = BLOCK * width, BLOCK * CHUNK
    middle, tail = scratch[5 * a :], scratch[5 * a + 2 * b :]
    wide = scratch[:a], scratch[a : 2 * a], scratch[2 * a : 3 * a], scratch[3 * a : 4 * a], scratch[4 * a : 5 * a]
    narrow = tail[:BLOCK], tail[BLOCK : 2 * BLOCK], tail[2 * BLOCK : 3 * BLOCK], tail[3 * BLOCK :]
    return wide, (middle[:b], middle[b : 2 * b]), narrow


@kernel
def attend(
    query: Floats,
    keys: F32,
    values: F32,
    blocks: I64,
    chunks: I64,
    shape: I64,
    scale: float,
    output: Out[Floats],
    normalisers: Out[F32],
    scratch: Out[F32],
    head: int,
    part: int,
) -> None:
    """`shape` is (key heads, queries for each, width, window, parts). `keys` and `values` are those of `head`."""
    key_heads, group, width, window, parts = shape[0], shape[1], shape[2], shape[3], shape[4]
    (rows, columns, sums, _, _), (scores, _), (positions, peaks, totals, shrinks) = _areas(scratch, width)
    for block in range(5 * part, len(blocks), 5 * parts):
        first, count = blocks[block], blocks[block + 1]
        _set_positions(positions, first, count, group, blocks[block + 2])
        _gather(query, first, count, head, group, key_heads, scale, rows, columns)
        sums[:], totals[:], peaks[:] = 0, 0, _HIDDEN / 2
        for chunk in range(3 * blocks[block + 3], 3 * blocks[block + 4], 3):
            start, seen = chunks[chunk] * width, _keys_in_sight(positions, chunks[chunk + 2], chunks[chunk + 1], window)
            if seen <= 0:
                continue
            _scores(keys[start:], columns, positions, chunks[chunk + 2], seen, window, scores)
            for lane in range(0, BLOCK, LANES):
                peak = load(peaks, lane)
                for at in range(lane, seen * BLOCK, BLOCK):
                    peak = if_less(peak, load(scores, at), load(scores, at), peak)
                shrink = exp(load(peaks, lane) - peak)
                mass = load(totals, lane) * shrink
                for at in range(lane, seen * BLOCK, BLOCK):
                    odds = exp(load(scores, at) - peak)
                    mass = mass + odds
                    store(scores, at, odds)
                store(peaks, lane, peak)
                store(totals, lane, mass)
                store(shrinks, lane, shrink)
            for lane in range(count):
                for at in range(lane * width, (lane + 1) * width, LANES):
                    store(sums, at, load(sums, at) * shrinks[lane])
            _multiply_add(scores, 1, BLOCK, values[start:], sums, count, seen, width, True)
        for lane in range(count):
            row = _query_row(first + lane, head, group, key_heads)
            normalisers[row] = peaks[lane] + np.log(totals[lane])
            for at in range(0, width, LANES):
                store(output, row * width + at, load(sums, lane * width + at) * (1 / totals[lane]))


@kernel
def attend_backward(
    query: Floats,
    keys: F32,
    values: F32,
    blocks: I64,
    chunks: I64,
    shape: I64,
    scale: float,
    output: Floats,
    normalisers: F32,
    of_output: Floats,
    of_query: Out[Floats],
    of_keys: Out[F32],
    of_values: Out[F32],
    scratch: Out[F32],
    head: int,
    part: int,
) -> None:
    """Adds to `of_keys` and `of_values`, of which each call needs its own."""
    key_heads, group, width, window, parts = shape[0], shape[1], shape[2], shape[3], shape[4]
    (rows, columns, of_rows, of_columns, sums), (odds, of_scores), (positions, norms, means, _) = _areas(scratch, width)
    for block in range(5 * part, len(blocks), 5 * parts):
        first, count = blocks[block], blocks[block + 1]
        _set_positions(positions, first, count, group, blocks[block + 2])
        _gather(query, first, count, head, group, key_heads, scale, rows, columns)
        _gather(of_output, first, count, head, group, key_heads, 1.0, of_rows, of_columns)
        sums[:], norms[:], means[:] = 0, 0, 0
        for lane in range(count):
            row, products = _query_row(first + lane, head, group, key_heads), splat(0.0)
            for at in range(0, width, LANES):
                products = fma(load(output, row * width + at), load(of_rows, lane * width + at), products)
            norms[lane], means[lane] = normalisers[row], total(products)
        for chunk in range(3 * blocks[block + 3], 3 * blocks[block + 4], 3):
            start, seen = chunks[chunk] * width, _keys_in_sight(positions, chunks[chunk + 2], chunks[chunk + 1], window)
            if seen <= 0:
                continue
            _scores(keys[start:], columns, positions, chunks[chunk + 2], seen, window, odds)
            _multiply_add(values[start:], width, 1, of_columns, of_scores, seen, width, BLOCK, False)
            for at in range(0, seen * BLOCK, LANES):
                share = exp(load(odds, at) - load(norms, at & LANES))
                store(odds, at, share)
                store(of_scores, at, share * (load(of_scores, at) - load(means, at & LANES)))
            _multiply_add(odds, BLOCK, 1, of_rows, of_values[start:], seen, count, width, True)
            _multiply_add(of_scores, BLOCK, 1, rows, of_keys[start:], seen, count, width, True)
            _multiply_add(of_scores, 1, BLOCK, keys[start:], sums, count, seen, width, True)
        for lane in range(count):
            row = _query_row(first + lane, head, group, key_heads)
            for at in range(0, width, LANES):
                store(of_query, row * width + at, load(sums, lane * width + at) * scale)
