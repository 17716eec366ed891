"""What runs up to a named layer. This is found by running the model, as the order of definition may be another."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from curate.errors import SettingError
from curate_train.models.parts import evaluating
from curate_train.transfer.calling import Inputs, call, ordinary_attention


@dataclass(frozen=True)
class Extractor:
    """The part of a model that has run when the layer `name` returns for the last time."""

    name: str
    calls: list[nn.Module]  # The outermost ones, in order. A module may be called more than once.
    weights: list[nn.Parameter]
    tied: list[nn.Parameter]  # Those of them that are also used later.
    modules: list[nn.Module]
    shared: list[nn.Module]  # These run on both sides: those around the layer, and stateless ones that are used again.
    returns: int  # How often the last of `calls` returns in one pass.


def suggestion(name: str, names: Iterable[str]) -> str:
    names = [each for each in names if each]
    near = [each for each in names if each.endswith(f".{name}")][:4] or get_close_matches(name, names, 4)
    return f"Did you mean {', '.join(near)}?" if near else f"The names begin: {', '.join(names[:8])}."


def layer_named(model: nn.Module, name: str) -> nn.Module:
    layers = dict(model.named_modules(remove_duplicate=False))
    if not isinstance(name, str) or not name or name not in layers:
        raise SettingError(f"{type(model).__name__} has no layer {name!r}. {suggestion(str(name), layers)}")
    layer: nn.Module = layers[name]
    return layer


class _Trace(TorchFunctionMode):
    """Time is the number of calls that have returned. Weights are watched too: one may be used outside its module."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[nn.Module, int]] = []  # In the order of their return, each with the time of its start.
        self.uses: dict[nn.Parameter, list[int]] = {}
        self._starts: list[int] = []

    def begin(self, module: nn.Module, arguments: object) -> None:
        self._starts.append(len(self.calls))

    def end(self, module: nn.Module, arguments: object, output: object) -> None:
        self.calls.append((module, self._starts.pop()))

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if any(isinstance(each, Tensor) for each in tree_leaves(result)):  # To ask for a shape or a dtype is no use.
            for each in tree_leaves((args, kwargs)):
                if isinstance(each, nn.Parameter):
                    self.uses.setdefault(each, []).append(len(self.calls))
        return result


def _traced(model: nn.Module, inputs: Inputs) -> _Trace:
    trace = _Trace()
    with ExitStack() as stack, torch.no_grad(), evaluating(model), ordinary_attention():
        for module in model.modules():
            stack.enter_context(module.register_forward_pre_hook(trace.begin))
            stack.enter_context(module.register_forward_hook(trace.end))
        with trace:
            call(model, inputs)
    return trace


def _listed(model: nn.Module) -> _Trace:
    """The trace of a Sequential, whose order is that of its definition."""
    trace = _Trace()

    def walk(module: nn.Module) -> None:
        trace.begin(module, None)
        if _is_sequential(module):
            for child in module._modules.values():
                assert child is not None
                walk(child)
        else:
            for weight in module.parameters():
                trace.uses.setdefault(weight, []).append(len(trace.calls))
        trace.end(module, None, None)

    walk(model)
    return trace


def _is_sequential(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward


def order_is_listed(model: nn.Module, name: str) -> bool:
    parts = name.split(".")
    return all(_is_sequential(model.get_submodule(".".join(parts[:depth]))) for depth in range(len(parts)))


def find_extractor(model: nn.Module, name: str, inputs: Inputs | None) -> Extractor:
    """`inputs` may be None where `order_is_listed`."""
    layer = layer_named(model, name)
    trace = _listed(model) if inputs is None else _traced(model, inputs)
    within = set(layer.modules())  # A list of layers is never called itself.
    ends = [time for time, (module, _) in enumerate(trace.calls, 1) if module in within]
    if not ends:
        raise SettingError(
            f"{name} is never called when the model runs, so it has no place in the order. Name another."
        )
    end = max((time for time in ends if trace.calls[time - 1][0] is layer), default=ends[-1])
    calls: list[nn.Module] = []
    time = end
    while time:
        module, time = trace.calls[time - 1]
        calls.insert(0, module)
    later = {module for module, _ in trace.calls[end:]}
    # To run a module again is no reason to let it change: its weights and statistics serve the frozen part too.
    inside = dict.fromkeys(module for outer in (*calls, layer) for module in outer.modules())
    modules = [module for module in inside if module not in later or module.state_dict()]
    around = [module for module, start in trace.calls[end:] if start < end]
    shared = list(dict.fromkeys([*around, *(module for module in inside if module not in modules)]))
    used = [weight for weight, times in trace.uses.items() if times[0] < end]
    weights = list(dict.fromkeys([*used, *(weight for module in modules for weight in module.parameters())]))
    tied = [weight for weight in weights if trace.uses.get(weight, [0])[-1] >= end]
    returns = sum(module is calls[-1] for module, _ in trace.calls[:end])
    return Extractor(name, calls, weights, tied, modules, shared, returns)
