"""Recording a function's launches as a CUDA graph."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

# Each is kept only to lend its memory pool to the next. torch frees a pool with no graph only when memory runs out.
_last_graphs: dict[torch.device, torch.cuda.CUDAGraph] = {}


def can_record(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


def record(function: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """A stand-in for `function`, which is run once. It gives the same tensor each time, until the next recording."""
    graph, stream, last = torch.cuda.CUDAGraph(), _stream(device), _last_graphs.get(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            with _never_waiting():
                function()
            graph.capture_begin(last.pool() if last else None, capture_error_mode="thread_local")
            try:
                result = function()
            finally:
                graph.capture_end()
    finally:
        torch.cuda.current_stream(device).wait_stream(stream)
    _last_graphs[device] = graph

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _never_waiting() -> Iterator[None]:
    """Reading a value from the GPU is an error here. In a recording, it would leave torch's generator unusable."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
