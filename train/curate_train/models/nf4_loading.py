"""Loading a model in NF4, with never more than one of its linear layers in full precision.

transformers builds the model and places the weights, but is handed hollow ones for the matrices. Wherever one ends up
tells whose weight it is, under any renaming. The real ones are then read and packed one at a time, each through a
mapping of its own, since a mapping keeps every page that was read for as long as it lasts.
"""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.pytorch_utils import Conv1D

from curate.errors import InputError, SettingError
from curate_train.models import nf4_files
from curate_train.models.quantized import install, pack_weight, quantize_model
from curate_train.models.weight_files import WeightFiles
from curate_train.precision.nf4 import Packed


def load_in_nf4(
    loader: Any, source: str, revision: str | None, config: Any, dtype: torch.dtype | None, double_quant: bool | None
) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' report on it. Weights that were saved in NF4 are taken as they are."""
    if (kind := loader._model_mapping.get(type(config), None)) is None:
        raise InputError(f"{source} is a {config.model_type}, which {loader.__name__} does not load.")
    if getattr(config, "quantization_config", None) and not nf4_files.describes_nf4(config):
        raise InputError(f"{source} is quantised already, and not in NF4. Load it without quantize.")
    vars(config).pop("quantization_config", None)
    checkpoint = WeightFiles(source, revision)
    keys = [key.removesuffix(nf4_files.STATE) for key in checkpoint.files if key.endswith(nf4_files.STATE)]
    if keys:
        packed = {key: nf4_files.read_packed(key, checkpoint.read) for key in keys}
        if double_quant is not None and any((each.statistics is None) == double_quant for each in packed.values()):
            raise SettingError(f"{source} was quantised with double_quant={not double_quant}, which cannot be changed.")
        model, report = _with_packed(kind, checkpoint, config, dtype or config.dtype or torch.float32, packed)
    else:
        dtype = dtype or config.dtype or _saved_dtype(checkpoint)
        model, report = _packing(kind, checkpoint, config, dtype, double_quant is not False)
    model.name_or_path = model.config.name_or_path = source
    with contextlib.suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(source, revision=revision or "main")
    return model, report


def _saved_dtype(checkpoint: WeightFiles) -> torch.dtype:
    tensors = map(checkpoint.read, checkpoint.files)
    return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)


def _packing(
    kind: Any, checkpoint: WeightFiles, config: Any, dtype: torch.dtype, double_quant: bool
) -> tuple[Any, Any]:
    # Embeddings are compared with the head before they are tied.
    vocabulary = getattr(config.get_text_config(), "vocab_size", None)
    shapes = {key: shape for key, shape in checkpoint.shapes.items() if key.endswith(".weight") and len(shape) == 2}
    shapes = {key: shape for key, shape in shapes.items() if shape[0] != vocabulary}
    while True:
        model, report, placed = _build(kind, checkpoint, config, dtype, shapes)
        if len(placed) == len(shapes):
            break
        # The others were cut, joined or cast on the way, so transformers needs their values.
        shapes = {key: shapes[key] for key in placed.values()}
        del model

    def pack(path: str, layer: Any) -> Packed:
        key = placed.pop(layer.weight, None)
        return pack_weight(path, layer, layer.weight if key is None else checkpoint.read(key).to(dtype), double_quant)

    quantize_model(model, pack)
    for weight, key in placed.items():
        weight.data = checkpoint.read(key).to(dtype)
    return model, report


def _with_packed(
    kind: Any, checkpoint: WeightFiles, config: Any, dtype: torch.dtype, packed: Mapping[str, Packed]
) -> tuple[Any, Any]:
    with torch.device("meta"):
        skeleton = kind(copy.deepcopy(config))
    # A Conv1D has its weight transposed, except where it is packed.
    flipped = tuple(f"{path}.weight" for path, each in skeleton.named_modules() if isinstance(each, Conv1D))
    shapes = {key: each.shape[::-1] if key in flipped else each.shape for key, each in packed.items()}
    model, report, placed = _build(kind, checkpoint, config, dtype, shapes)
    layers = {path: each for path, each in model.named_modules() if type(each) in (nn.Linear, Conv1D)}
    keys = {path: placed[layer.weight] for path, layer in layers.items() if layer.weight in placed}
    if stray := packed.keys() - keys.values():
        raise InputError(f"The packed weight {min(stray)} belongs to no linear layer of {type(model).__name__}.")
    install(model, {path: packed[key] for path, key in keys.items()})
    return model, report


def _build(
    kind: Any, checkpoint: WeightFiles, config: Any, dtype: torch.dtype, shapes: Mapping[str, tuple[int, ...]]
) -> tuple[Any, Any, dict[Tensor, str]]:
    """The model with hollow weights for the keys of `shapes`, and the key of each that arrived as it was."""
    # A column each, so that a transposed one is told by its strides.
    hollow = {key: torch.full((shape[0], 1), torch.nan, dtype=dtype).expand(shape) for key, shape in shapes.items()}
    # A packed weight has further tensors under its key.
    real = (key for key in checkpoint.files if "".join(key.partition(".weight")[:2]) not in hollow)
    state = {key: checkpoint.read(key) for key in real} | hollow
    model, report = kind.from_pretrained(None, config=config, state_dict=state, dtype=dtype, output_loading_info=True)
    keys = {_view_of(tensor): key for key, tensor in hollow.items()}
    return model, report, {each: keys[_view_of(each)] for each in model.parameters() if _view_of(each) in keys}


def _view_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()
