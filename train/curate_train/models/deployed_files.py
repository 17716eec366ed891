"""A model that was quantised for deployment, as a folder.

FP16 is an ordinary checkpoint. Integers are in the layout of compressed-tensors, through which transformers reads them.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.pytorch_utils import Conv1D

from curate.errors import InputError
from curate_train.models.weight_files import WeightFiles
from curate_train.precision.deployment import FORMATS, deployed_format, seal
from curate_train.precision.integer_layers import PackedLayer, install, layers_to_round, packed_layers
from curate_train.precision.integers import GROUP, Integers

# Its key in config.json.
NOTE, FORMAT_VERSION = "curate_deployment", 1
_SCALES = ".weight_scale"
_SCHEMES: dict[int, tuple[str, dict[str, Any]]] = {
    4: ("pack-quantized", {"strategy": "group", "group_size": GROUP}),
    8: ("int-quantized", {"strategy": "channel"}),
}


def save(transformer: Any, folder: Path) -> None:
    layers, state = packed_layers(transformer), transformer.state_dict()
    written: set[Tensor] = set()
    for path, layer in layers.items():
        for name in ("unpacked", "codes", "scales"):
            del state[f"{path}.{name}"]
        # A tied head has the embeddings' codes. transformers ties only those, so it needs the scales twice.
        state[path + _SCALES] = layer.integers.scales.clone()
        if layer.codes not in written:
            state |= {f"{path}.{name}": tensor for name, tensor in _stored(layer).items()}
        written.add(layer.codes)
    # Going back to a checkpoint's older names may also cut or join weights, which packed ones cannot be.
    type(transformer).save_pretrained(transformer, folder, state_dict=state, save_original_format=not layers)
    config = json.loads((folder / "config.json").read_text())
    config[NOTE] = {"format_version": FORMAT_VERSION, "format": deployed_format(transformer)}
    if layers:
        config["quantization_config"] = _description(layers)
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _stored(layer: PackedLayer) -> dict[str, Tensor]:
    codes = layer.integers.codes
    if isinstance(layer, Conv1D):
        # compressed-tensors passes over these. A further dimension makes transformers refuse them, and not start anew.
        return {"weight": (codes if layer.bits == 8 else codes.view(torch.int32))[None]}
    if layer.bits == 8:
        return {"weight": codes}
    return {"weight_packed": codes.view(torch.int32), "weight_shape": torch.tensor([len(codes), 2 * codes.shape[1]])}


def _description(layers: dict[str, PackedLayer]) -> dict[str, Any]:
    groups: dict[str, Any] = {
        f"int{bits}": {
            "format": layout,
            "targets": paths,
            "weights": {"num_bits": bits, "type": "int", "symmetric": True, **grouping},
        }
        for bits, (layout, grouping) in _SCHEMES.items()
        if (paths := [path for path, layer in layers.items() if layer.bits == bits])
    }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "mixed-precision" if len(groups) > 1 else next(iter(groups.values()))["format"],
        "config_groups": groups,
        "ignore": [],
    }


def format_in(config: Any, source: str) -> str | None:
    """None for a model that was not quantised for deployment."""
    if (note := getattr(config, NOTE, None)) is None:
        return None
    if not isinstance(note, dict) or note.get("format_version") != FORMAT_VERSION or note.get("format") not in FORMATS:
        raise InputError(f"{source} has {NOTE}={note!r:.80}, which this version cannot read. Upgrade curate-llm.")
    return str(note["format"])


def load(
    loader: Any, source: str, revision: str | None, config: Any, dtype: torch.dtype | None
) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' report on it. `loader` is one of its Auto classes."""
    if vars(config).pop(NOTE)["format"] == "fp16":
        settings = {"revision": revision, "trust_remote_code": False, "output_loading_info": True}
        model, report = loader.from_pretrained(source, config=config, dtype=dtype or torch.float16, **settings)
    else:
        vars(config).pop("quantization_config", None)
        if (kind := loader._model_mapping.get(type(config), None)) is None:
            raise InputError(f"{source} is a {config.model_type}, which {loader.__name__} does not load.")
        model, report = _load_packed(kind, WeightFiles(source, revision), config, dtype or config.dtype)
        model.name_or_path = model.config.name_or_path = source
        with contextlib.suppress(OSError):
            model.generation_config = GenerationConfig.from_pretrained(source, revision=revision or "main")
    seal(model)
    return model, report


def _load_packed(kind: Any, checkpoint: WeightFiles, config: Any, dtype: torch.dtype) -> tuple[Any, dict[str, Any]]:
    """transformers builds the model around hollow matrices, so that it is never in memory unpacked."""
    packed, state = {}, {}
    for key in checkpoint.files:
        path, _, name = key.rpartition(".")
        if path + _SCALES not in checkpoint.files or not name.startswith("weight"):
            state[key] = checkpoint.read(key)
        elif name in ("weight", "weight_packed"):
            packed[path], (rows, columns) = _read(checkpoint, path, name)
            state[f"{path}.weight"] = torch.full((rows, 1), torch.nan, dtype=dtype).expand(rows, columns)
    if stray := [key for key, tensor in state.items() if tensor.dtype == torch.int8]:
        raise InputError(f"The packed weight {stray[0]} is damaged: it has no scales.")
    model, report = kind.from_pretrained(None, config=config, state_dict=state, dtype=dtype, output_loading_info=True)
    users: dict[Tensor, list[Any]] = {}
    layers = {path: model.get_submodule(path) for path in layers_to_round(model, 8)}
    for layer in layers.values():
        users.setdefault(layer.weight, []).append(layer)
    if unknown := packed.keys() - layers.keys():
        raise InputError(f"The packed weight of {min(unknown)} belongs to no layer of {type(model).__name__}.")
    for group, integers in [(users[layers[path].weight], integers) for path, integers in packed.items()]:
        install(group, integers)
    return model, report


def _read(checkpoint: WeightFiles, path: str, name: str) -> tuple[Integers, tuple[int, int]]:
    codes, scales = checkpoint.read(f"{path}.{name}"), checkpoint.read(path + _SCALES)
    codes, is_packed = codes.squeeze(0) if codes.ndim == 3 else codes, codes.dtype == torch.int32
    if codes.ndim == 2 and (is_packed or codes.dtype == torch.int8) and scales.dtype == torch.bfloat16:
        rows, columns = len(codes), codes.shape[1] * (8 if is_packed else 1)
        if scales.shape == (rows, columns / GROUP if is_packed else 1) and scales.isfinite().all():
            return Integers(codes.view(torch.uint8) if is_packed else codes, scales), (rows, columns)
    raise InputError(f"The packed weight of {path} is damaged: its codes and its scales do not fit each other.")
