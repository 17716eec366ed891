"""From a hub name or a folder to a model that is ready to train, and back to a folder."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from curate.errors import CurateError, InputError, SettingError
from curate_train.adapters import files
from curate_train.adapters.loftq import DIGEST, OWN_BASE
from curate_train.adapters.model import PeftModel
from curate_train.models import deployed_files, nf4_files
from curate_train.models.nf4_loading import load_in_nf4
from curate_train.models.parts import transformer_of
from curate_train.models.processor import load_processor, reads_images
from curate_train.models.quantized import quantized_layers
from curate_train.models.tokenizer import adopt_template, load_tokenizer, save_tokenizer, source_of
from curate_train.parallel.shards import is_spread
from curate_train.precision.deployment import deployed_format
from curate_train.precision.policy import choose_device, has_bf16, is_device, name_of, own_device

_DTYPES = {name_of(each): each for each in (torch.float32, torch.bfloat16, torch.float16, torch.float64)}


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
    dtype, device, folder = _dtype_named(dtype), _device_named(device), folder_named(name)
    if folder is not None and _holds_an_adapter(folder):
        return _load_adapted(folder, quantize, double_quant, dtype=dtype, device=device, revision=revision)
    source = str(name if folder is None else folder.absolute())
    with explained(f"{name} could not be loaded as a causal language model"):
        config = AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)
        loader = AutoModelForImageTextToText if reads_images(config) else AutoModelForCausalLM
        nf4_files.take_note(config, source)
        deployed = deployed_files.format_in(config, source)
        dtype = dtype or usual_dtype(deployed)
        if deployed and quantize:
            raise SettingError(f"{name} is quantised already, in {deployed}. Load it without quantize.")
        if deployed:
            loaded: Any = deployed_files.load(loader, source, revision, config, dtype)
        elif quantize or nf4_files.describes_nf4(config):
            loaded = load_in_nf4(source, revision, config, dtype, double_quant)
        else:
            loaded = loader.from_pretrained(
                source, dtype=dtype or "auto", revision=revision, trust_remote_code=False, output_loading_info=True
            )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} lacks {len(missing)} of the model's weights, such as {missing[0]}.")
    model.tokenizer = load_tokenizer(source, revision)
    if reads_images(config):
        model.processor = load_processor(source, revision)
    # Unlike its name, this outlasts a merge or a fine-tuning.
    model._loaded_from = source
    return model.to(device)


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """What transformers raises on a bad name or folder becomes an error of ours."""
    try:
        yield
    except CurateError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{failure}: {cause}") from error


def usual_dtype(deployed: str | None) -> torch.dtype | None:
    """None stands for the saved one."""
    return None if deployed == "fp16" or has_bf16(choose_device("auto")) else torch.float32


def _dtype_named(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype is None:
        return None
    if (found := _DTYPES.get(str(dtype).removeprefix("torch."))) is None:
        raise SettingError(f"load_model: dtype must be None or one of torch's {', '.join(_DTYPES)}, not {dtype!r}.")
    return found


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


def _load_adapted(folder: Path, quantize: str | None, double_quant: bool | None, **settings: Any) -> PeftModel:
    saved = files.read_adapter(folder)
    # One that came with its base finds it there, wherever the folder has moved to.
    base = folder / OWN_BASE if DIGEST in saved.notes else saved.options.get("base_model_name_or_path")
    noted = saved.notes.get("quantized", {})
    if noted and not quantize:
        quantize, double_quant = noted["format"], noted["double_quant"]
    if not base:
        raise InputError(f"{folder} names no base model. Use PeftModel.from_pretrained(model, folder).")
    wanted, source = settings["dtype"], _dtype_named(noted.get("source_dtype"))
    settings |= {"revision": settings["revision"] or saved.options.get("revision"), "dtype": source or wanted}
    model = load_model(base, quantize=quantize, double_quant=double_quant, **settings)
    if source and (wanted := wanted or (source if has_bf16(choose_device("auto")) else torch.float32)) != source:
        _cast_weights(model, wanted)
    if (folder / "tokenizer_config.json").is_file() and (tokenizer := load_tokenizer(str(folder))) is not None:
        template = tokenizer.chat_template
        if isinstance(template, str) and model.tokenizer is not None:
            adopt_template(model, template)
        model.tokenizer = tokenizer
    if reads_images(model.config):
        model.processor = load_processor(str(folder)) or model.processor
    return PeftModel.from_pretrained(model, folder)


def _cast_weights(model: Any, dtype: torch.dtype) -> None:
    """`to` would round the rotary frequencies too."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype) if weight.is_floating_point() else weight.data
    model.config.dtype = dtype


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
