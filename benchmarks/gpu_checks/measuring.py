"""Errors, times and memory, with a Triton kernel switched on or off."""

import gc
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor
from triton.runtime import KernelInterface

from curate_train.fused.switch import VARIABLE
from gpu_checks.worker import Row, Unavailable

T = TypeVar("T")
_ROUNDS, _SECONDS_A_ROUND = 7, 0.03


def formats(device: str) -> list[torch.dtype]:
    """The first is timed. The interpreter rounds BF16 wrongly."""
    return [torch.bfloat16] * (device != "cpu") + [torch.float16, torch.float32]


def case_name(dtype: torch.dtype, *sizes: int) -> str:
    return f"{str(dtype).removeprefix('torch.')} {'x'.join(map(str, sizes))}"


@contextmanager
def using(kernel: str) -> Iterator[None]:
    """A kernel that is passed over would agree with torch in every case, so that is an error."""
    launches, own = [], KernelInterface.__getitem__

    def counted(function: Any, grid: Any) -> Any:
        launches.append(function)
        return own(function, grid)

    with patch.dict(os.environ, {VARIABLE: kernel}), patch.object(KernelInterface, "__getitem__", counted):
        yield
    if kernel not in ("none", "all") and not any(each.fn.__module__.endswith(f"gpu.{kernel}") for each in launches):
        raise AssertionError(f"The {kernel} kernel was asked for, and never launched.")


def error(ours: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """The largest ‖ours − exact‖ / ‖exact‖, or NaN."""
    pairs = zip(ours, exact, strict=True)
    return float(torch.stack([(a.double() - b.double()).norm() / b.double().norm() for a, b in pairs]).max())


def with_peak(device: str, work: Callable[[], T]) -> tuple[T, float | None]:
    """With the most MiB that it added on the GPU."""
    if device == "cpu":
        return work(), None
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return work(), (torch.cuda.max_memory_allocated() - before) / 2**20


def needs_memory(device: str, gigabytes: int) -> None:
    if device != "cpu" and torch.cuda.get_device_properties(device).total_memory < gigabytes * 10**9:
        raise Unavailable(f"needs {gigabytes} GB on the GPU")


def _seconds(device: str, work: Callable[[], object], calls: int) -> float:
    """By the host's clock, as a launch that is slow to make slows training too."""
    wait = torch.get_device_module(device).synchronize
    wait()
    began = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - began) / calls


def timings(device: str, kernel: str, work: Callable[[], object], other: Callable[[], object] | None = None) -> Row:
    """Medians of rounds that take turns. `other` stands for `work` while the kernel is off."""
    ways = {"none": other or work, kernel: work}
    calls, peaks, rounds = dict[str, int](), {}, dict[str, list[float]]()
    for turn in range(2 if device == "cpu" else 1 + _ROUNDS):
        for name, way in ways.items():
            with patch.dict(os.environ, {VARIABLE: name}):
                if turn:
                    rounds.setdefault(name, []).append(_seconds(device, way, calls[name]))
                else:
                    peaks[name] = with_peak(device, way)[1]
                    calls[name] = 1 if device == "cpu" else max(1, round(_SECONDS_A_ROUND / _seconds(device, way, 3)))
    theirs, ours = (1000 * statistics.median(rounds[name]) for name in ways)
    times = {"torch ms": theirs, "triton ms": ours, "speed-up": theirs / ours}
    return times | {"torch MiB": peaks["none"], "triton MiB": peaks[kernel]}
