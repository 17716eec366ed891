"""Putting the fused layers in the place of a model's own, for as long as it trains.

A layer is known by its parts, and is swapped only if the stand-in gives its output on a trial input. The stand-in holds
the same parameters under the same names.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from curate_train.fused.gate import swiglu
from curate_train.fused.norm import rms_norm
from curate_train.fused.rotary import rotate_pair
from curate_train.models.parts import agree, evaluating

_ROTARY = "apply_rotary_pos_emb"
# They rename old keywords, or choose among the hub's kernels for that same function.
_IDLE_DECORATORS = ("transformers.utils.deprecation", "kernels.")


class _Norm(nn.Module):
    def __init__(self, weight: nn.Parameter, epsilon: float, offset: float) -> None:
        super().__init__()
        self.weight, self.epsilon, self.offset = weight, epsilon, offset

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight.float() + self.offset if self.offset else self.weight, self.epsilon)


class _GatedMlp(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self._modules.update(original._modules)

    def forward(self, x: Tensor) -> Tensor:
        layers: Any = self
        result: Tensor = layers.down_proj(swiglu(layers.gate_proj(x), layers.up_proj(x)))
        return result


def _trial(*shape: int, like: Tensor) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(like.device)


def _norm_for(module: Any) -> nn.Module | None:
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    has_form = list(module._parameters) == ["weight"] and not module._modules and not module._buffers
    if not type(module).__name__.endswith("RMSNorm") or not has_form or not isinstance(epsilon, float):
        return None
    if type(module.weight) is not nn.Parameter or module.weight.ndim != 1:
        return None
    # With weights of its own, since a new model's would hide an offset; and with rows small enough to show epsilon.
    weight = _trial(len(module.weight), like=module.weight)
    x = (_trial(2, len(weight), like=weight) + 1) * weight.new_tensor([[1], [epsilon**0.5]])
    theirs = torch.func.functional_call(module, {"weight": weight}, (x,))
    for offset in (0.0, 1.0):
        if torch.allclose(rms_norm(x, weight + offset, epsilon), theirs, rtol=1e-4, atol=1e-5):
            return _Norm(module.weight, epsilon, offset)
    return None


def _mlp_for(module: Any, known: dict[type, Any]) -> nn.Module | None:
    """Only the classes whose `forward` uses nothing else: a multiplier or a clamp may not show in a trial."""
    parts = {"gate_proj", "up_proj", "down_proj", "act_fn"}
    if set(module._modules) != parts or module._parameters or set(type(module).forward.__code__.co_names) != parts:
        return None
    weight = next(module.gate_proj.parameters())
    x = _trial(1, 2, module.gate_proj.in_features, like=weight)
    x = x.to(weight.dtype) if weight.is_floating_point() else x
    if not torch.equal(module.act_fn(x), silu(x)):
        return None
    ours = _GatedMlp(module)
    if type(module) not in known:
        known[type(module)] = agree(ours(x), module(x))
    return ours if known[type(module)] else None


def _attention_for(module: Any, known: dict[type, Any]) -> nn.Module | None:
    """A twin of the layer that runs the same code, in which the name of the rotary function stands for ours."""
    forward = type(module).forward
    while hasattr(forward, "__wrapped__") and forward.__globals__["__name__"].startswith(_IDLE_DECORATORS):
        forward = forward.__wrapped__
    if _ROTARY not in forward.__code__.co_names or _ROTARY not in forward.__globals__:
        return None
    if (weight := next(module.parameters(), None)) is None or weight.is_meta:
        return None
    if type(module) not in known:
        known[type(module)] = _with_our_rotary(forward, weight)
    if (code := known[type(module)]) is None:
        return None
    twin: nn.Module = copy.copy(module)
    twin.forward = MethodType(code, twin)
    return twin


def _with_our_rotary(forward: FunctionType, like: Tensor) -> FunctionType | None:
    """One for all layers of a class, which can then share a compiled graph."""
    own = forward.__globals__[_ROTARY]
    query, key, cos, sin = _trial(4, 1, 2, 3, 64, like=like)
    # Not `rotate_pair`, which calls `own` where no kernel suits, though one may suit once the model has moved.
    ours = [x * cos[:, :1] + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin[:, :1] for x in (query, key)]
    try:
        theirs = own(query, key, cos[:, 0], sin[:, 0])
        if not torch.allclose(torch.cat(ours), torch.cat(theirs), atol=1e-5):
            return None
    except (TypeError, RuntimeError):
        return None
    names = forward.__globals__ | {_ROTARY: partial(rotate_pair, own)}
    # With it, torch.compile would look names up in the module instead.
    del names["__name__"]
    code = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    code.__kwdefaults__ = forward.__kwdefaults__
    return code


def _stand_in(module: nn.Module, known: dict[type, Any]) -> nn.Module | None:
    if _is_hooked(module) or not isinstance(type(module).forward, FunctionType):
        return None
    return _norm_for(module) or _mlp_for(module, known) or _attention_for(module, known)


def _is_hooked(module: nn.Module) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    return bool(hooks) or "forward" in vars(module)


@contextmanager
def fused_layers(model: nn.Module) -> Iterator[None]:
    swaps = []
    known: dict[type, Any] = {}
    with torch.no_grad(), evaluating(model):
        for parent in model.modules():
            for name, child in parent.named_children():
                if (ours := _stand_in(child, known)) is not None:
                    swaps.append((parent, name, child, ours))
    for parent, name, child, ours in swaps:
        parent._modules[name], ours.training = ours, child.training
    try:
        yield
    finally:
        for parent, name, child, _ in swaps:
            parent._modules[name] = child
