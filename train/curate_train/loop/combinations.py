"""The loop's settings that need another, and those that cannot work together."""

from typing import Any

from curate.errors import SettingError


def check_combination(config: Any, defaults: Any) -> None:
    owner = type(config).__name__
    needs = {
        "an 8-bit optimizer": (config.optimizer != "adamw", ["optimizer_block_size"]),
        'precision="fp16"': (
            config.precision == "fp16",
            ["initial_loss_scale", "loss_scale_window", "loss_scale_factor"],
        ),
        'precision="fp8"': (config.precision == "fp8", ["fp8"]),
        "gradient_checkpointing": (
            config.gradient_checkpointing,
            ["gradient_checkpointing_interval", "offload_activations"],
        ),
    }
    for needed, (is_given, names) in needs.items():
        for name in () if is_given else names:
            if getattr(config, name) != getattr(defaults, name):
                raise SettingError(f"{owner}: {name} has no effect without {needed}.")
    used = {
        'precision="fp8"': config.precision == "fp8",
        "quantization_aware": config.quantization_aware is not None,
        "compile": config.compile,
        "gradient_checkpointing_interval": config.gradient_checkpointing_interval != 1,
        'distribution="fsdp"': config.distribution == "fsdp",
        "tensor_parallel": config.tensor_parallel > 1,
    }
    for one, other, reason in _CONFLICTS:
        if used[one] and used[other]:
            raise SettingError(f"{owner}: {one} cannot go with {other}: {reason}.")


_CONFLICTS = (
    ('precision="fp8"', "quantization_aware", "each rounds the same weights in its own way"),
    ('precision="fp8"', "tensor_parallel", "its products take whole matrices"),
    ("quantization_aware", "tensor_parallel", "a row's scale needs the whole row"),
    ("compile", "tensor_parallel", "the exchanges within a block are not compiled"),
    (
        "gradient_checkpointing_interval",
        'distribution="fsdp"',
        "FSDP gathers one block at a time for the backward pass",
    ),
)
