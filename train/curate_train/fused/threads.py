"""Running compiled kernels on tensors, in torch's own threads.

After each operation torch's threads spin for a while, so a pool of our own would have to fight them for the cores.
"""

import ctypes
import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# A GPU needs none of these kernels, so training works without Numba. Import them only if HAS_NUMBA.
try:
    from curate_kernels.cpu.lanes import LANES
except ImportError as error:
    HAS_NUMBA = False
    logging.getLogger("curate").warning(f"Numba cannot be imported ({error}), so a CPU trains in slower, plain torch.")
else:
    HAS_NUMBA = True

_BODY = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# Less work than this, in elements, is done before a second thread has the interpreter's lock.
_WORTH_A_THREAD = 1 << 17


def suits_kernels(width: int, *tensors: Tensor) -> bool:
    """Whether the tensors are plain ones on the CPU, all FP32 or all BF16, and rows of `width` fill whole registers."""
    dtype = tensors[0].dtype
    are_plain = all(type(tensor) is Tensor and tensor.is_cpu and tensor.dtype == dtype for tensor in tensors)
    return (
        HAS_NUMBA
        and are_plain
        and dtype in (torch.float32, torch.bfloat16)
        and not width % LANES
        and not torch.compiler.is_compiling()
    )


def flat(tensor: Tensor) -> Any:
    """The array that a kernel takes: a view if the tensor is contiguous, and BF16 as its bits."""
    tensor = tensor.detach().contiguous().view(-1)
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


@cache
def _openmp() -> tuple[Any, Any, Any] | None:
    """The entry points of whichever OpenMP runtime torch is linked to."""
    try:
        path = str(next((Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*")))
        start, holding_the_lock = ctypes.CDLL(path).GOMP_parallel, ctypes.PyDLL(path)
        start.argtypes, start.restype = (_BODY, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
        return start, holding_the_lock.omp_get_thread_num, holding_the_lock.omp_get_num_threads
    except (StopIteration, OSError, AttributeError):
        return None


def threads_for(elements: int) -> int:
    return max(1, min(torch.get_num_threads(), elements // _WORTH_A_THREAD)) if _openmp() else 1


def in_parallel(work: Callable[[int], None], units: int, threads: int) -> None:
    """Call `work` with each number below `units`."""
    if threads == 1 or (openmp := _openmp()) is None:
        for unit in range(units):
            work(unit)
        return
    start, own_number, team_size = openmp
    outcomes: list[BaseException | None] = []

    def body(_: object) -> None:
        try:
            for unit in range(own_number(), units, team_size()):
                work(unit)
                outcomes.append(None)
        except BaseException as error:
            outcomes.append(error)

    start(_BODY(body), None, threads, 0)
    for failure in filter(None, outcomes):
        raise failure
    if len(outcomes) < units:  # A signal came before the `try`, and ctypes swallowed it.
        raise KeyboardInterrupt


def over_rows(kernel: Callable[..., None], like: Tensor, *arguments: Any) -> None:
    """Call `kernel(*arguments, first, last)` on shares of the rows of `like`."""
    arrays = [flat(argument) if isinstance(argument, Tensor) else argument for argument in arguments]
    count, threads = like.numel() // like.shape[-1], threads_for(like.numel())
    in_parallel(lambda unit: kernel(*arrays, count * unit // threads, count * (unit + 1) // threads), threads, threads)
