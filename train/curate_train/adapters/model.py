"""A model with adapters: adding, choosing, saving, loading and merging them."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from curate.errors import InputError, SettingError
from curate_train.adapters import files, saving
from curate_train.adapters.companion import Companion
from curate_train.adapters.config import PeftConfig, Saved
from curate_train.adapters.layer import AdaptedLayer, Adapter, matrix, sharing_inputs, with_weight
from curate_train.adapters.routing import per_row
from curate_train.models.parts import find_transformer

DEFAULT = "default"
_NO_COMPANION = Companion()


class PeftModel(nn.Module):
    """Freezes `model`, and puts adapters into it in place. It is called like the model, and has its attributes."""

    def __init__(self, model: nn.Module, config: PeftConfig, name: str = DEFAULT) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise SettingError(f"PeftModel takes a torch module, not {model!r}. load_model(name) gives one.")
        if hasattr(model, "peft_config") or any(isinstance(module, AdaptedLayer) for module in model.modules()):
            raise SettingError("This model has adapters already. Use add_adapter, or merge_and_unload first.")
        self.wrapped = model
        self.companions = nn.ModuleDict()
        self.training = model.training
        self.peft_config: dict[str, PeftConfig] = {}
        self.active_adapter: str | None = None
        self._layers: dict[str, AdaptedLayer] = {}
        # The values of the model's own biases under each adapter that trains them, and under None its originals.
        self._biases: dict[str | None, dict[str, Tensor]] = {None: {}}
        self._was_frozen = {path for path, weight in model.named_parameters() if not weight.requires_grad}
        self.add_adapter(name, config)
        self.set_active_adapter(name)

    @classmethod
    def from_pretrained(cls, model: nn.Module, folder: str | os.PathLike[str], name: str = DEFAULT) -> Self:
        """`model` with the adapter that `save_adapters` or peft wrote to `folder`."""
        saved = files.read_adapter(Path(folder))
        adapted = cls(model, files.config_of(saved, model, Path(folder)), name)
        try:
            adapted._fill(name, saved, Path(folder))
        except InputError:
            adapted._unload()
            raise
        return adapted

    def forward(self, *arguments: Any, adapter_names: Sequence[str | None] | None = None, **keywords: Any) -> Any:
        """`adapter_names` has one for each row, in the place of the active adapter. None is the base model."""
        if adapter_names is not None:
            with per_row(self, adapter_names):
                return self.wrapped(*arguments, **keywords)
        return (self.companion or _NO_COMPANION).call(self.wrapped, *arguments, **keywords)

    def generate(self, *arguments: Any, adapter_names: Sequence[str | None] | None = None, **keywords: Any) -> Any:
        if adapter_names is not None:
            with per_row(self, adapter_names):
                return _NO_COMPANION.generate(self.wrapped, *arguments, **keywords)
        return (self.companion or _NO_COMPANION).generate(self.wrapped, *arguments, **keywords)

    @property
    def companion(self) -> Companion | None:
        """That of the active adapter."""
        return self._companion(self.active_adapter)

    def _companion(self, name: str | None) -> Companion | None:
        return cast(Companion | None, self.companions._modules.get(name or ""))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "wrapped" or name.startswith("__"):
                raise
            return getattr(self.wrapped, name)

    def add_adapter(self, name: str, config: PeftConfig) -> None:
        """The active adapter stays active."""
        if not isinstance(config, PeftConfig):
            raise SettingError(f"An adapter needs settings such as curate_train.LoraConfig(), not {type(config)}.")
        if not isinstance(name, str) or not name or "." in name or hasattr(nn.ModuleDict(), name):
            raise SettingError(
                f"{name!r} cannot name an adapter: use text with no dot that names no method of torch's."
            )
        config = config.resolved()
        if name in self.peft_config:
            raise SettingError(f"There is an adapter named {name!r} already.")
        config.prepare_base(self.wrapped)
        adapters = config.adapters_for(self.wrapped)
        biased = config.trained_biases(self.wrapped, list(adapters))
        if (companion := config.companion_for(self.wrapped, adapters)) is not None:
            device = next(self.wrapped.parameters()).device
            self.companions[name] = companion.to(device).train(self.training).requires_grad_(False)
        for path, adapter in adapters.items():
            layer = self._layer_at(path)
            layer.adapters[name] = adapter.to(next(layer.base_layer.parameters()).device).train(self.training)
        for path, bias in self._model_biases(biased).items():
            self._biases[None].setdefault(path, bias.detach().clone())
        self._biases[name] = {path: self._biases[None][path].clone() for path in biased}
        self.peft_config[name] = config
        for adapter in adapters.values():
            adapter.requires_grad_(False)

    def delete_adapter(self, name: str) -> None:
        """If it was the active one, none is active afterwards, and the model computes what the base model does."""
        if self._check_name(name) == self.active_adapter:
            self._switch(None)
            self.requires_grad_(False)
        self._remove(name)

    def _layer_at(self, path: str) -> AdaptedLayer:
        if path not in self._layers:
            self._layers[path] = AdaptedLayer(self.wrapped.get_submodule(path))
            self._layers[path].active = self.active_adapter
            self.wrapped.set_submodule(path, self._layers[path])
        return self._layers[path]

    def set_active_adapter(self, name: str) -> None:
        """Only the active adapter runs and trains."""
        self._check_name(name)
        self._switch(name)
        self.requires_grad_(False)
        for part in filter(None, [*self._adapters(name).values(), self.companion]):
            part.requires_grad_(True)
        for bias in self._model_biases(self._biases[name]).values():
            bias.requires_grad_(True)

    @contextmanager
    def disable_adapters(self) -> Iterator[None]:
        """Within it, the model computes what it did before it had adapters."""
        before = self.active_adapter
        self._switch(None)
        try:
            yield
        finally:
            self._switch(before)

    def _switch(self, name: str | None) -> None:
        for path, bias in self._model_biases(self._biases[None]).items():
            if self.active_adapter is not None and path in self._biases[self.active_adapter]:
                self._biases[self.active_adapter][path] = bias.data
            bias.data = self._biases[name].get(path, self._biases[None][path]).to(bias, copy=True)
        for layer in self._layers.values():
            layer.active = name
        self.active_adapter = name

    def _check_name(self, name: str | None) -> str:
        if name not in self.peft_config:
            raise SettingError(
                f"There is no adapter named {name!r}. There are: {', '.join(self.peft_config) or 'none'}."
            )
        return name

    def _adapters(self, name: str) -> dict[str, Adapter]:
        return {
            path: cast(Adapter, each.adapters[name]) for path, each in self._layers.items() if name in each.adapters
        }

    def _model_biases(self, paths: Any) -> dict[str, Tensor]:
        return {path: cast(Tensor, self.wrapped.get_submodule(path).bias) for path in paths}

    def while_training(self) -> Any:
        """The loop holds this context open."""
        return sharing_inputs(self.wrapped)

    def get_trainable_parameter_count(self) -> int:
        return sum(weight.numel() for weight in self.parameters() if weight.requires_grad)

    def get_total_parameter_count(self) -> int:
        """A module that holds packed weights says with `logical_numel()` how many its own parameters stand for."""
        packed = [module for module in self.modules() if hasattr(type(module), "logical_numel")]
        within = {weight for module in packed for weight in module.parameters()}
        plain = sum(weight.numel() for weight in self.parameters() if weight not in within)
        return plain + sum(cast(Any, module).logical_numel() for module in packed)

    def print_trainable_parameters(self) -> None:
        trainable, total = self.get_trainable_parameter_count(), self.get_total_parameter_count()
        print(f"trainable params: {trainable:,} || all params: {total:,} || trainable%: {100 * trainable / total:.4f}")

    def save_adapters(self, folder: str | os.PathLike[str], name: str | None = None) -> None:
        """Write the active adapter, or the named one, as a folder that peft loads, with the model's tokenizer."""
        saving.save(self, self._check_name(name or self.active_adapter), Path(folder))

    def load_adapters(self, folder: str | os.PathLike[str], name: str | None = None) -> None:
        """Load a saved adapter in the place of the active one, or under `name`. Its saved settings come with it."""
        folder, name = Path(folder), name or self._check_name(self.active_adapter)
        saved, arriving = files.read_adapter(folder), "arriving" + "_" * max(map(len, [name, *self.peft_config]))
        self.add_adapter(arriving, files.config_of(saved, self.wrapped, folder))
        self._fill(arriving, saved, folder)
        self._rename(arriving, name)

    def _fill(self, name: str, saved: Saved, folder: Path) -> None:
        if mismatch := saving.fill(self, name, saved):
            self._remove(name)
            base = saved.options.get("base_model_name_or_path") or "a model with no name"
            raise InputError(f"{folder}, made for {base}, does not fit this model: {mismatch}.")

    def _rename(self, old: str, new: str) -> None:
        active = self.active_adapter
        self._switch(None)
        self._remove(new)
        for path in self._adapters(old):
            self._layers[path].adapters[new] = self._layers[path].adapters.pop(old)
        if old in self.companions:
            self.companions[new] = self.companions.pop(old)
        self.peft_config[new], self._biases[new] = self.peft_config.pop(old), self._biases.pop(old)
        if active is not None:
            self.set_active_adapter(active)

    def _remove(self, name: str) -> None:
        for path in self._adapters(name):
            del self._layers[path].adapters[name]
            if not self._layers[path].adapters:
                self.wrapped.set_submodule(path, self._layers.pop(path).base_layer)
        self.companions._modules.pop(name, None)
        self.peft_config.pop(name, None)
        self._biases.pop(name, None)

    @torch.no_grad()
    def merge_and_unload(self, dtype: torch.dtype | None = None) -> Any:
        """The plain model, with the active adapter in its weights. This wrapper is of no use afterwards.

        The sums are rounded to the weights' format. `dtype=torch.float32` widens the model first, and loses nothing.
        """
        if not (config := self.peft_config[self._check_name(self.active_adapter)]).mergeable:
            raise SettingError(
                f"An adapter of {type(config).__name__} cannot be merged: no weights of the base model compute what "
                "it does. Use save_adapters(folder), and load that beside the base model."
            )
        if dtype is not None:
            for weight in filter(Tensor.is_floating_point, self.wrapped.parameters()):
                weight.data = weight.data.to(dtype)
        transformer = find_transformer(self.wrapped)
        for path, adapter in self._adapters(self._check_name(self.active_adapter)).items():
            base: Any = self._layers[path].base_layer
            if transformer is not None and base._parameters.get("weight") is transformer.get_input_embeddings().weight:
                logging.getLogger("curate").warning(f"{path} shared the embeddings' weight, and now has its own.")
                for settings in (transformer.config, transformer.config.get_text_config()):
                    settings.tie_word_embeddings = False
            if base.bias is not None:
                base.bias = nn.Parameter(adapter.merged_bias(base.bias.float()).to(base.bias.dtype))
            self._layers[path].base_layer = with_weight(base, adapter.merged(matrix(base).float()))
        return self._unload()

    def _unload(self) -> nn.Module:
        for path, layer in self._layers.items():
            self.wrapped.set_submodule(path, layer.base_layer)
        for path, weight in self.wrapped.named_parameters():
            weight.requires_grad_(weight.is_floating_point() and path not in self._was_frozen)
        self._layers, self.peft_config, self._biases, self.active_adapter = {}, {}, {None: {}}, None
        return self.wrapped

    def save_pretrained(self, *_: Any, **__: Any) -> None:
        """The wrapped model's method would write a folder that nothing loads."""
        raise SettingError("Use save_adapters(folder), or save_model(model.merge_and_unload(), folder) for all of it.")
