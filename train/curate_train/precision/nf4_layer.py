"""A frozen linear layer whose weight is held in NF4, and unpacked for each product, forward and backward."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from curate.errors import SettingError
from curate_train.precision import nf4_operators
from curate_train.precision.nf4 import Packed, dequantize
from curate_train.precision.policy import compute_dtype


class NF4Linear(nn.Module):
    """Takes the place of `layer`, an nn.Linear or a Conv1D. `packed` is [outputs, inputs] for both.

    All that is packed is held as integers, which no cast of the model touches. A cast changes only `unpacked`, an empty
    matrix whose dtype is the one that the weight would have.
    """

    unpacked: nn.Parameter
    codes: nn.Parameter
    scales: nn.Parameter
    statistics: nn.Parameter | None

    def __init__(self, layer: Any, packed: Packed) -> None:
        super().__init__()
        self.out_features, self.in_features = packed.shape
        self.was_conv1d = isinstance(layer, Conv1D)
        # Rounding to another format first gives other codes.
        self.source_dtype: torch.dtype = layer.weight.dtype
        # None leaves it to autocast, or else to the input.
        self.compute_dtype: torch.dtype | None = None
        self.unpacked = _frozen(packed.codes.new_empty(0, 0, dtype=layer.weight.dtype))
        self.codes = _frozen(packed.codes)
        if packed.statistics is None:
            self.scales = _frozen(packed.scales.view(torch.int32))
            self.register_parameter("statistics", None)
        else:
            self.scales = _frozen(packed.scales)
            self.statistics = _frozen(packed.statistics.view(torch.int32))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", layer.bias)
        self.train(layer.training)

    @property
    def double_quant(self) -> bool:
        return self.statistics is not None

    @property
    def packed(self) -> Packed:
        return nf4_operators.from_held(*self._held())

    def _held(self) -> tuple[tuple[int, int], Tensor, Tensor, Tensor | None]:
        return (self.out_features, self.in_features), self.codes, self.scales, self.statistics

    def matrix(self, dtype: torch.dtype | None = None) -> Tensor:
        """A new [outputs, inputs] tensor."""
        if torch.compiler.is_compiling():
            return cast(Tensor, nf4_operators.unpack(*self._held(), dtype or self.unpacked.dtype))
        return dequantize(self.packed, dtype or self.unpacked.dtype)

    @property
    def weight(self) -> Tensor:
        """For the models that read a layer's weight instead of calling it."""
        return (self.matrix().T if self.was_conv1d else self.matrix()).as_subclass(_ReadOnly)

    def logical_numel(self) -> int:
        return self.out_features * (self.in_features + (self.bias is not None))

    def follows_precision(self) -> bool:
        """Whether it now computes in the format that a plain layer would."""
        return self.compute_dtype is None or self.compute_dtype == compute_dtype(self.unpacked)

    def forward(self, x: Tensor) -> Tensor:
        around = compute_dtype(x)
        dtype = self.compute_dtype or around
        bias = None if self.bias is None else self.bias.to(dtype)
        rows = x.reshape(-1, x.shape[-1]).to(dtype)
        if torch.compiler.is_compiling():
            output: Tensor = nf4_operators.product(rows, *self._held(), True)
            output = output if bias is None else output + bias
        else:
            with torch.autocast(x.device.type, enabled=False):
                output = _Product.apply(rows, bias, self.matrix)  # type: ignore[no-untyped-call]
        return output.to(around).view(*x.shape[:-1], self.out_features)

    def plain(self, weight: Tensor | None = None) -> nn.Module:
        """The kind of layer that this one replaced, with its own values or with another [outputs, inputs] weight."""
        weight = self.matrix() if weight is None else weight.to(self.unpacked.dtype)
        with torch.device("meta"):
            layer: Any = (
                Conv1D(self.out_features, self.in_features)
                if self.was_conv1d
                else nn.Linear(self.in_features, self.out_features)
            )
        layer.weight, layer.bias = nn.Parameter((weight.T if self.was_conv1d else weight).contiguous()), self.bias
        plain: nn.Module = layer.train(self.training)
        return plain

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return f"{sizes}, double_quant={self.double_quant}, compute_dtype={self.compute_dtype}"


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class _Product(torch.autograd.Function):
    """Keeps neither the weight nor the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, matrix: Callable[[torch.dtype], Tensor]) -> Tensor:
        ctx.matrix = matrix
        return linear(x, matrix(x.dtype), bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        of_x = upstream @ ctx.matrix(upstream.dtype) if ctx.needs_input_grad[0] else None
        return of_x, upstream.sum(0) if ctx.needs_input_grad[1] else None, None


class _ReadOnly(Tensor):
    """A copy that passes for the weight. A write to it would be lost in silence."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        writes = name in ("__set__", "__setitem__") or (name.endswith("_") and not name.endswith("__"))
        if writes and isinstance(args[0] if args else kwargs.get("tensor"), cls):
            raise SettingError("The weight of a quantised layer cannot be changed. Load the model without quantize.")
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        return result.as_subclass(cls) if func == Tensor.data.__get__ else result  # type: ignore[attr-defined]
