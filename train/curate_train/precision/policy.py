"""Which format the arithmetic runs in, and which one each weight is held in while the model trains."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from curate.errors import SettingError
from curate.settings import check_choice, refuse

_FORMATS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_lossy: set[Tensor] = set()


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies BF16 itself. Emulated, it is slower than FP32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    able = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return device.type == "cpu" and able and torch.backends.mkldnn.is_available()


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision in ("auto", "fp8"):
        return torch.bfloat16 if has_bf16(device) else torch.float32
    return _FORMATS[precision]


def choose_device(name: str, local_rank: int = 0) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name, local_rank) if name == "cuda" else torch.device(name)
    if device.type == "cuda" and device.index >= torch.cuda.device_count():
        raise SettingError(f"device={name!r} needs GPU {device.index}, but torch sees {torch.cuda.device_count()}.")
    return device


def own_device(name: torch.device | str) -> torch.device:
    """Under a launcher, "cuda" is the GPU of this process."""
    return choose_device(str(name), int(os.environ.get("LOCAL_RANK", 0)))


def is_device(name: object) -> bool:
    return re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(name)) is not None


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    # Its cache would keep the casts of weights across an optimizer step.
    narrow = dtype != torch.float32
    return torch.autocast(device.type, dtype if narrow else None, enabled=narrow, cache_enabled=False)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The format in which a matrix product with this tensor would run."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


@contextmanager
def master_weights(model: nn.Module, dtype: torch.dtype, trains: bool = True) -> Iterator[None]:
    """Hold what trains in FP32, and frozen matrices in `dtype`.

    Frozen weights come back exactly as they were. Trained ones go back to the format that they came in, which is what
    BF16 arithmetic saw of them. If the arithmetic was wider than that, the whole model stays in FP32,
    unless `trains` is False.
    """
    if trains:
        refuse_deployed(model.parameters())
        _refuse_to_train_all_of_a_packed_model(model)
    before: list[tuple[nn.Parameter, torch.dtype, Tensor | None]] = []
    for weight in model.parameters():
        if not weight.is_floating_point():
            continue
        wanted = torch.float32 if weight.requires_grad else dtype
        # Frozen norms and biases are too small to gain from narrowing.
        if weight.dtype == wanted or (weight.ndim < 2 and weight.dtype == torch.float32):
            continue
        cast = weight.data.to(wanted)
        exact = weight.requires_grad or torch.equal(cast.to(weight.dtype), weight.data)
        before.append((weight, weight.dtype, None if exact else weight.data.cpu()))
        weight.data, weight.grad = cast, None
    _lossy.update(lossy := {weight for weight, _, kept in before if kept is not None} - _lossy)
    try:
        yield
    finally:
        _lossy.difference_update(lossy)
        stay_wide = trains and dtype == torch.float32 and any(weight.requires_grad for weight, _, _ in before)
        for weight, original, kept in before:
            if not stay_wide:
                weight.grad = None
                weight.data = weight.data.to(original) if kept is None else kept.to(weight.device)


def has_lost_digits(weight: Tensor) -> bool:
    """Whether `master_weights` at present holds this frozen weight with other values than it came with."""
    return weight in _lossy


@dataclass(frozen=True)
class MixedPrecision:
    """The trainers' policy, for a loop of one's own. With "fp16", scale the loss with a LossScaler.

    Args:
        precision: The format of matrix products: auto, bf16, fp16 or fp32. auto is BF16 where the hardware has it.
        device: auto, cpu, cuda or cuda:N.
    """

    precision: str = "auto"
    device: str = "auto"

    def __post_init__(self) -> None:
        check_choice(self, "precision", ("auto", *_FORMATS))
        if not is_device(self.device):
            refuse(self, "device", '"auto", "cpu", "cuda" or "cuda:N"')

    def _place(self) -> tuple[torch.device, torch.dtype]:
        device = own_device(self.device)
        return device, choose_dtype(self.precision, device)

    def master_weights(self, model: nn.Module) -> AbstractContextManager[None]:
        """A context for the whole run, in which what trains is held in FP32. It moves the model to the device."""
        device, dtype = self._place()
        return master_weights(model.to(device), dtype)

    def autocast(self) -> AbstractContextManager[Any]:
        """A context for each forward pass."""
        return autocast(*self._place())


class DeployedWeight(nn.Parameter):
    """Marks a model that was quantised for deployment. Unlike an attribute, a class outlasts a deep copy."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # torch would make it a plain parameter again.
        return DeployedWeight, (self.data, False)


def refuse_deployed(parameters: Iterable[Tensor]) -> None:
    if any(isinstance(weight, DeployedWeight) for weight in parameters):
        raise SettingError(
            "This model was quantised for deployment, and can neither train nor take adapters. Train the model that "
            'it was made from, and quantise the result. For a small frozen base, load that with quantize="nf4".'
        )


def _refuse_to_train_all_of_a_packed_model(model: nn.Module) -> None:
    """Only its embeddings and norms would learn."""
    is_packed = any(weight.dtype == torch.uint8 for weight in model.parameters())
    if is_packed and all(w.requires_grad for w in model.parameters() if w.is_floating_point() and w.numel()):
        raise SettingError(
            "Quantised weights cannot train. Add an adapter with PeftModel(model, QLoraConfig()), or load the model "
            "without quantize."
        )
