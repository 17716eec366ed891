"""Which Triton kernels are in use. The choice is in the environment, which every rank and thread shares."""

import logging
import os
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from curate.errors import SettingError

VARIABLE = "CURATE_TRITON"
KERNELS = ("adam", "head", "layers", "nf4")


def uses_triton(kernel: str, *tensors: Tensor) -> bool:
    """Whether `kernel` is on, and these are plain tensors on one GPU. torch.compile writes its own kernels."""
    if torch.compiler.is_compiling():
        return False
    device, chosen = tensors[0].device, _parse(os.environ.get(VARIABLE, ""))
    is_on = _is_default(device) if chosen is None else kernel in chosen and _can_launch(device)
    return is_on and all(
        type(tensor) in (Tensor, nn.Parameter) and tensor.device == device and tensor.dtype != torch.float64
        for tensor in tensors
    )


@cache
def gpu_layers() -> Any:
    from curate_kernels.gpu import layers

    return layers


@cache
def _is_default(device: torch.device) -> bool:
    """Triton builds its launchers with a C compiler, which many images lack, so one kernel is tried first."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        gpu_layers().swiglu(*torch.ones(2, 16, device=device))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        logging.getLogger("curate").warning(
            f"Triton cannot run here ({cause:.200}), so the GPU trains in slower, plain torch. It needs the package "
            f"triton, a C compiler and Python's headers. {VARIABLE}=none silences this."
        )
        return False
    return True


@cache
def _parse(text: str) -> frozenset[str] | None:
    names = frozenset(text.replace(",", " ").split())
    if not names:
        return None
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
