"""A live model whose adapters come from a cache.

The model holds no adapter. A request takes its own along, so a swap copies nothing and waits for no other request.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from curate.errors import InputError, SettingError
from curate.models.attention import varying_lengths
from curate_train.adapters import base_check
from curate_train.adapters.config import PeftConfig
from curate_train.adapters.fitting import fit
from curate_train.adapters.held import AdapterWeights
from curate_train.adapters.layer import AdaptedLayer, Adapter, unwrapped
from curate_train.adapters.lora import LoraLayer
from curate_train.adapters.request import Choice, Request
from curate_train.adapters.routing import simplest
from curate_train.adapters.saving import PREFIX
from curate_train.adapters.tiles import Factors

Names = str | AdapterWeights | Sequence[str | AdapterWeights | None] | None
_MOST_REMEMBERED = 64


class _Pattern(NamedTuple):
    """All that plain LoRA adapters with the same settings share. With it, the next one needs no modules built."""

    shapes: dict[str, torch.Size]
    factors: dict[str, tuple[str, str, float]]


class ServedModel(nn.Module):
    """What `LoraAdapterCache.attach` returns. It is called like the model, from any number of threads."""

    def __init__(self, model: nn.Module, find: Callable[[str], AdapterWeights], check_base: bool) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise SettingError(f"attach takes a torch module, not {model!r}. load_model(name) gives one.")
        if hasattr(model, "peft_config") or any(isinstance(module, AdaptedLayer) for module in model.modules()):
            raise SettingError("This model has adapters already. Attach its base model, and put them into the cache.")
        self._trainable = [weight for weight in model.parameters() if weight.requires_grad]
        self.wrapped = model.requires_grad_(False)
        self.eval()
        # By this name PeftModel, save_model and a second `attach` know that the layers are not plain.
        vars(model)["peft_config"] = {}
        self._find, self._checks_base, self._lock = find, check_base, threading.Lock()
        self._paths: dict[AdaptedLayer, str] = {}
        self._layers: dict[str, AdaptedLayer] = {}
        self._patterns: dict[str, _Pattern] = {}
        self._known_bases: set[str] = set()
        # An entry lasts as long as the cache, or a request, holds the weights.
        self._ready: WeakKeyDictionary[AdapterWeights, Choice] = WeakKeyDictionary()
        self._is_attached = True

    def forward(self, *arguments: Any, adapter_names: Names = None, **keywords: Any) -> Any:
        """`adapter_names` is one name for all rows, or a list with one for each. None is the base model."""
        return Request(self.wrapped, self._paths, adapter_names, self._choice).call(*arguments, **keywords)

    @varying_lengths()
    def generate(self, *arguments: Any, adapter_names: Names = None, **keywords: Any) -> Any:
        """The model's `generate`, with `adapter_names` as in a call."""
        return Request(self.wrapped, self._paths, adapter_names, self._choice).generate(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name == "wrapped" else getattr(self.wrapped, name)

    def unload(self) -> Any:
        """The plain model, in evaluation mode. No request may be running, and this wrapper is of no use afterwards."""
        with self._lock:
            if self._is_attached:
                for path, layer in self._layers.items():
                    self._place(path, layer.base_layer)
                for weight in self._trainable:
                    weight.requires_grad_(True)
                del vars(self.wrapped)["peft_config"]
                self._ready.clear()
                self._is_attached = False
        return self.wrapped

    def save_pretrained(self, *_: Any, **__: Any) -> None:
        raise SettingError("A served model cannot be saved. Use save_model(model.unload(), folder) for its base.")

    def _choice(self, name: str | AdapterWeights) -> Choice:
        weights = name if isinstance(name, AdapterWeights) else self._find(name)
        if (choice := self._ready.get(weights)) is not None:
            return choice
        with self._lock, torch.inference_mode(False), torch.no_grad():
            if not self._is_attached:
                raise SettingError("This model was unloaded. Attach it again.")
            if weights not in self._ready:
                self._ready[weights] = self._prepared(weights)
            return self._ready[weights]

    def _prepared(self, weights: AdapterWeights) -> Choice:
        self._check_base(weights)
        config, saved = weights._opened(self.wrapped)
        # Not the settings themselves, which are equal whatever the order of their patterns. The first match counts.
        tensors, pattern = saved.tensors, self._patterns.get(repr(config))
        if pattern is None or pattern.shapes != {key: tensor.shape for key, tensor in tensors.items()}:
            return self._built(weights, config, tensors)
        parts = {}
        for path, (down, up, scale) in pattern.factors.items():
            device = _device_of(self._layers[path].base_layer)
            parts[path] = Factors(tensors[down].to(device), tensors[up].to(device), scale)
        return Choice(parts)

    def _check_base(self, weights: AdapterWeights) -> None:
        """The model is frozen, so each description of a base is compared with it once."""
        if not self._checks_base or (description := weights._base()) in self._known_bases:
            return
        try:
            base_check.check_base(weights._saved, self.wrapped, {}, Path(weights._origin))
        except InputError as error:
            raise InputError(f"{error} With a cache, pass it to attach.") from error
        if len(self._known_bases) >= _MOST_REMEMBERED:
            self._known_bases.clear()
        self._known_bases.add(description)

    def _built(self, weights: AdapterWeights, config: PeftConfig, tensors: dict[str, Tensor]) -> Choice:
        try:
            adapters, companion, own = fit(config, self.wrapped, tensors)
        except SettingError as error:
            raise weights._misfit(str(error).rstrip(".")) from error
        if companion is not None:
            companion.to(_device_of(self.wrapped)).eval().requires_grad_(False)
        parts = {}
        for path, adapter in adapters.items():
            self._open(path, base := unwrapped(self.wrapped.get_submodule(path)))
            parts[path] = simplest(adapter.to(_device_of(base)).eval().requires_grad_(False), base)
        if companion is None and tensors.keys() == own.keys():
            self._remember(config, adapters, parts, {key: tensor.shape for key, tensor in tensors.items()})
        return Choice(parts, companion)

    def _remember(
        self, config: PeftConfig, adapters: Mapping[str, Adapter], parts: Mapping[str, Any], shapes: dict[str, Any]
    ) -> None:
        if all(type(adapters[path]) is LoraLayer and isinstance(part, Factors) for path, part in parts.items()):
            if len(self._patterns) >= _MOST_REMEMBERED:
                self._patterns.clear()
            factors = {
                path: (f"{PREFIX}{path}.lora_A.weight", f"{PREFIX}{path}.lora_B.weight", part.scale)
                for path, part in parts.items()
            }
            self._patterns[repr(config)] = _Pattern(shapes, factors)

    def _open(self, path: str, base: nn.Module) -> None:
        """Requests may be running: for them, the wrapper computes what the layer did."""
        if path not in self._layers:
            self._layers[path] = layer = AdaptedLayer(base)
            self._paths[layer] = path
            self._place(path, layer)

    def _place(self, path: str, module: nn.Module) -> None:
        parent, _, name = path.rpartition(".")
        unwrapped(self.wrapped.get_submodule(parent))._modules[name] = module


def _device_of(module: nn.Module) -> torch.device:
    return next(module.parameters()).device
