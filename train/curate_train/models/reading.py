"""What loading a language model and loading a classifier share: the stored formats, and an adapter's base."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from curate.errors import CurateError, InputError, SettingError
from curate_train.adapters.config import Saved
from curate_train.adapters.loftq import DIGEST, OWN_BASE
from curate_train.models import deployed_files, nf4_files
from curate_train.models.nf4_loading import load_in_nf4
from curate_train.models.tokenizer import load_tokenizer
from curate_train.precision.policy import choose_device, has_bf16, name_of

_DTYPES = {name_of(each): each for each in (torch.float32, torch.bfloat16, torch.float16, torch.float64)}


def read_model(
    loader: Any,
    source: str,
    config: Any,
    *,
    dtype: torch.dtype | None,
    revision: str | None = None,
    quantize: str | None = None,
    double_quant: bool | None = None,
) -> tuple[Any, list[str]]:
    """The model, and the weights that it lacks. `loader` is one of transformers' Auto classes."""
    nf4_files.take_note(config, source)
    deployed = deployed_files.format_in(config, source)
    if dtype is None and deployed != "fp16" and not has_bf16(choose_device("auto")):
        dtype = torch.float32
    if deployed and quantize:
        raise SettingError(f"{source} is quantised already, in {deployed}. Load it without quantize.")
    if deployed:
        model, report = deployed_files.load(loader, source, revision, config, dtype)
    elif quantize or nf4_files.describes_nf4(config):
        model, report = load_in_nf4(loader, source, revision, config, dtype, double_quant)
    else:
        settings = {"revision": revision, "trust_remote_code": False, "output_loading_info": True}
        model, report = loader.from_pretrained(source, config=config, dtype=dtype or "auto", **settings)
    return model, sorted(report["missing_keys"])


def read_base(
    load: Callable[..., Any],
    folder: Path,
    saved: Saved,
    *,
    dtype: torch.dtype | None,
    revision: str | None = None,
    quantize: str | None = None,
    double_quant: bool | None = None,
) -> Any:
    """The base of the adapter in `folder`, quantised as it was. `load` takes its name and these keywords."""
    # One that came with its base finds it there, wherever the folder has moved to.
    base = folder / OWN_BASE if DIGEST in saved.notes else saved.options.get("base_model_name_or_path")
    if not base:
        raise InputError(f"{folder} names no base model. Use PeftModel.from_pretrained(model, folder).")
    noted = saved.notes.get("quantized", {})
    if noted and not quantize:
        quantize, double_quant = noted["format"], noted["double_quant"]
    source, revision = dtype_named(noted.get("source_dtype"), str(folder)), revision or saved.options.get("revision")
    model = load(base, dtype=source or dtype, revision=revision, quantize=quantize, double_quant=double_quant)
    if source and (wanted := dtype or (source if has_bf16(choose_device("auto")) else torch.float32)) != source:
        _cast_weights(model, wanted)
    return model


def _cast_weights(model: Any, dtype: torch.dtype) -> None:
    """`to` would round the rotary frequencies too."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype) if weight.is_floating_point() else weight.data
    model.config.dtype = dtype


def own_tokenizer(folder: Path) -> Any:
    """The one that was saved with an adapter, or None."""
    return load_tokenizer(str(folder)) if (folder / "tokenizer_config.json").is_file() else None


def dtype_named(dtype: torch.dtype | str | None, owner: str) -> torch.dtype | None:
    if dtype is None:
        return None
    if (found := _DTYPES.get(str(dtype).removeprefix("torch."))) is None:
        raise SettingError(f"{owner}: dtype must be None or one of torch's {', '.join(_DTYPES)}, not {dtype!r}.")
    return found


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
