"""A live model whose adapters come from a cache.

The model holds no adapter. A request takes its own along, so a swap copies nothing and waits for no other request.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from curate.errors import SettingError
from curate_train.adapters.config import PeftConfig
from curate_train.adapters.held import AdapterWeights
from curate_train.adapters.layer import AdaptedLayer, Adapter
from curate_train.adapters.lora import LoraLayer
from curate_train.adapters.request import Choice, Request
from curate_train.adapters.routing import simplest
from curate_train.adapters.saving import PREFIX
from curate_train.adapters.tiles import Factors
from curate_train.models.weights import copy_or_mismatch

Names = str | AdapterWeights | Sequence[str | AdapterWeights | None] | None
_MOST_PATTERNS = 64


class _Pattern(NamedTuple):
    """All that plain LoRA adapters with the same settings share. With it, the next one needs no modules built."""

    shapes: dict[str, torch.Size]
    factors: dict[str, tuple[str, str, float]]


class ServedModel(nn.Module):
    """What `LoraAdapterCache.attach` returns. It is called like the model, from any number of threads."""

    def __init__(self, model: nn.Module, find: Callable[[str], AdapterWeights]) -> None:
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
        self._find, self._lock = find, threading.Lock()
        self._paths: dict[AdaptedLayer, str] = {}
        self._layers: dict[str, AdaptedLayer] = {}
        self._patterns: dict[PeftConfig, _Pattern] = {}
        # An entry lasts as long as the cache, or a request, holds the weights.
        self._ready: WeakKeyDictionary[AdapterWeights, Choice] = WeakKeyDictionary()
        self._is_attached = True

    def forward(self, *arguments: Any, adapter_names: Names = None, **keywords: Any) -> Any:
        """`adapter_names` is one name for all rows, or a list with one for each. None is the base model."""
        return Request(self.wrapped, self._paths, adapter_names, self._choice).call(*arguments, **keywords)

    def generate(self, *arguments: Any, adapter_names: Names = None, **keywords: Any) -> Any:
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
        config, saved = weights._opened(self.wrapped)
        tensors, pattern = saved.tensors, self._patterns.get(config)
        if pattern is None or pattern.shapes != {key: tensor.shape for key, tensor in tensors.items()}:
            return self._built(weights, config, tensors)
        parts = {}
        for path, (down, up, scale) in pattern.factors.items():
            device = _device_of(self._layers[path].base_layer)
            parts[path] = Factors(tensors[down].to(device), tensors[up].to(device), scale)
        return Choice(parts)

    def _built(self, weights: AdapterWeights, config: PeftConfig, tensors: dict[str, Tensor]) -> Choice:
        model, shapes = self.wrapped, {key: tensor.shape for key, tensor in tensors.items()}
        try:
            adapters = config.adapters_for(model)
            if config.trained_biases(model, list(adapters)):
                raise SettingError("it trains the model's biases, which all requests share. Load it as a PeftModel")
            companion = config.companion_for(model, adapters)
        except SettingError as error:
            raise weights._misfit(str(error).rstrip(".")) from error
        bases = {path: _unwrapped(model.get_submodule(path)) for path in adapters}
        own = {f"{PREFIX}{path}.{key}": own for path, each in adapters.items() for key, own in each.stored().items()}
        own |= companion.stored() if companion else {}
        if mismatch := _other_base(config, bases, tensors) or copy_or_mismatch(tensors, own):
            raise weights._misfit(mismatch)
        for key, tensor in own.items():
            # One copy serves the cache and the model.
            if tensor.is_cpu and tensor.dtype == tensors[key].dtype:
                tensor.data = tensors[key]
        if companion is not None:
            companion.to(_device_of(model)).eval().requires_grad_(False)
        for path, adapter in adapters.items():
            adapter.to(_device_of(bases[path])).eval().requires_grad_(False)
            self._open(path, bases[path])
        parts = {path: simplest(adapter, bases[path]) for path, adapter in adapters.items()}
        if companion is None and shapes.keys() == own.keys():
            self._remember(config, adapters, parts, shapes)
        return Choice(parts, companion)

    def _remember(
        self, config: PeftConfig, adapters: Mapping[str, Adapter], parts: Mapping[str, Any], shapes: dict[str, Any]
    ) -> None:
        if all(type(adapters[path]) is LoraLayer and isinstance(part, Factors) for path, part in parts.items()):
            if len(self._patterns) >= _MOST_PATTERNS:
                self._patterns.clear()
            factors = {
                path: (f"{PREFIX}{path}.lora_A.weight", f"{PREFIX}{path}.lora_B.weight", part.scale)
                for path, part in parts.items()
            }
            self._patterns[config] = _Pattern(shapes, factors)

    def _open(self, path: str, base: nn.Module) -> None:
        """Requests may be running: for them, the wrapper computes what the layer did."""
        if path not in self._layers:
            self._layers[path] = layer = AdaptedLayer(base)
            self._paths[layer] = path
            self._place(path, layer)

    def _place(self, path: str, module: nn.Module) -> None:
        parent, _, name = path.rpartition(".")
        _unwrapped(self.wrapped.get_submodule(parent))._modules[name] = module


def _unwrapped(module: nn.Module) -> nn.Module:
    return module.base_layer if isinstance(module, AdaptedLayer) else module


def _device_of(module: nn.Module) -> torch.device:
    return next(module.parameters()).device


def _other_base(config: PeftConfig, bases: Mapping[str, Any], tensors: dict[str, Tensor]) -> str | None:
    for path, base in bases.items():
        if (theirs := tensors.pop(key := f"{PREFIX}{path}.base_layer.weight", None)) is not None:
            ours = base.weight.detach().cpu().float()
            if ours.shape != theirs.shape or not torch.allclose(ours, theirs.float(), rtol=2**-7, atol=1e-6):
                return f"{key} differs from the model's own"
    return None
