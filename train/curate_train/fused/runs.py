"""Attention over all the runs of a layout in one call to the CPU kernel."""

from math import gcd
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from curate_train.forward.layout import Layout
from curate_train.fused.threads import HAS_NUMBA, flat, in_parallel, threads_for

if HAS_NUMBA:
    from curate_kernels.cpu import attention as kernels

_NO_WINDOW = 1 << 30


class Schedule(NamedTuple):
    """The kernel's tables, which all layers of one kind share."""

    blocks: Any
    chunks: Any
    window: int

    @classmethod
    def of(cls, layout: Layout, group: int, window: int | None) -> "Schedule":
        blocks: list[tuple[int, ...]] = []
        chunks: list[tuple[int, ...]] = []
        for run in range(len(layout.lengths)):
            first_chunk, position = len(chunks), 0
            for first_key, length in layout.key_spans(run):
                steps = range(0, length, kernels.CHUNK)
                chunks += [(first_key + at, min(kernels.CHUNK, length - at), position + at) for at in steps]
                position += length
            start, end = layout.starts[run : run + 2]
            for first in range(start * group, end * group, kernels.BLOCK):
                count = min(kernels.BLOCK, end * group - first)
                blocks.append((first, count, layout.reaches[run] - end, first_chunk, len(chunks)))
        return cls(np.array(blocks, np.int64).ravel(), np.array(chunks, np.int64).ravel(), window or _NO_WINDOW)


def attend_runs(query: Tensor, key: Tensor, value: Tensor, schedule: Schedule, scale: float) -> Tensor:
    """From [tokens, heads, width] to the same. Keys and values may have fewer heads, and begin with a prefix."""
    width = value.shape[-1]
    if (padded := query.shape[-1] + -query.shape[-1] % kernels.BLOCK) != width:
        query, key, value = (pad(part, (0, padded - part.shape[-1])) for part in (query, key, value))
    output: Tensor = _Attend.apply(query.contiguous(), key, value, schedule, scale)  # type: ignore[no-untyped-call]
    return output if padded == width else output[..., :width]


def _split(query: Tensor, key: Tensor) -> tuple[int, int]:
    """Threads, and the parts into which each key head's work is cut so that they get equal shares."""
    threads = threads_for(16 * query.numel())
    return threads, threads // gcd(threads, key.shape[1])


def _run(kernel: Any, query: Tensor, key: Tensor, value: Tensor, schedule: Schedule, scale: float, own: Any) -> None:
    """`own(head, part)` gives the arguments that differ between the two kernels."""
    (threads, parts), key_heads, width = _split(query, key), key.shape[1], key.shape[2]
    shape = np.array([key_heads, query.shape[1] // key_heads, width, schedule.window, parts])
    keys, values = (
        flat(part.transpose(0, 1).to(torch.float32, memory_format=torch.contiguous_format)).reshape(key_heads, -1)
        for part in (key, value)
    )
    queries, scratch = flat(query), torch.empty(key_heads * parts, kernels.scratch_size(width)).numpy()

    def work(unit: int) -> None:
        head, part = divmod(unit, parts)
        shared = queries, keys[head], values[head], schedule.blocks, schedule.chunks, shape, scale
        kernel(*shared, *own(head, part), scratch[unit], head, part)

    in_parallel(work, key_heads * parts, threads)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, schedule: Schedule, scale: float) -> Tensor:
        output, normalisers = torch.empty_like(query), torch.empty(query.shape[:2], dtype=torch.float32)
        arrays = flat(output), flat(normalisers)
        _run(kernels.attend, query, key, value, schedule, scale, lambda *_: arrays)
        ctx.schedule, ctx.scale = schedule, scale
        ctx.save_for_backward(query, key, value, output, normalisers)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, normalisers = ctx.saved_tensors
        of_query = torch.empty_like(query)
        # A sum for each part, added up in a fixed order, makes the result the same every time.
        sums = torch.zeros(2, key.shape[1], _split(query, key)[1], len(key), key.shape[2], dtype=torch.float32)
        arrays, own = [flat(part) for part in (output, normalisers, upstream, of_query)], sums.flatten(3).numpy()
        _run(kernels.attend_backward, query, key, value, ctx.schedule, ctx.scale, lambda *at: (*arrays, *own[:, *at]))
        summed = sums.sum(2) if sums.shape[2] > 1 else sums[:, :, 0]
        of_key, of_value = summed.transpose(1, 2).to(key.dtype, memory_format=torch.contiguous_format)
        return of_query, of_key, of_value, None, None
