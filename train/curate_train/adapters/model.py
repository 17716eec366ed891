"""A model with adapters: adding, choosing, saving, loading and merging them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from curate.errors import InputError, SettingError
from curate_train.adapters import base_check, changed_weights, files, merging, saving
from curate_train.adapters.companion import Companion
from curate_train.adapters.config import PeftConfig, Saved
from curate_train.adapters.dylora import RankChoice
from curate_train.adapters.layer import AdaptedLayer, Adapter, keep_dense, sharing_inputs
from curate_train.adapters.own_weights import OwnWeights, whole_modules
from curate_train.adapters.request import request_of
from curate_train.adapters.rounding import merged_before_rounding
from curate_train.adapters.targets import classifier_heads
from curate_train.loop.hooks import StepHooks
from curate_train.models import counting
from curate_train.models.quantized import dequantize_model
from curate_train.precision.integer_layers import refuse_while_rounded
from curate_train.precision.policy import refuse_deployed

DEFAULT = "default"
Names = str | Sequence[str | None] | None
_NO_COMPANION = Companion()


class PeftModel(nn.Module):
    """Freezes a model, and puts an adapter into it in place. It is called like the model, and has its attributes.

    `wrapped` is that model, `peft_config` has each adapter's settings by name, and `active_adapter` names the one that
    runs and trains.

    Args:
        model: Any torch module with linear layers, such as `load_model` gives.
        config: The adapter's method and settings, such as a `LoraConfig`.
        name: What this adapter is called among others.
    """

    def __init__(self, model: nn.Module, config: PeftConfig, name: str = DEFAULT) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise SettingError(f"PeftModel takes a torch module, not {model!r}. load_model(name) gives one.")
        if hasattr(model, "peft_config") or any(isinstance(module, AdaptedLayer) for module in model.modules()):
            raise SettingError("This model has adapters already. Use add_adapter, or merge_and_unload first.")
        refuse_deployed(model.parameters())
        self.wrapped = model
        self._companions = nn.ModuleDict()
        self._own_weights = OwnWeights()
        self.training = model.training
        self.peft_config: dict[str, PeftConfig] = {}
        self.active_adapter: str | None = None
        self._layers: dict[str, AdaptedLayer] = {}
        self._was_frozen = {path for path, weight in model.named_parameters() if not weight.requires_grad}
        self._first_vocabulary = changed_weights.vocabulary_of(model)
        self._unfrozen: set[str] = set()
        self.add_adapter(name, config)
        self.requires_grad_(False)
        self.set_active_adapter(name)
        self._hold_statistics()
        keep_dense(model)

    @classmethod
    def from_pretrained(
        cls, model: nn.Module, folder: str | os.PathLike[str], name: str = DEFAULT, *, check_base: bool = True
    ) -> Self:
        """`model` with the adapter that `save_adapters` or peft wrote to `folder`.

        `check_base=False` lets it go on another model than it was made for, if the shapes fit.
        """
        refuse_deployed(model.parameters())
        saved = files.read_adapter(folder := Path(folder).expanduser())
        if check_base:
            base_check.check_base(saved, model, {}, folder)
        config, vocabulary = files.config_of(saved, model, folder), changed_weights.vocabulary_of(model)
        changed_weights.resize_for(saved, model)
        adapted = cls(model, config, name)
        adapted._first_vocabulary = vocabulary
        try:
            adapted._fill(name, saved, folder)
        except InputError:
            adapted._unload()
            raise
        return adapted

    def forward(self, *arguments: Any, adapter_names: Names = None, **keywords: Any) -> Any:
        """Call the model with the active adapter.

        `adapter_names` has a name for each row, in the place of the active adapter. None in that list is the base
        model.
        """
        if adapter_names is not None:
            return request_of(self, adapter_names).call(*arguments, **keywords)
        companion = self._active_companion or _NO_COMPANION
        companion.before_call()
        try:
            return companion.call(self.wrapped, *arguments, **keywords)
        finally:
            companion.after_call()

    def generate(self, *arguments: Any, adapter_names: Names = None, **keywords: Any) -> Any:
        """The model's `generate`, with the active adapter or with `adapter_names` as in a call."""
        if adapter_names is not None:
            return request_of(self, adapter_names).generate(*arguments, **keywords)
        return (self._active_companion or _NO_COMPANION).generate(self.wrapped, *arguments, **keywords)

    def train(self, mode: bool = True) -> Self:
        """As torch's, except that the base model's batch norms keep their statistics."""
        super().train(mode)
        self._hold_statistics()
        return self

    def _hold_statistics(self) -> None:
        """Those of a batch norm belong to the base, and an adapter's folder would not have them."""
        for module in self.wrapped.modules():
            if isinstance(module, _NormBase) and module.track_running_stats:
                module.eval()

    @property
    def _active_companion(self) -> Companion | None:
        """That of the active adapter."""
        return self._companion(self.active_adapter)

    def _companion(self, name: str | None) -> Companion | None:
        return cast(Companion | None, self._companions._modules.get(name or ""))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "wrapped" or name.startswith("__"):
                raise
            return getattr(self.wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """What is read from the model, such as its tokenizer or its head, is set there too."""
        is_built = "_unfrozen" in vars(self)
        if is_built and name not in vars(self) and name not in self._modules and not hasattr(type(self), name):
            setattr(self.wrapped, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self) or name in self._modules:
            super().__delattr__(name)
        else:
            delattr(self.wrapped, name)

    def add_adapter(self, name: str, config: PeftConfig) -> None:
        """Put another adapter on the same base model. The active one stays active."""
        if not isinstance(config, PeftConfig):
            raise SettingError(f"An adapter needs settings such as curate_train.LoraConfig(), not {type(config)}.")
        _check_new_name(name)
        refuse_while_rounded(self.wrapped, "A new adapter")
        config = _training_whole(config.resolved(), classifier_heads(self.wrapped))
        if name in self.peft_config:
            raise SettingError(f"There is an adapter named {name!r} already.")
        whole_modules(self.wrapped, config.modules_to_save)  # A wrong name is refused before the base changes.
        config._prepare_base(self.wrapped)
        adapters = config._adapters_for(self.wrapped)
        own = [f"{path}.bias" for path in config._trained_biases(self.wrapped, list(adapters))]
        own += whole_modules(self.wrapped, config.modules_to_save)
        if (companion := config._companion_for(self.wrapped, adapters)) is not None:
            device = next(self.wrapped.parameters()).device
            self._companions[name] = companion.to(device).train(self.training).requires_grad_(False)
        for path, adapter in adapters.items():
            layer = self._layer_at(path)
            layer.adapters[name] = adapter.to(next(layer.base_layer.parameters()).device).train(self.training)
        self._own_weights.add(name, self.wrapped, own)
        self.peft_config[name] = config
        for adapter in adapters.values():
            adapter.requires_grad_(False)

    def _train_whole(self, path: str) -> None:
        """Add a module to the active adapter, as if `modules_to_save` had named it."""
        name = self._check_name(self.active_adapter)
        self._own_weights.add(name, self.wrapped, whole_modules(self.wrapped, [path]))
        self.peft_config[name] = _training_whole(self.peft_config[name], [path])
        self.set_active_adapter(name)

    def delete_adapter(self, name: str) -> None:
        """Remove an adapter. If it was the active one, the model then computes what the base model does."""
        if self._check_name(name) == self.active_adapter:
            self._note_unfrozen()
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
        """Choose the adapter that runs and trains. All else is frozen."""
        self._check_name(name)
        self._note_unfrozen()
        self._switch(name)
        self.requires_grad_(False)
        for part in filter(None, [*self._adapters(name).values(), self._active_companion]):
            part.requires_grad_(True)
        for weight in self._own_weights.of(name).values():
            weight.requires_grad_(True)

    def _note_unfrozen(self) -> set[str]:
        """The paths of the base model's weights that have been seen unfrozen, and so may have changed."""
        self._own_weights.adopt(self.wrapped, self.active_adapter)
        weights = base_check.base_weights(self.wrapped, self._own_weights.originals)
        self._unfrozen |= {path for path, weight in weights.items() if weight.requires_grad}
        return self._unfrozen & weights.keys()

    def set_serving_rank(self, rank: int, name: str | None = None) -> None:
        """Choose the rank at which the active DyLoRA adapter, or the named one, runs, merges and is saved."""
        name = self._check_name(name or self.active_adapter)
        if not isinstance(choice := self._companion(name), RankChoice):
            raise SettingError(f"Only DyLoRA has a rank to choose, and {name!r} is {self.peft_config[name].peft_type}.")
        choice.serve_at(rank)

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
        self._own_weights.adopt(self.wrapped, self.active_adapter)
        self._own_weights.switch(self.wrapped, name)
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

    def _while_training(self) -> Any:
        """The loop holds this context open."""
        return sharing_inputs(self.wrapped)

    def _merging(self) -> Any:
        """`fake_quantized` holds this context open."""
        return merged_before_rounding(self.wrapped, self.peft_config.values(), self._layers)

    def step_hooks(self) -> StepHooks:
        """What the active adapter does around each optimizer step. The trainers call these, as should your own loop."""
        trains = any(weight.requires_grad for weight in self.parameters())
        if trains and not self.peft_config:
            raise SettingError(
                "This PeftModel was merged, and has no adapter to train. Use the model that merge_and_unload returned."
            )
        self._note_unfrozen()
        return self._active_companion if trains and self._active_companion is not None else StepHooks()

    def get_trainable_parameter_count(self) -> int:
        """The numbers that require a gradient: those of the active adapter, and any that were unfrozen."""
        return counting.count_trainable(self)

    def get_total_parameter_count(self) -> int:
        """The numbers of the base model and all adapters. A weight in NF4 counts as it would unpacked."""
        return counting.count_all(self.wrapped) + counting.count_all(self._companions)

    def print_trainable_parameters(self) -> None:
        """Print both counts, and the share that trains."""
        counting.print_trainable_parameters(self)

    def save_adapters(self, folder: str | os.PathLike[str], name: str | None = None) -> None:
        """Write the active adapter, or the named one, as a folder that peft loads, with the model's tokenizer."""
        saving.save(self, self._check_name(name or self.active_adapter), Path(folder).expanduser())

    def load_adapters(
        self, folder: str | os.PathLike[str], name: str | None = None, *, check_base: bool = True
    ) -> None:
        """Load a saved adapter in the place of the active one, or under `name`. Its saved settings come with it."""
        name = name or self._check_name(self.active_adapter)
        folder = Path(folder).expanduser()
        self._load(name, files.read_adapter(folder), folder, check_base)

    def _load(self, name: str, saved: Saved, folder: Path, check_base: bool = True) -> None:
        _check_new_name(name)
        if check_base:
            base_check.check_base(saved, self.wrapped, self._own_weights.originals, folder)
        arriving = "arriving" + "_" * max(map(len, [name, *self.peft_config]))
        self.add_adapter(arriving, files.config_of(saved, self.wrapped, folder))
        self._fill(arriving, saved, folder)
        self._rename(arriving, name)

    def _fill(self, name: str, saved: Saved, folder: Path) -> None:
        if mismatch := saving.fill(saving.stored(self, name), saved.tensors, self.wrapped, self._own_weights.originals):
            self.delete_adapter(name)
            base = saved.options.get("base_model_name_or_path") or "a model with no name"
            raise InputError(f"{folder}, made for {base}, does not fit this model: {mismatch}.")

    def _rename(self, old: str, new: str) -> None:
        active = self.active_adapter
        self._switch(None)
        self._remove(new)
        for path in self._adapters(old):
            self._layers[path].adapters[new] = self._layers[path].adapters.pop(old)
        if old in self._companions:
            self._companions[new] = self._companions.pop(old)
        self.peft_config[new] = self.peft_config.pop(old)
        self._own_weights.rename(old, new)
        if active == new:
            self.set_active_adapter(new)
        else:
            self._switch(active)

    def _remove(self, name: str) -> None:
        for path in self._adapters(name):
            del self._layers[path].adapters[name]
            if not self._layers[path].adapters:
                self.wrapped.set_submodule(path, self._layers.pop(path).base_layer)
        self._companions._modules.pop(name, None)
        self.peft_config.pop(name, None)
        self._own_weights.remove(name)

    def merge_and_unload(self, dtype: torch.dtype | None = None) -> Any:
        """The plain model, with the active adapter in its weights. This wrapper is of no use afterwards.

        The model comes in `dtype`. By default it keeps its own, unless that would round much of the adapter's change
        away: then it is widened to FP32, with a warning. A quantised base is unpacked.
        """
        if not (config := self.peft_config[self._check_name(self.active_adapter)]).mergeable:
            raise SettingError(
                f"An adapter of {type(config).__name__} cannot be merged: no weights of the base model compute what "
                "it does. Use save_adapters(folder), and load that beside the base model."
            )
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise SettingError(f"merge_and_unload: dtype must be None or one such as torch.float32, not {dtype!r}.")
        refuse_while_rounded(self, "merge_and_unload")
        merging.merge(self.wrapped, self._layers, self._adapters(self._check_name(self.active_adapter)), dtype)
        model = self._unload()
        dequantize_model(model)
        merging.record_untying(model)
        base_check.forget_source(model)
        return model

    def _unload(self) -> nn.Module:
        for path, layer in self._layers.items():
            self.wrapped.set_submodule(path, layer.base_layer)
        for path, weight in self.wrapped.named_parameters():
            weight.requires_grad_(weight.is_floating_point() and path not in self._was_frozen)
        self._layers, self.peft_config, self.active_adapter, self._unfrozen = {}, {}, None, set()
        self._companions, self._own_weights = nn.ModuleDict(), OwnWeights()
        return self.wrapped

    def save_pretrained(self, *_: Any, **__: Any) -> None:
        """Refuses, as transformers would write a folder that nothing loads. Use `save_adapters`."""
        raise SettingError("Use save_adapters(folder), or save_model(model.merge_and_unload(), folder) for all of it.")


def _training_whole(config: PeftConfig, names: list[str]) -> PeftConfig:
    new = [name for name in names if name not in config.modules_to_save]
    return replace(config, modules_to_save=[*config.modules_to_save, *new]) if new else config


def _check_new_name(name: object) -> None:
    if not isinstance(name, str) or not name or "." in name or hasattr(nn.ModuleDict(), name):
        raise SettingError(f"{name!r} cannot name an adapter: use text with no dot that names no method of torch's.")
