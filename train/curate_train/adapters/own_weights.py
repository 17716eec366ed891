"""Parameters of the model itself that an adapter trains: biases, and whole modules.

Each adapter has copies, which take the originals' places while it is active. So a weight that is tied to one of them is
left as it was.
"""

from collections.abc import Iterable, Sequence

from torch import nn

from curate.errors import SettingError
from curate_train.adapters.layer import unwrapped
from curate_train.adapters.targets import matches, plain_modules


def whole_modules(model: nn.Module, names: Sequence[str]) -> list[str]:
    """The paths of the parameters of the modules that `modules_to_save` names."""
    modules = dict(plain_modules(model)) if names else {}
    paths = []
    for name in names:
        roots = tuple(f"{path}." for path in modules if matches(path, [name]))
        within = {path: module for path, module in modules.items() if f"{path}.".startswith(roots)}
        for path, module in within.items():
            keeps_state = module._buffers.keys() - module._non_persistent_buffers_set
            if keeps_state or hasattr(type(module), "logical_numel"):
                raise SettingError(f"modules_to_save: {path} is quantised or has buffers, so it cannot train whole.")
        found = [f"{path}.{leaf}" for path, each in within.items() for leaf, _ in each.named_parameters(recurse=False)]
        if not found:
            raise SettingError(f"modules_to_save: no module with parameters is named {name!r}.")
        paths += found
    return paths


def _place(model: nn.Module, path: str) -> tuple[nn.Module, str]:
    parent, _, leaf = path.rpartition(".")
    return unwrapped(model.get_submodule(parent)), leaf


class OwnWeights(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.originals: dict[str, nn.Parameter] = {}
        self._copies: dict[str, dict[str, nn.Parameter]] = {}

    def of(self, name: str | None) -> dict[str, nn.Parameter]:
        """By the path that each had before any adapter came."""
        return self._copies.get(name or "", {})

    def add(self, name: str, model: nn.Module, paths: Iterable[str]) -> None:
        copies = self._copies.setdefault(name, {})
        for path in paths:
            original = self.originals.setdefault(path, getattr(*_place(model, path)))
            copies.setdefault(path, nn.Parameter(original.detach().clone(), requires_grad=False))
        self._register()

    def adopt(self, model: nn.Module, active: str | None) -> None:
        """What was put into the model since, such as a new head, takes the place of the parameter that was there."""
        copies = self.of(active)
        for path, original in list(self.originals.items()):
            try:
                module, leaf = _place(model, path)
                # Under fake_quantized the attribute is a rounded copy.
                live = module._parameters.get(leaf)
            except AttributeError:
                live = None
            if live is original or (live is not None and live is copies.get(path)):
                continue
            if not isinstance(live, nn.Parameter):
                raise SettingError(
                    f"{path}, which an adapter trains, is no longer in the model. Change the model's layers first, "
                    "and add the adapter afterwards."
                )
            if any(live is held for held in self.held):  # Resizing ties the head to the embeddings again.
                setattr(*_place(model, path), live := nn.Parameter(live.detach().clone(), live.requires_grad))
            (copies if path in copies else self.originals)[path] = live
            self._register()

    def switch(self, model: nn.Module, name: str | None) -> None:
        for path, original in self.originals.items():
            setattr(*_place(model, path), self.of(name).get(path, original))

    def rename(self, old: str, new: str) -> None:
        self._copies[new] = self._copies.pop(old)

    def remove(self, name: str) -> None:
        """Of an adapter that is not active."""
        self._copies.pop(name, None)
        used = {path for copies in self._copies.values() for path in copies}
        self.originals = {path: weight for path, weight in self.originals.items() if path in used}
        self._register()

    def _register(self) -> None:
        """So that those that are not in the model at present change device and format with it."""
        groups = (self.originals, *self._copies.values())
        self.held = nn.ParameterList(weight for group in groups for weight in group.values())
