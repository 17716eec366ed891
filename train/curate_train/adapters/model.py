"""A model with adapters: adding, choosing, saving, loading and merging them."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from curate.errors import InputError, SettingError
from curate_train.adapters import files
from curate_train.adapters.config import PeftConfig
from curate_train.adapters.layer import AdaptedLayer, Adapter, matrix, sharing_inputs
from curate_train.adapters.targets import matches, plain_modules
from curate_train.models.parts import find_transformer
from curate_train.models.tokenizer import save_tokenizer, source_of
from curate_train.models.weights import copy_or_mismatch

DEFAULT = "default"
_PREFIX = "base_model.model."


class PeftModel(nn.Module):
    """Freezes `model`, and puts adapters into it in place. It is called like the model, and has its attributes."""

    def __init__(self, model: nn.Module, config: PeftConfig, name: str = DEFAULT) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise SettingError(f"PeftModel takes a torch module, not {model!r}. load_model(name) gives one.")
        if hasattr(model, "peft_config") or any(isinstance(module, AdaptedLayer) for module in model.modules()):
            raise SettingError("This model has adapters already. Use add_adapter, or merge_and_unload first.")
        self.wrapped = model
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
        adapted = cls(model, files.read_config(Path(folder)), name)
        try:
            adapted.load_adapters(folder)
        except InputError:
            adapted._unload()
            raise
        return adapted

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.wrapped(*arguments, **keywords)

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
        if name in self.peft_config:
            raise SettingError(f"There is an adapter named {name!r} already.")
        adapters = config.adapters_for(self.wrapped)
        biased = config.trained_biases(self.wrapped, list(adapters))
        for path, adapter in adapters.items():
            if path not in self._layers:
                self._layers[path] = AdaptedLayer(self.wrapped.get_submodule(path))
                self.wrapped.set_submodule(path, self._layers[path])
            layer = self._layers[path]
            layer.adapters[name] = adapter.to(next(layer.base_layer.parameters()).device).train(self.training)
        for path, bias in self._model_biases(biased).items():
            self._biases[None].setdefault(path, bias.detach().clone())
        self._biases[name] = {path: self._biases[None][path].clone() for path in biased}
        self.peft_config[name] = config
        for adapter in adapters.values():
            adapter.requires_grad_(False)

    def set_active_adapter(self, name: str) -> None:
        """Only the active adapter runs and trains."""
        self._check_name(name)
        self._switch(name)
        self.wrapped.requires_grad_(False)
        for adapter in self._adapters(name).values():
            adapter.requires_grad_(True)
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

    def print_trainable_parameters(self) -> None:
        trainable, total = self.get_trainable_parameter_count(), sum(weight.numel() for weight in self.parameters())
        print(f"trainable params: {trainable:,} || all params: {total:,} || trainable%: {100 * trainable / total:.4f}")

    def _stored(self, name: str) -> dict[str, Tensor]:
        """The live tensors of an adapter, by their keys in peft's files."""
        adapters = self._adapters(name)
        tensors = {f"{path}.{key}": own for path, each in adapters.items() for key, own in each.stored().items()}
        biases = self._model_biases(self._biases[name]) if name == self.active_adapter else self._biases[name]
        tensors |= {f"{path}{'.base_layer' * (path in adapters)}.bias": bias for path, bias in biases.items()}
        return {_PREFIX + key: tensor for key, tensor in tensors.items()}

    def save_adapters(self, folder: str | os.PathLike[str], name: str | None = None) -> None:
        """Write the active adapter, or the named one, as a folder that peft loads, with the model's tokenizer."""
        name = self._check_name(name or self.active_adapter)
        transformer, paths = find_transformer(self.wrapped), list(self._adapters(name))
        short = sorted({path.rpartition(".")[2] for path in paths})
        is_exact = {path for path, _ in plain_modules(self.wrapped) if matches(path, short)} == set(paths)
        generates = transformer is not None and transformer.can_generate() and not transformer.config.is_encoder_decoder
        options = {
            "target_modules": short if is_exact else paths,
            "fan_in_fan_out": any(isinstance(self._layers[path].base_layer, Conv1D) for path in paths),
            "base_model_name_or_path": source_of(self.wrapped),
            "task_type": "CAUSAL_LM" if generates else None,
            "inference_mode": True,
            **self.peft_config[name].to_peft(),
        }
        files.write_adapter(Path(folder), options, self._stored(name))
        save_tokenizer(self, Path(folder))

    def load_adapters(self, folder: str | os.PathLike[str], name: str | None = None) -> None:
        """Load a saved adapter in the place of the active one, or under `name`. Its saved settings come with it."""
        folder, name = Path(folder), name or self._check_name(self.active_adapter)
        config, saved = files.read_config(folder), files.read_tensors(folder)
        arriving = "arriving" + "_" * max(map(len, [name, *self.peft_config]))
        self.add_adapter(arriving, config)
        if mismatch := self._take_own_weights(saved) or copy_or_mismatch(saved, self._stored(arriving)):
            self._remove(arriving)
            base = files.read_options(folder).get("base_model_name_or_path") or "a model with no name"
            raise InputError(f"{folder}, made for {base}, does not fit this model: {mismatch}.")
        self._rename(arriving, name)

    def _take_own_weights(self, saved: dict[str, Tensor]) -> str | None:
        """peft adds the whole weight of an adapted head. Remove it from `saved`, and say if it is not the model's."""
        for path, layer in self._layers.items():
            if (theirs := saved.pop(key := f"{_PREFIX}{path}.base_layer.weight", None)) is not None:
                ours = layer.weight.detach().cpu().float()
                # One of them may have been rounded to BF16.
                if ours.shape != theirs.shape or not torch.allclose(ours, theirs.float(), rtol=2**-7, atol=1e-6):
                    return f"{key} differs from the model's own"
        return None

    def _rename(self, old: str, new: str) -> None:
        active = self.active_adapter
        self._switch(None)
        self._remove(new)
        for path in self._adapters(old):
            self._layers[path].adapters[new] = self._layers[path].adapters.pop(old)
        self.peft_config[new], self._biases[new] = self.peft_config.pop(old), self._biases.pop(old)
        if active is not None:
            self.set_active_adapter(active)

    def _remove(self, name: str) -> None:
        for path in self._adapters(name):
            del self._layers[path].adapters[name]
            if not self._layers[path].adapters:
                self.wrapped.set_submodule(path, self._layers.pop(path).base_layer)
        self.peft_config.pop(name, None)
        self._biases.pop(name, None)

    @torch.no_grad()
    def merge_and_unload(self, dtype: torch.dtype | None = None) -> Any:
        """The plain model, with the active adapter in its weights. This wrapper is of no use afterwards.

        The sums are rounded to the weights' format. `dtype=torch.float32` widens the model first, and loses nothing.
        """
        if dtype is not None:
            for weight in self.wrapped.parameters():
                weight.data = weight.data.to(dtype)
        transformer = find_transformer(self.wrapped)
        for path, adapter in self._adapters(self._check_name(self.active_adapter)).items():
            base: Any = self._layers[path].base_layer
            if transformer is not None and base.weight is transformer.get_input_embeddings().weight:
                logging.getLogger("curate").warning(f"{path} shared the embeddings' weight, and now has its own.")
                for config in (transformer.config, transformer.config.get_text_config()):
                    config.tie_word_embeddings = False
            merged = adapter.merged(matrix(base).float()).to(base.weight.dtype)
            # A new tensor, as another layer may share the old one.
            base.weight = nn.Parameter((merged.T if isinstance(base, Conv1D) else merged).contiguous())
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
