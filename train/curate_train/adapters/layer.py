"""The one way in which adapters enter a model: a layer is replaced by a wrapper that holds it and its adapters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from curate.errors import SettingError
from curate_train.adapters.routing import route
from curate_train.fused.projections import Projection, project
from curate_train.precision.nf4_layer import NF4Linear

LINEAR = (nn.Linear, Conv1D, NF4Linear)
# Layers of one parent that are called in turn on the same input.
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def matrix(layer: Any) -> Tensor:
    """A linear layer's weight, as [outputs, inputs]. A quantised one is unpacked at each call."""
    if isinstance(layer, NF4Linear):
        return layer.matrix()
    weight: Tensor = layer.weight
    return weight.T if isinstance(layer, Conv1D) else weight


def shape_of(layer: Any) -> tuple[int, int]:
    """Outputs and inputs."""
    return (layer.nf, layer.nx) if isinstance(layer, Conv1D) else (layer.out_features, layer.in_features)


def with_weight(layer: Any, weight: Tensor) -> nn.Module:
    """A plain layer like this one, with another [outputs, inputs] weight. Layers that shared the old one keep it."""
    if isinstance(layer, NF4Linear):
        return layer.plain(weight)
    weight = weight.to(layer.weight.dtype)
    layer.weight = nn.Parameter((weight.T if isinstance(layer, Conv1D) else weight).contiguous())
    return cast(nn.Module, layer)


def is_frozen_and_plain(layer: Any) -> bool:
    """Whether the layer's weight and bias say all that calling it would do."""
    hooked = layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
    if type(layer) is NF4Linear:
        plain = layer.follows_precision()
    else:
        plain = type(layer) in LINEAR and type(layer.weight) is nn.Parameter and not layer.weight.requires_grad
    return plain and not hooked and not (layer.bias is not None and layer.bias.requires_grad)


class Adapter(nn.Module, ABC):
    """What one method adds to one layer."""

    @abstractmethod
    def forward(self, base: nn.Module, x: Tensor) -> Tensor:
        """The adapted layer's output."""

    @abstractmethod
    def _merged(self, weight: Tensor) -> Tensor:
        """The FP32 [outputs, inputs] weight with which the base layer alone would give that output."""

    def _merged_bias(self, bias: Tensor) -> Tensor:
        return bias

    @torch.no_grad()
    def merge_weights(self, base: Any) -> nn.Module:
        """A plain layer that computes what this adapter on `base` does. `base` is changed, unless it is quantised."""
        weight = self._merged(matrix(base).float())
        if base.bias is not None:
            base.bias = nn.Parameter(self._merged_bias(base.bias.float()).to(base.bias.dtype))
        return with_weight(base, weight)

    @abstractmethod
    def _stored(self) -> dict[str, Tensor]:
        """The adapter's own tensors, by what follows the layer's name in peft's files."""

    def _projection(self, base: nn.Module) -> Projection | None:
        """The adapted layer in the form that has a fused backward pass, if at present it has that form."""
        return None


def keep_dense(model: nn.Module) -> None:
    """torch's own encoder infers on nested tensors, which adapters do not take."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def _nothing(*_: Any) -> None:
    return None


def _refuse_routes() -> None:
    if route.get() is not None:
        raise SettingError("compile: adapters that are chosen for one call cannot be compiled. Use set_active_adapter.")


class AdaptedLayer(nn.Module):
    """Stands in the place of a targeted layer, which it keeps as `base_layer`."""

    _is_compiled = False

    def __init__(self, base_layer: nn.Module) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.adapters = nn.ModuleDict()
        # nn.TransformerEncoderLayer infers from its layers' weights, without calling them, unless it finds a hook.
        self.adapters.register_forward_pre_hook(_nothing)
        self.active: str | None = None
        self.siblings: _Siblings | None = None
        self.train(base_layer.training)

    def __getattr__(self, name: str) -> Any:
        """Models read a layer's `weight` or `out_features`."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "base_layer" or name.startswith("_"):
                raise
            return getattr(self.base_layer, name)

    @property
    def adapter(self) -> Adapter | None:
        """The active one, if that targets this layer."""
        return cast(Adapter | None, self.adapters._modules.get(self.active or ""))

    def _projection(self) -> Projection | None:
        return None if (adapter := self.adapter) is None else adapter._projection(self.base_layer)

    @contextmanager
    def while_compiled(self) -> Iterator[Callable[[], None]]:
        """A graph cannot read a context variable, so this gives a check to make before each call of one."""
        self._is_compiled = True
        try:
            yield _refuse_routes
        finally:
            del self._is_compiled

    def forward(self, x: Tensor) -> Tensor:
        if not (self._is_compiled and torch.compiler.is_compiling()):
            if (routed := route.get()) is not None:
                return routed(self, x)  # type: ignore[no-any-return]
            if self.siblings is not None and (output := self.siblings.output(self, x)) is not None:
                return output
        result: Tensor = self.base_layer(x) if (adapter := self.adapter) is None else adapter(self.base_layer, x)
        return result


def unwrapped(module: nn.Module) -> nn.Module:
    return module.base_layer if isinstance(module, AdaptedLayer) else module


class _Siblings:
    """The first one's call computes all of them. The others take their part if they are given the very same tensor."""

    def __init__(self, layers: Sequence[AdaptedLayer]) -> None:
        self._layers = layers
        self._waiting: dict[AdaptedLayer, tuple[Tensor, Tensor]] = {}

    def output(self, layer: AdaptedLayer, x: Tensor) -> Tensor | None:
        if layer is not self._layers[0]:
            given, output = self._waiting.pop(layer, (None, None))
            return output if given is x else None
        projections = [projection for each in self._layers if (projection := each._projection()) is not None]
        if len(projections) < len(self._layers):
            return None
        first, *others = project(x, projections)
        self._waiting = {each: (x, output) for each, output in zip(self._layers[1:], others, strict=True)}
        return first


@contextmanager
def sharing_inputs(model: nn.Module) -> Iterator[None]:
    """For one thread at a time, so it is on only in training."""
    joined = []
    for parent in model.modules():
        for names in _SIBLINGS:
            layers = [layer for name in names if isinstance(layer := parent._modules.get(name), AdaptedLayer)]
            if len(layers) > 1 and len({shape_of(layer.base_layer)[1] for layer in layers}) == 1:
                siblings = _Siblings(layers)
                for layer in layers:
                    layer.siblings = siblings
                joined += layers
    try:
        yield
    finally:
        for layer in joined:
            layer.siblings = None
