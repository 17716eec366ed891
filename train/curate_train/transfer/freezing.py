"""Freezing. A frozen layer also runs as in evaluation, so its batch norms keep their statistics and its dropout is off.

That is held by hooks, which outlast `model.train()`, go with a copy of the model, and are not in its state dict.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from curate.errors import SettingError
from curate_train.transfer.order import Extractor, suggestion

log = logging.getLogger("curate")


def _as_in_evaluation(module: nn.Module, arguments: object) -> None:
    module.training = False


class _Pause:
    """Modules that run on both sides of the boundary are in evaluation mode until it is passed.

    Their own code may hold dropout, as in `F.dropout(x, training=self.training)`.
    """

    def __init__(self, model: nn.Module, extractor: Extractor) -> None:
        self.returns, self.awaited = extractor.returns, 0
        self.paused: list[nn.Module] = []
        model.register_forward_pre_hook(self.begin)
        model.register_forward_hook(self.resume, always_call=True)
        extractor.calls[-1].register_forward_hook(self.passed)
        for module in extractor.shared:
            module.register_forward_pre_hook(self.pause)

    def begin(self, *_: object) -> None:
        self.awaited = self.returns

    def pause(self, module: nn.Module, arguments: object) -> None:
        if self.awaited > 0 and module.training:
            module.training = False
            self.paused.append(module)

    def passed(self, *_: object) -> None:
        self.awaited -= 1
        if not self.awaited:
            self.resume()

    def resume(self, *_: object) -> None:
        for module in self.paused:
            module.training = True
        self.awaited, self.paused = 0, []


def _of_a_pause(hook: object) -> bool:
    return isinstance(getattr(hook, "__self__", None), _Pause)


def is_held(module: nn.Module) -> bool:
    return _as_in_evaluation in module._forward_pre_hooks.values()


def is_paused(module: nn.Module) -> bool:
    return any(map(_of_a_pause, module._forward_pre_hooks.values()))


def _remove_hooks(modules: Iterable[nn.Module], chosen: Callable[[Any], bool]) -> None:
    for module in modules:
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for number in [number for number, hook in hooks.items() if chosen(hook)]:
                del hooks[number]
                module._forward_hooks_always_called.pop(number, None)


def _freeze(modules: Iterable[nn.Module], weights: Iterable[nn.Parameter]) -> None:
    for weight in weights:
        weight.requires_grad, weight.grad = False, None  # An optimizer would go on applying an old gradient.
    for module in modules:
        if not is_held(module):
            module.register_forward_pre_hook(_as_in_evaluation)


def freeze_extractor(model: nn.Module, extractor: Extractor) -> None:
    _warn_of_ties(model, [weight for weight in extractor.tied if weight.requires_grad], "frozen")
    _freeze(extractor.modules, extractor.weights)
    _remove_hooks(model.modules(), _of_a_pause)
    _Pause(model, extractor)


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    modules, weights, others = _matching(model, patterns)
    _warn_of_ties(model, [weight for weight in others if weight.requires_grad], "frozen")
    whole = (each for each in model.modules() if (own := set(each.parameters())) and own <= weights)
    _freeze([*modules, *whole], weights)


def unfreeze(model: nn.Module, patterns: Sequence[str]) -> None:
    modules, weights, others = _matching(model, patterns)
    _warn_of_ties(model, [weight for weight in others if not weight.requires_grad], "unfrozen")
    for weight in weights:
        weight.requires_grad = weight.is_floating_point()
    modules |= {module for module in model.modules() if not weights.isdisjoint(module.parameters())}
    if any(map(is_held, modules)):
        _remove_hooks(model.modules(), _of_a_pause)
    _remove_hooks(modules, lambda hook: hook is _as_in_evaluation)


def _matching(model: nn.Module, patterns: Sequence[str]) -> tuple[set[nn.Module], set[nn.Parameter], set[nn.Parameter]]:
    """The modules and weights that match, and those weights that also have a name which does not."""
    modules = dict(model.named_modules(remove_duplicate=False))
    weights = dict(model.named_parameters(remove_duplicate=False))
    names, chosen = [*modules, *weights], set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise SettingError(f"Give each pattern as a string of its own, such as 'encoder.*', and not {pattern!r}.")
        if not (found := {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}):
            raise SettingError(
                f"No layer or weight matches {pattern!r}. A pattern is a whole name, in which * stands for anything. "
                f"{suggestion(pattern, names)}"
            )
        chosen |= found
    matched = {weight for name, weight in weights.items() if name in chosen}
    others = {weight for name, weight in weights.items() if name not in chosen}
    return {module for name, module in modules.items() if name in chosen}, matched, matched & others


def _warn_of_ties(model: nn.Module, weights: Iterable[nn.Parameter], change: str) -> None:
    for weight in weights:
        names = [name for name, each in model.named_parameters(remove_duplicate=False) if each is weight]
        log.warning(f"{' = '.join(names)} serves in several places, and is now {change} in all of them.")
