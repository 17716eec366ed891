"""Which Triton kernels are in use. The choice is in the environment, which every rank and thread shares."""

import os
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from curate.errors import SettingError

VARIABLE = "CURATE_TRITON"
KERNELS = ("adam", "head", "nf4")
# A kernel joins these once benchmarks/gpu has found it right and faster on a GPU.
DEFAULT: frozenset[str] = frozenset()


def uses_triton(kernel: str, *tensors: Tensor) -> bool:
    """Whether `kernel` is asked for, and these are plain tensors on one GPU. torch.compile writes its own kernels."""
    if torch.compiler.is_compiling() or kernel not in asked_for():
        return False
    device = tensors[0].device
    return _can_launch(device) and all(
        type(tensor) in (Tensor, nn.Parameter) and tensor.device == device and tensor.dtype != torch.float64
        for tensor in tensors
    )


def asked_for() -> frozenset[str]:
    return _parse(os.environ.get(VARIABLE, ""))


@cache
def _parse(text: str) -> frozenset[str]:
    names = frozenset(text.replace(",", " ").split())
    if not names:
        return DEFAULT if DEFAULT and find_spec("triton") else frozenset()
    if names == {"none"}:
        return frozenset()
    if names != {"all"} and not names.issubset(KERNELS):
        raise SettingError(f"{VARIABLE} is {text!r}. It must be all, none, or some of {','.join(KERNELS)}.")
    if find_spec("triton") is None:
        raise SettingError(f"{VARIABLE}={text} needs Triton. Run `pip install triton`, or unset {VARIABLE}.")
    return frozenset(KERNELS) if names == {"all"} else names


def _can_launch(device: torch.device) -> bool:
    """Triton's interpreter takes tensors on the CPU too."""
    return device.type == "cuda" or (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1")
