"""QLoRA (Dettmers et al., 2023): LoRA on a base whose linear layers are held in NF4."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

import curate_train
from curate.errors import SettingError
from curate.settings import check_flags, refuse
from curate_train.adapters.config import PeftConfig, PeftType, Saved
from curate_train.adapters.layer import AdaptedLayer
from curate_train.adapters.lora import InitLoraWeights, LoraConfig
from curate_train.adapters.own_weights import whole_modules
from curate_train.adapters.saving import PREFIX
from curate_train.models.quantized import pack_weight, quantizable, quantization_notes, quantize_model, quantized_layers
from curate_train.models.weights import mismatch_of
from curate_train.precision.policy import name_of

_DTYPES = {name_of(dtype): dtype for dtype in (torch.float32, torch.bfloat16, torch.float16)}


def check_bits(owner: object, name: str) -> None:
    if type(bits := getattr(owner, name)) is not int or bits != 4:
        refuse(owner, name, "4, as the only format is NF4")


@dataclass(frozen=True, kw_only=True)
class QuantizedLoraConfig(LoraConfig):
    """What QLoRA and LoftQ share.

    Args:
        double_quant: Whether the scales are quantised too, which saves 0.37 bits a weight.
        compute_dtype: The format of the products with quantised weights: float32, bfloat16 or float16. By default that
            of the other layers, which in training is the trainer's precision.
    """

    double_quant: bool = True
    compute_dtype: torch.dtype | str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flags(self, "double_quant")
        if (given := self.compute_dtype) is not None:
            name = name_of(given) if isinstance(given, torch.dtype) else str(given).lower()
            if name not in _DTYPES:
                refuse(self, "compute_dtype", f"None or one of {', '.join(_DTYPES)}")
            object.__setattr__(self, "compute_dtype", _DTYPES[name])

    def _prepare_base(self, model: nn.Module) -> None:
        name = type(self).__name__
        # Whatever is wrong with the settings must show before the base changes.
        self._trained_biases(model, list(self._adapters_for(model)))
        in_use = any(isinstance(module, AdaptedLayer) for module in model.modules())
        if not (layers := quantized_layers(model).values()):
            if in_use:
                raise SettingError(
                    f"{name} would quantise the base under the adapters that it has. Add it first, or start from a "
                    "quantised model."
                )
            whole = {path.rpartition(".")[0] for path in whole_modules(model, self.modules_to_save)}
            if both := whole & quantizable(model).keys():
                raise SettingError(
                    f"{name}: modules_to_save has {min(both)}, which would be quantised and so cannot train whole. "
                    "Name it in target_modules instead."
                )
            self._quantize(model)
        elif any(layer.double_quant != self.double_quant for layer in layers):
            raise SettingError(
                f"{name} has double_quant={self.double_quant}, and the model was quantised with the opposite. Give it "
                "and load_model the same."
            )
        elif in_use and any(self.compute_dtype not in (None, layer.compute_dtype) for layer in layers):
            raise SettingError(f"{name}: compute_dtype would change the base under the adapters that it has.")
        if isinstance(self.compute_dtype, torch.dtype):
            for layer in quantized_layers(model).values():
                layer.compute_dtype = self.compute_dtype

    def _quantize(self, model: nn.Module) -> None:
        quantize_model(model, lambda path, layer: pack_weight(path, layer, layer.weight, self.double_quant))

    def _finish_export(self, saved: Saved, model: Any, name: str, folder: Path) -> None:
        super()._finish_export(saved, model, name, folder)
        dtype = name_of(self.compute_dtype) if isinstance(self.compute_dtype, torch.dtype) else None
        saved.notes |= quantization_notes(model)
        saved.notes.setdefault("settings", {}).update(double_quant=self.double_quant, compute_dtype=dtype)

    @classmethod
    def _from_saved(cls, saved: Saved, options: dict[str, Any], model: nn.Module, **common: Any) -> PeftConfig:
        """Quantising cannot be undone, so a folder that does not fit is refused before it."""
        config = super()._from_saved(saved, options, model, **common)
        if not quantized_layers(model):
            adapters = config._adapters_for(model).items()
            ours = {f"{PREFIX}{path}.{key}": own for path, each in adapters for key, own in each._stored().items()}
            if mismatch := mismatch_of({key: each for key, each in saved.tensors.items() if ".lora_" in key}, ours):
                raise SettingError(f"The adapter does not fit this model: {mismatch}.")
        return config


@dataclass(frozen=True, kw_only=True)
class QLoraConfig(QuantizedLoraConfig):
    """LoRA on a 4-bit base. It quantises a model that is not yet: all its linear layers, targeted or not.

    Args:
        quant_bits: 4, for NF4.
    """

    peft_type = PeftType.QLORA

    quant_bits: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        check_bits(self, "quant_bits")

    def resolved(self) -> PeftConfig:
        if self.init_lora_weights != InitLoraWeights.LOFTQ:
            return self
        return curate_train.LoftQConfig(**{name: value for name, value in vars(self).items() if name != "quant_bits"})
