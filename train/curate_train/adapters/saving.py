"""Between an adapter in a model and its folder."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from curate_train.adapters import files
from curate_train.adapters.config import Saved
from curate_train.adapters.targets import matches, plain_modules
from curate_train.models.parts import find_transformer
from curate_train.models.tokenizer import save_tokenizer, source_of
from curate_train.models.weights import copy_or_mismatch

if TYPE_CHECKING:
    from curate_train.adapters.model import PeftModel

PREFIX = "base_model.model."


def stored(model: "PeftModel", name: str) -> dict[str, Tensor]:
    """The live tensors of an adapter, by their keys in peft's files."""
    adapters = model._adapters(name)
    tensors = {f"{path}.{key}": own for path, each in adapters.items() for key, own in each.stored().items()}
    biases = model._model_biases(model._biases[name]) if name == model.active_adapter else model._biases[name]
    tensors |= {f"{path}{'.base_layer' * (path in adapters)}.bias": bias for path, bias in biases.items()}
    companion = model._companion(name)
    return {PREFIX + key: tensor for key, tensor in tensors.items()} | (companion.stored() if companion else {})


def save(model: "PeftModel", name: str, folder: Path) -> None:
    config, transformer = model.peft_config[name], find_transformer(model.wrapped)
    generates = transformer is not None and transformer.can_generate() and not transformer.config.is_encoder_decoder
    options: dict[str, Any] = {
        "base_model_name_or_path": source_of(model.wrapped),
        "task_type": "CAUSAL_LM" if generates else None,
        "inference_mode": True,
    }
    if paths := list(model._adapters(name)):
        short = sorted({path.rpartition(".")[2] for path in paths})
        is_exact = {path for path, _ in plain_modules(model.wrapped) if matches(path, short)} == set(paths)
        options["target_modules"] = short if is_exact else paths
        options["fan_in_fan_out"] = any(isinstance(model._layers[path].base_layer, Conv1D) for path in paths)
    saved = Saved(options | config.to_peft(), stored(model, name), {"method": str(config.peft_type)})
    config.finish_export(saved, model, name, folder)
    files.write_adapter(folder, saved)
    save_tokenizer(model, folder)


def fill(model: "PeftModel", name: str, saved: Saved) -> str | None:
    """Copy the saved tensors into a new adapter, or say why they do not fit."""
    tensors = dict(saved.tensors)
    # peft adds the whole weight of an adapted head.
    for path, layer in model._layers.items():
        if (theirs := tensors.pop(key := f"{PREFIX}{path}.base_layer.weight", None)) is not None:
            ours = layer.weight.detach().cpu().float()
            # One of them may have been rounded to BF16.
            if ours.shape != theirs.shape or not torch.allclose(ours, theirs.float(), rtol=2**-7, atol=1e-6):
                return f"{key} differs from the model's own"
    return copy_or_mismatch(tensors, stored(model, name))
