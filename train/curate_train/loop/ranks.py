"""The processes of one run. Without an initialised torch.distributed there is one, and all of this costs nothing.

A rank is what has its own rows: one process, or under tensor parallelism several in a row, which all do the same.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, distributed

from curate.errors import SettingError

T = TypeVar("T")
BUCKET_ELEMENTS = 1 << 24


class Pace(Protocol):
    """Keeps the passes of a sharded model together."""

    def settle(self) -> None: ...

    def before_backward(self, loss: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class _Arrangement:
    tensor_parallel: int = 1
    pace: Pace | None = None


# The run's, if one is under way. The process group is global too.
_arrangements = [_Arrangement()]


@contextmanager
def arranged(**changes: Any) -> Iterator[None]:
    _arrangements.append(replace(_arrangements[-1], **changes))
    try:
        yield
    finally:
        _arrangements.pop()


def processes() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def process() -> int:
    return distributed.get_rank() if processes() > 1 else 0


def is_first() -> bool:
    """Whether this is the process that writes and warns."""
    return process() == 0


def world_size(tensor_parallel: int | None = None) -> int:
    """Outside the loop, give the config's `tensor_parallel`."""
    size = tensor_parallel or _arrangements[-1].tensor_parallel
    if processes() % size:
        raise SettingError(
            f"tensor_parallel={size} needs a multiple of {size} processes, and there {_are(processes())}. Start them "
            "with torchrun."
        )
    return processes() // size


def _are(count: int) -> str:
    return "is one" if count == 1 else f"are {count}"


def rank(tensor_parallel: int | None = None) -> int:
    return process() // (tensor_parallel or _arrangements[-1].tensor_parallel)


def check_joined() -> None:
    """Otherwise each of a launcher's processes would train alone, on all the data, into the same folder."""
    launched = os.environ.get("WORLD_SIZE", "")
    if "RANK" in os.environ and launched.isdigit() and int(launched) > 1 and not distributed.is_initialized():
        raise SettingError(
            f"This is one of {launched} processes (WORLD_SIZE), but they are not connected. Call "
            "torch.distributed.init_process_group() first, or unset WORLD_SIZE to train alone."
        )


def settle() -> None:
    """Under FSDP, take part in the others' passes until all have come here. It must precede any other exchange."""
    if (pace := _arrangements[-1].pace) is not None:
        pace.settle()


def before_backward(loss: Tensor) -> Tensor:
    return loss if (pace := _arrangements[-1].pace) is None else pace.before_backward(loss)


def everyone(value: T) -> list[T]:
    """Every process's value, in order."""
    if processes() == 1:
        return [value]
    settle()
    values: list[Any] = [None] * processes()
    distributed.all_gather_object(values, value)
    return values


def gather(value: T) -> list[T]:
    """Every rank's value, in order. A rank's first process speaks for it, so the others cannot drift from it."""
    return everyone(value)[:: _arrangements[-1].tensor_parallel]


def on_each(action: Callable[[], T]) -> list[T]:
    """Every process's result. If one fails, all raise its error."""
    if processes() == 1:
        return [action()]
    result, failure = None, None
    try:
        result = action()
    except Exception as error:
        failure = error
    outcomes = everyone((result, failure))
    for first in filter(None, (failure, *(theirs for _, theirs in outcomes))):
        raise first
    return [theirs for theirs, _ in outcomes]  # type: ignore[misc]


def on_first(action: Callable[[], T]) -> T:
    """Run on the first process while the others wait. All get its result, or its error."""
    return on_each(lambda: action() if is_first() else None)[0]  # type: ignore[return-value]


def sum_in_place(tensors: Sequence[Tensor], group: Any = None) -> None:
    """Over all processes, or those of the group. Small tensors travel together."""
    if processes() == 1:
        return
    bucket: list[Tensor] = []
    size = 0
    for place, tensor in enumerate(tensors, 1):
        bucket.append(tensor)
        size += tensor.numel()
        if size >= BUCKET_ELEMENTS or place == len(tensors):
            flat = torch.cat([part.reshape(-1) for part in bucket])
            distributed.all_reduce(flat, group=group)
            for part, total in zip(bucket, flat.split([part.numel() for part in bucket]), strict=True):
                part.copy_(total.view(part.shape))
            bucket, size = [], 0


def copy_from_first(tensors: Sequence[Tensor]) -> None:
    if processes() > 1:
        settle()
        for tensor in tensors:
            distributed.broadcast(tensor.detach(), 0)
