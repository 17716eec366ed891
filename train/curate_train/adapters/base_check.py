"""Whether a model is the one that a saved adapter was made for. Shapes cannot tell a base model from its tuned twin.

Our folders record a few values of each weight. They are compared within BF16's rounding, and only where neither model
is quantised, so the format that a model is loaded in makes no difference. peft's folders record only a name.
"""

import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from curate.errors import InputError
from curate_train.adapters.config import PeftType, Saved
from curate_train.adapters.targets import plain_modules
from curate_train.models.parts import find_transformer
from curate_train.models.quantized import quantized_layers
from curate_train.models.tokenizer import source_of, tokenizer_of

NOTE = "base_sample"
_VALUES = 8
_OVERRIDE = "To use it all the same, pass check_base=False to PeftModel.from_pretrained or load_adapters."


def base_weights(model: nn.Module, originals: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those that are not quantised, by the paths that they had before any adapter came."""
    weights = {
        f"{path}.{leaf}".removeprefix("."): weight
        for path, module in (("", model), *plain_modules(model))
        if not hasattr(type(module), "logical_numel")
        for leaf, weight in module._parameters.items()
        if weight is not None and weight.is_floating_point() and weight.numel() and not weight.is_meta
    }
    return {path: originals.get(path, weight) for path, weight in weights.items()}


def forget_source(model: nn.Module) -> None:
    """Once its weights have changed, no adapter that is saved from it may name the model that it was loaded from."""
    if (transformer := find_transformer(model)) is not None:
        tokenizer_of(model)  # It can be found only by that name.
        transformer.name_or_path = transformer.config.name_or_path = ""


def is_close(ours: Tensor, theirs: Tensor) -> Tensor:
    """Either may have been rounded to BF16 or FP16."""
    return torch.isclose(ours.float(), theirs.float(), rtol=2**-7, atol=1e-6, equal_nan=True)


def _sample(weights: Collection[Tensor]) -> Tensor:
    rows = torch.zeros(len(weights), _VALUES, dtype=torch.bfloat16)
    for row, weight in zip(rows, weights, strict=True):
        values = weight.detach().reshape(-1)[:: (weight.numel() // (_VALUES + 1)) | 1][:_VALUES]
        row[: len(values)] = values
    return rows


def describe(weights: Mapping[str, Tensor]) -> dict[str, str]:
    """Each sample as the hexadecimal digits of its BF16 values."""
    rows = _sample(weights.values()).view(torch.int16).numpy().astype(">i2")
    return {path: row.tobytes().hex() for path, row in zip(weights, rows, strict=True)}


def check_base(saved: Saved, model: nn.Module, originals: Mapping[str, Tensor], folder: Path) -> None:
    theirs, ours = saved.options.get("base_model_name_or_path"), source_of(model)
    subject = f"{folder}, made for {theirs or 'a model with no name'}, does not fit {ours or 'this model'}"
    # QLoRA and LoftQ see to their base themselves.
    noted = None if saved.notes.get("method") in (PeftType.QLORA, PeftType.LOFTQ) else saved.notes.get("quantized")
    if noted and {layer.double_quant for layer in quantized_layers(model).values()} != {noted["double_quant"]}:
        call = f'load_model(name, quantize="nf4", double_quant={noted["double_quant"]})'
        raise InputError(f"{subject}: it was trained on {call}. {_OVERRIDE}")
    if recorded := saved.notes.get(NOTE):
        weights = {path: weight for path, weight in base_weights(model, originals).items() if path in recorded}
        bits = np.frombuffer(bytes.fromhex("".join(recorded[path] for path in weights)), ">i2").astype(np.int16)
        expected = torch.from_numpy(bits.reshape(-1, _VALUES)).view(torch.bfloat16)
        agreeing = is_close(_sample(weights.values()), expected).all(1).tolist()
        if other := [path for path, agrees in zip(weights, agreeing, strict=True) if not agrees]:
            raise InputError(
                f"{subject}: {len(other)} of {len(weights)} weights differ from those of its base model, such as "
                f"{other[0]}. {_OVERRIDE}"
            )
    elif theirs and ours and Path(theirs).name.casefold() != Path(ours).name.casefold():
        if _is_hub_name(theirs) and _is_hub_name(ours):
            raise InputError(f"{subject}: that is another model. {_OVERRIDE}")
        # A folder's name says little about what it holds.
        logging.getLogger("curate").warning(f"{folder} was made for {theirs}. Make sure that {ours} is that model.")


def _is_hub_name(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) is not None and not Path(name).exists()
