"""An adapter's folder, in the layout of peft: adapter_config.json and adapter_model.safetensors."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

import curate_train
from curate.errors import InputError, SettingError
from curate_train.adapters.config import PeftConfig, PeftType, Saved
from curate_train.adapters.peft_layers import take_layer_choice

FORMAT_VERSION = 1
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_VERSION_KEY = "curate_format_version"
_NOTES_KEY = "curate_notes"
CONFIG_NAMES = {
    PeftType.LORA: "LoraConfig",
    PeftType.QLORA: "QLoraConfig",
    PeftType.DORA: "DoraConfig",
    PeftType.LOHA: "LohaConfig",
    PeftType.LOKR: "LokrConfig",
    PeftType.IA3: "IA3Config",
    PeftType.VERA: "VeraConfig",
    PeftType.PREFIX_TUNING: "PrefixTuningConfig",
    PeftType.PROMPT_TUNING: "PromptTuningConfig",
    PeftType.ADAPTER: "AdapterConfig",
    PeftType.LOFTQ: "LoftQConfig",
    PeftType.ADALORA: "AdaLoraConfig",
    PeftType.DYLORA: "DyLoraConfig",
}
# Entries that describe the adapter, or serve an option that another entry switches on.
_WITHOUT_EFFECT = {
    "auto_mapping",
    "base_model_name_or_path",
    "fan_in_fan_out",
    "inference_mode",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "task_type",
}


def write_adapter(folder: Path, saved: Saved) -> None:
    """Each file appears whole or not at all."""
    folder.mkdir(parents=True, exist_ok=True)
    weights, config = (folder / f".{name}.partial" for name in (WEIGHTS, CONFIG))
    on_host = {key: tensor.detach().cpu().contiguous() for key, tensor in saved.tensors.items()}
    save_file(
        on_host, weights, {"format": "pt", _VERSION_KEY: str(FORMAT_VERSION), _NOTES_KEY: json.dumps(saved.notes)}
    )
    _write_options(config, saved.options)
    weights.replace(folder / WEIGHTS)
    config.replace(folder / CONFIG)


def _write_options(path: Path, options: dict[str, Any]) -> None:
    # Only the outer keys are sorted: within a pattern, the first match counts.
    path.write_text(json.dumps(dict(sorted(options.items())), indent=2) + "\n")


def relocate(folder: Path, destination: Path) -> None:
    """Before a folder is moved. If it holds its own base, peft finds that by its absolute path."""
    options = read_options(folder)
    if (base := Path(options["base_model_name_or_path"] or "")).parent == folder.absolute():
        _write_options(folder / CONFIG, options | {"base_model_name_or_path": str(destination.absolute() / base.name)})


def read_options(folder: Path) -> dict[str, Any]:
    try:
        options = json.loads((folder / CONFIG).read_text())
    except (OSError, ValueError) as error:
        raise InputError(f"{folder} is not an adapter's folder: {CONFIG} cannot be read ({error}).") from error
    if not isinstance(options, dict):
        raise InputError(f"{folder / CONFIG} does not hold a JSON object.")
    return options


def config_of(saved: Saved, model: nn.Module, folder: Path) -> PeftConfig:
    options = dict(saved.options)
    theirs = options.pop("peft_type", None)
    # Several methods are written as peft's LoRA, and only our notes tell them apart.
    unnoted = PeftType.DORA if options.get("use_dora") else theirs
    method = str(saved.notes.get("method", unnoted) if theirs == "LORA" else theirs).lower()
    if method not in list(PeftType):
        raise InputError(f"{folder / CONFIG}: peft_type is {theirs!r}, and we read only {', '.join(PeftType)}.")
    kind: type[PeftConfig] = getattr(curate_train, CONFIG_NAMES[PeftType(method)])
    try:
        config = kind._from_saved(saved, options, model, **take_layer_choice(options, model))
    except SettingError as error:
        raise InputError(f"{folder / CONFIG}: {error}") from error
    unused = {name: value for name, value in options.items() if name not in _WITHOUT_EFFECT}
    if lacking := [f"{name}={value!r}" for name, value in unused.items() if value or type(value) is int]:
        raise InputError(f"{folder / CONFIG} has options that are not supported: {', '.join(lacking)}.")
    return config


def read_adapter(folder: Path) -> Saved:
    options = read_options(folder)
    try:
        with safe_open(folder / WEIGHTS, "pt") as file:
            metadata = file.metadata() or {}
            if int(metadata.get(_VERSION_KEY, 0)) > FORMAT_VERSION:
                raise InputError(f"{folder} was written by a newer version of curate. Upgrade to load it.")
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            return Saved(options, tensors, json.loads(metadata.get(_NOTES_KEY, "{}")))
    except (OSError, SafetensorError) as error:
        raise InputError(f"{folder / WEIGHTS} cannot be read ({error}). Pickled weights are never loaded.") from error
