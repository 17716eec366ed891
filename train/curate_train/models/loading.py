"""From a hub name or a folder to a model that is ready to train, and back to a folder."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from curate.errors import InputError, SettingError
from curate_train.adapters import files
from curate_train.adapters.model import PeftModel
from curate_train.models import deployed_files, nf4_files
from curate_train.models.parts import transformer_of
from curate_train.models.processor import load_processor, reads_images
from curate_train.models.quantized import quantized_layers
from curate_train.models.reading import dtype_named, explained, own_tokenizer, read_base, read_model
from curate_train.models.tokenizer import adopt_template, load_tokenizer, save_tokenizer, source_of
from curate_train.parallel.shards import is_spread
from curate_train.precision.deployment import deployed_format
from curate_train.precision.policy import is_device, own_device


def load_model(
    name: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str = "cpu",
    revision: str | None = None,
    quantize: str | None = None,
    double_quant: bool | None = None,
) -> Any:
    """A causal language model, with its tokenizer as `model.tokenizer` (None if it has none).

    A vision-language model also has its processor, as `model.processor`. A model that was saved in NF4, or quantised
    for deployment, stays so.

    Args:
        name: A name on the hub, or a folder. An adapter's folder gives a `PeftModel` on the base model that it names,
            quantised as it was when the adapter was saved.
        dtype: By default the saved one, or FP32 on a machine with no BF16. An FP16 export stays in FP16.
        device: auto, cpu, cuda or cuda:N. Trainers move the model to their own device.
        revision: A branch, a tag or a commit on the hub.
        quantize: "nf4" packs each linear layer as it is read.
        double_quant: False leaves the scales of NF4 unquantised.
    """
    if quantize not in (None, "nf4"):
        raise SettingError(f'load_model: quantize must be "nf4" or None, not {quantize!r}.')
    if double_quant is not None and (not quantize or not isinstance(double_quant, bool)):
        raise SettingError('load_model: double_quant must be True or False, and goes with quantize="nf4".')
    dtype, device, folder = dtype_named(dtype, "load_model"), _device_named(device), folder_named(name)
    settings: dict[str, Any] = {
        "dtype": dtype,
        "revision": revision,
        "quantize": quantize,
        "double_quant": double_quant,
    }
    if folder is not None and _holds_an_adapter(folder):
        base = read_base(partial(load_model, device=device), folder, files.read_adapter(folder), **settings)
        return _with_adapter(base, folder)
    source = str(name if folder is None else folder.absolute())
    if folder is not None and not (folder / "config.json").is_file():
        inner = sorted(
            {str(path.parent) for file in ("config.json", files.CONFIG) for path in folder.glob(f"*/{file}")}
        )
        advice = f"Did you mean {' or '.join(inner[:3])}?" if inner else "Give a model's folder, or an adapter's."
        raise InputError(f"{name} could not be loaded: it has no config.json. {advice}")
    subject = f"{name} is not a folder, and from the hub it" if folder is None else name
    with explained(f"{subject} could not be loaded as a causal language model"):
        config = AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)
        loader = AutoModelForImageTextToText if reads_images(config) else AutoModelForCausalLM
        model, missing = read_model(loader, source, config, **settings)
    if missing:
        raise InputError(f"{name} lacks {len(missing)} of the model's weights, such as {missing[0]}.")
    model.tokenizer = load_tokenizer(source, revision)
    if reads_images(config):
        model.processor = load_processor(source, revision)
    # Unlike its name, this outlasts a merge or a fine-tuning.
    model._loaded_from = source
    return model.to(device)


def _device_named(device: torch.device | str) -> torch.device:
    if not is_device(device):
        raise SettingError(f'load_model: device must be "auto", "cpu", "cuda" or "cuda:N", not {device!r}.')
    return own_device(device)


def folder_named(name: object) -> Path | None:
    """None for what may be a name on the hub."""
    if not isinstance(name, str | os.PathLike) or name == "":
        raise SettingError(f"load_model takes a name on the hub or a folder, not {name!r}.")
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if folder.is_file():
        raise InputError(f"{name} is a file. Give load_model the folder that holds the model.")
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise InputError(f"There is no folder {folder.absolute()}. Give a model's folder, or its name on the hub.")
    return None


def _holds_an_adapter(folder: Path) -> bool:
    if not (folder / files.CONFIG).is_file():
        return False
    if any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin")):
        raise InputError(
            f"{folder} holds both a model and an adapter, which may be merged into it already. Move {files.CONFIG} "
            f"and {files.WEIGHTS} to a folder of their own."
        )
    return True


def _with_adapter(model: Any, folder: Path) -> PeftModel:
    if (tokenizer := own_tokenizer(folder)) is not None:
        template = tokenizer.chat_template
        if isinstance(template, str) and model.tokenizer is not None:
            adopt_template(model, template)
        model.tokenizer = tokenizer
    if reads_images(model.config):
        model.processor = load_processor(str(folder)) or model.processor
    return PeftModel.from_pretrained(model, folder)


def save_model(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write a folder that plain transformers loads: the weights, the tokenizer and its chat template.

    Quantised layers stay so. transformers reads NF4 through bitsandbytes, and int8 and int4 through compressed-tensors.
    """
    if hasattr(model, "peft_config"):
        raise SettingError("This model has adapters. Pass model.merge_and_unload(), or save the adapters alone.")
    transformer, folder = transformer_of(model), Path(folder).expanduser()
    if any(map(is_spread, transformer.parameters())):
        raise SettingError("This model is spread over several processes. Save it after train() has returned.")
    if folder.is_file():
        raise SettingError(f"{folder} is a file. A model is saved as a folder.")
    if (folder / files.CONFIG).exists():
        raise SettingError(f"{folder} holds an adapter, which transformers would add to this model. Choose another.")
    source = getattr(transformer, "_loaded_from", None) or source_of(model)
    if source and Path(source).resolve() == folder.resolve():
        raise SettingError(
            f"This model was loaded from {folder}, which its adapters and checkpoints need as it is. Choose another."
        )
    if quantized_layers(transformer):
        nf4_files.save(transformer, transformer.state_dict(), folder)
    elif deployed_format(transformer):
        deployed_files.save(transformer, folder)
    else:
        transformer.save_pretrained(folder)
    save_tokenizer(model, folder)
