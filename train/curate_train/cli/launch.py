"""A training command as one of torchrun's processes."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import distributed

from curate.errors import SettingError
from curate_train.loop import ranks
from curate_train.precision.policy import choose_device


@contextmanager
def joined(device_name: str) -> Iterator[None]:
    """Connect to the others, if a launcher started any. Only the first process warns."""
    if "RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1" or distributed.is_initialized():
        yield
        return
    if device_name.startswith("cuda:") and os.environ.get("LOCAL_WORLD_SIZE", "1") != "1":
        raise SettingError(f"--device {device_name} would put every process on one GPU. Use --device cuda.")
    device = choose_device(device_name, int(os.environ.get("LOCAL_RANK", 0)))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    if not ranks.is_first():
        logging.getLogger("curate").setLevel(logging.ERROR)
    yield
    # Not after an error, when it could wait for a process that is gone.
    distributed.destroy_process_group()
