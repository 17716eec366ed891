"""From a hub name or a folder to a model that is ready to train, and back to a folder."""

import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import AutoModelForCausalLM

from curate.errors import InputError, SettingError
from curate_train.adapters import files
from curate_train.adapters.model import PeftModel
from curate_train.models.parts import transformer_of
from curate_train.models.tokenizer import adopt_template, load_tokenizer, save_tokenizer
from curate_train.precision.policy import choose_device, has_bf16


def load_model(
    name: str | os.PathLike[str], *, dtype: torch.dtype | None = None, device: str = "cpu", revision: str | None = None
) -> Any:
    """A causal language model, with its tokenizer as `model.tokenizer` (None if it has none).

    An adapter's folder gives a `PeftModel` on the base model that it names. `dtype` is by default the saved one, or
    FP32 on a machine with no BF16. Trainers move the model to their own device.
    """
    name = os.fspath(name)
    folder = Path(name).expanduser()
    if (folder / files.CONFIG).is_file() and not (folder / "config.json").is_file():
        return _load_adapted(folder, dtype=dtype, device=device, revision=revision)
    source = str(folder.absolute()) if folder.is_dir() else name
    if dtype is None and not has_bf16(choose_device("auto")):
        dtype = torch.float32
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source, dtype=dtype or "auto", revision=revision, trust_remote_code=False, output_loading_info=True
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} could not be loaded as a causal language model: {cause}") from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} lacks {len(missing)} of the model's weights, such as {missing[0]}.")
    model.tokenizer = load_tokenizer(source, revision)
    return model.to(choose_device(device, int(os.environ.get("LOCAL_RANK", 0))))


def _load_adapted(folder: Path, **settings: Any) -> PeftModel:
    if not (base := files.read_options(folder).get("base_model_name_or_path")):
        raise InputError(f"{folder} names no base model. Use PeftModel.from_pretrained(model, folder).")
    model = load_model(base, **settings)
    if (folder / "tokenizer_config.json").is_file() and (tokenizer := load_tokenizer(str(folder))) is not None:
        template = tokenizer.chat_template
        if isinstance(template, str) and model.tokenizer is not None:
            adopt_template(model, template)
        model.tokenizer = tokenizer
    return PeftModel.from_pretrained(model, folder)


def save_model(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write a folder that plain transformers loads: the weights, the tokenizer and its chat template."""
    if hasattr(model, "peft_config"):
        raise SettingError("This model has adapters. Pass model.merge_and_unload(), or save the adapters alone.")
    if Path(folder).is_file():
        raise SettingError(f"{folder} is a file. A model is saved as a folder.")
    transformer_of(model).save_pretrained(folder)
    save_tokenizer(model, Path(folder))
