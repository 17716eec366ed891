"""Between an adapter in a model and its folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from curate.errors import CurateError, SettingError
from curate_train.adapters import base_check, changed_weights, files
from curate_train.adapters.config import Saved
from curate_train.adapters.targets import matches, plain_modules, task_of
from curate_train.models.quantized import quantization_notes
from curate_train.models.tokenizer import save_tokenizer, source_of
from curate_train.models.weights import copy_or_mismatch

if TYPE_CHECKING:
    from curate_train.adapters.model import PeftModel

PREFIX = "base_model.model."


def stored(model: "PeftModel", name: str) -> dict[str, Tensor]:
    """The live tensors of an adapter, by their keys in peft's files."""
    adapters = model._adapters(name)
    tensors = {f"{path}.{key}": own for path, each in adapters.items() for key, own in each._stored().items()}
    for path, weight in model._own_weights.of(name).items():
        module, _, leaf = path.rpartition(".")
        tensors[f"{module}.base_layer.{leaf}" if module in adapters else path] = weight
    companion = model._companion(name)
    return {PREFIX + key: tensor for key, tensor in tensors.items()} | (companion._stored() if companion else {})


def save(model: "PeftModel", name: str, folder: Path) -> None:
    if (folder / "config.json").exists():
        raise SettingError(
            f"{folder} holds a model, and transformers would add this adapter to it whenever it loads that. Give the "
            "adapter a folder of its own."
        )
    saved = _exported(model, name)
    try:
        model.peft_config[name]._finish_export(saved, model, name, folder)
        files.write_adapter(folder, saved)
        save_tokenizer(model, folder)
    except (OSError, SafetensorError) as error:
        raise CurateError(f"{folder} could not be written ({error}).") from error


def _exported(model: "PeftModel", name: str) -> Saved:
    config, resized = model.peft_config[name], changed_weights.is_resized(model)
    changed = changed_weights.changed_modules(model, name, resized)
    whole = [*config.modules_to_save, *changed]
    options: dict[str, Any] = {
        "base_model_name_or_path": source_of(model.wrapped),
        "task_type": task_of(model.wrapped, whole),
        "inference_mode": True,
    }
    if paths := list(model._adapters(name)):
        short = sorted({path.rpartition(".")[2] for path in paths})
        is_exact = {path for path, _ in plain_modules(model.wrapped) if matches(path, short)} == set(paths)
        options["target_modules"] = short if is_exact else paths
        options["fan_in_fan_out"] = any(isinstance(model._layers[path].base_layer, Conv1D) for path in paths)
    if whole:
        options["modules_to_save"] = whole
    extra = {path: weight for weights in changed.values() for path, weight in weights.items()}
    weights = base_check.base_weights(model.wrapped, model._own_weights.originals)
    replaced = model._own_weights.of(name).keys() | extra.keys()
    used = {path: weight for path, weight in weights.items() if path not in replaced}
    notes = {"method": str(config.peft_type), base_check.NOTE: base_check.describe(used)} | quantization_notes(model)
    if resized:
        notes[changed_weights.VOCABULARY] = changed_weights.vocabulary_of(model)
    tensors = stored(model, name) | {PREFIX + path: weight for path, weight in extra.items()}
    return Saved(options | config._to_peft(), tensors, notes)


def fill(
    live: Mapping[str, Tensor], saved: Mapping[str, Tensor], model: nn.Module, originals: Mapping[str, Tensor]
) -> str | None:
    """Copy the saved tensors into those of a new adapter for `model`, or say why they do not fit."""
    tensors = dict(saved)
    # peft adds the whole weight of an adapted head, and of embeddings that were resized.
    if others := tensors.keys() - live.keys():
        weights = base_check.base_weights(model, originals)
        for key in sorted(others):
            if (ours := weights.get(key.removeprefix(PREFIX).replace(".base_layer.", "."))) is not None:
                theirs = tensors.pop(key)
                if ours.shape != theirs.shape or not base_check.is_close(ours.detach().cpu(), theirs).all():
                    return f"{key} differs from the model's own"
    return copy_or_mismatch(tensors, live)
