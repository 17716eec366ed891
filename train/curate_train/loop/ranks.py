"""The processes of one run. Without an initialised torch.distributed there is one, and all of this costs nothing."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from curate.errors import SettingError

T = TypeVar("T")
_BUCKET_ELEMENTS = 1 << 24


def world_size() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if world_size() > 1 else 0


def check_joined() -> None:
    """Otherwise each of a launcher's processes would train alone, on all the data, into the same folder."""
    launched = os.environ.get("WORLD_SIZE", "")
    if "RANK" in os.environ and launched.isdigit() and int(launched) > 1 and not distributed.is_initialized():
        raise SettingError(
            f"This is one of {launched} processes (WORLD_SIZE), but they are not connected. Call "
            "torch.distributed.init_process_group() first, or unset WORLD_SIZE to train alone."
        )


def gather(value: T) -> list[T]:
    """Every rank's value, in order."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    distributed.all_gather_object(values, value)
    return values


def on_first(action: Callable[[], T]) -> T:
    """Run on rank 0 while the others wait. All get its result, or its error."""
    if world_size() == 1:
        return action()
    result, failure = None, None
    if rank() == 0:
        try:
            result = action()
        except Exception as error:
            failure = error
    result, failure = gather((result, failure))[0]
    if failure is not None:
        raise failure
    return result  # type: ignore[return-value]


def sum_in_place(tensors: Sequence[Tensor]) -> None:
    """Over the ranks. Small tensors travel together."""
    if world_size() == 1:
        return
    bucket: list[Tensor] = []
    size = 0
    for place, tensor in enumerate(tensors, 1):
        bucket.append(tensor)
        size += tensor.numel()
        if size >= _BUCKET_ELEMENTS or place == len(tensors):
            flat = torch.cat([part.reshape(-1) for part in bucket])
            distributed.all_reduce(flat)
            for part, total in zip(bucket, flat.split([part.numel() for part in bucket]), strict=True):
                part.copy_(total.view(part.shape))
            bucket, size = [], 0


def copy_from_first(tensors: Sequence[Tensor]) -> None:
    if world_size() > 1:
        for tensor in tensors:
            distributed.broadcast(tensor.detach(), 0)
