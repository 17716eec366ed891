"""LoftQ (Li et al., 2023): quantise the base and start LoRA together, so that Q + s · B A is close to W.

It alternates Q = nf4(W − s · B A) and s · B A = the best approximation of W − Q at rank r, where s = alpha / r. Q is
not the plain quantisation of W, so the adapter is of use only with that very Q, and is saved with it.
"""

import shutil
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from curate.errors import SettingError
from curate.settings import check_flags, check_number, refuse
from curate_train.adapters import files
from curate_train.adapters.base_check import forget_source
from curate_train.adapters.config import PeftConfig, PeftType, Saved
from curate_train.adapters.layer import Adapter, matrix
from curate_train.adapters.lora import InitLoraWeights, LoraLayer
from curate_train.adapters.qlora import QuantizedLoraConfig, check_bits
from curate_train.models import nf4_files
from curate_train.models.parts import find_transformer
from curate_train.models.quantized import pack_weight, packed_digest, quantize_model, quantized_layers
from curate_train.models.tokenizer import save_tokenizer, tokenizer_of
from curate_train.precision.nf4 import Packed, dequantize, quantize

# The folder within the adapter's, and the note that knows what is in it.
OWN_BASE, DIGEST = "base", "base_sha256"
# Where a quantised layer holds its adapter's start, from `_prepare_base` until `_adapter_for`.
_START = "_loftq_start"
# The search for the largest singular vectors: how many more than r it follows, and for how many rounds.
_SPARE, _ROUNDS = 32, 4


@dataclass(frozen=True)
class LoftQInitializer:
    """LoftQ for one layer.

    Args:
        num_bits: 4, for NF4.
        num_iter: How often it quantises and factorises.
        double_quant: Whether the scales are quantised too.
    """

    num_bits: int = 4
    num_iter: int = 5
    _: KW_ONLY
    double_quant: bool = True

    def __post_init__(self) -> None:
        check_bits(self, "num_bits")
        check_number(self, "num_iter", low=1, whole=True)
        check_flags(self, "double_quant")

    def initialize(self, layer: LoraLayer, base_weight: Tensor) -> Tensor:
        """Set the layer's A and B. Returns the values of Q, which must take the place of `base_weight`."""
        if not isinstance(layer, LoraLayer):
            raise SettingError(f"LoftQInitializer takes a LoraLayer, not a {type(layer).__name__}.")
        shape = [len(layer.lora_B), layer.lora_A.shape[1]]
        if list(base_weight.shape) != shape or not base_weight.isfinite().all():
            raise SettingError(f"LoftQInitializer: base_weight must be finite, and {shape} like the layer's B A.")
        return dequantize(self._fit(layer, base_weight), base_weight.dtype)

    @torch.no_grad()
    def _fit(self, layer: LoraLayer, weight: Tensor) -> Packed:
        weight = rest = weight.float()
        width = min(layer.r + _SPARE, *weight.shape)
        basis = torch.randn(weight.shape[1], width, generator=torch.Generator().manual_seed(0)).to(weight)
        with torch.autocast(weight.device.type, enabled=False):
            for _ in range(self.num_iter):
                packed = quantize(rest, self.double_quant)
                left, values, basis = _largest_singular(weight - dequantize(packed, torch.float32), basis)
                left, values, right = left[:, : layer.r], values[: layer.r], basis[:, : layer.r].T
                rest = torch.addmm(weight, left * values, right, alpha=-1)
        # A direction with nothing to correct keeps its random A. With both factors at zero it would never learn.
        rank, roots = int(values.count_nonzero()), (values / layer.scale).sqrt()
        layer.lora_A[:rank] = (roots[:, None] * right)[:rank]
        layer.lora_B.zero_()[:, :rank] = (left * roots)[:, :rank]
        return packed


def _largest_singular(error: Tensor, basis: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """U, S and V by subspace iteration from `basis`, as a whole SVD of each layer would take minutes or hours."""
    for _ in range(_ROUNDS):
        image = torch.linalg.qr(error @ basis).Q
        basis = error.T @ image
    right, values, turn = torch.linalg.svd(basis, full_matrices=False)
    return image @ turn.T, values, right


@dataclass(frozen=True, kw_only=True)
class LoftQConfig(QuantizedLoraConfig):
    """QLoRA whose adapter starts by making up for some of what quantising lost. It needs the unquantised model.

    Args:
        num_bits: 4, for NF4.
        num_iter: How often each targeted layer is quantised and its error factorised.
    """

    peft_type = PeftType.LOFTQ

    init_lora_weights: InitLoraWeights | str = InitLoraWeights.LOFTQ
    num_bits: int = 4
    num_iter: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_bits(self, "num_bits")
        check_number(self, "num_iter", low=1, whole=True)
        if self.init_lora_weights != InitLoraWeights.LOFTQ:
            refuse(self, "init_lora_weights", '"loftq"')

    def _prepare_base(self, model: nn.Module) -> None:
        if quantized_layers(model) and not vars(self).pop("_is_restoring", False):
            raise SettingError(
                "LoftQ needs the original weights, and this model is quantised already. Load it without quantize, or "
                "use QLoraConfig."
            )
        super()._prepare_base(model)

    def _quantize(self, model: nn.Module) -> None:
        starts = self._adapters_for(model)
        initializer = LoftQInitializer(self.num_bits, self.num_iter, double_quant=self.double_quant)

        def pack(path: str, layer: Any) -> Packed:
            plain = pack_weight(path, layer, layer.weight, self.double_quant)
            if path not in starts or layer.weight.is_meta:
                return plain
            return initializer._fit(cast(LoraLayer, starts[path]), matrix(layer))

        # A damaged one is refused before the base changes.
        tokenizer_of(model)
        quantize_model(model, pack)
        for path, adapter in starts.items():
            vars(model.get_submodule(path))[_START] = adapter
        forget_source(model)

    def _adapter_for(self, layer: nn.Module, generator: torch.Generator) -> Adapter:
        start: Adapter | None = vars(layer).pop(_START, None)
        return start or super()._adapter_for(layer, generator)

    def _finish_export(self, saved: Saved, model: Any, name: str, folder: Path) -> None:
        if (transformer := find_transformer(model)) is not model.wrapped:
            raise SettingError(
                "A LoftQ adapter is saved with its base, which must be a transformers model. For any other, save the "
                "state_dict of this model or of merge_and_unload()."
            )
        if any((folder / OWN_BASE).glob("*")) and not _holds_loftq(folder):
            raise SettingError(
                f"A LoftQ adapter writes its quantised base to {folder / OWN_BASE}, which holds something else. Give "
                "the adapter a folder of its own."
            )
        super()._finish_export(saved, model, name, folder)
        saved.notes["settings"]["num_iter"], saved.notes[DIGEST] = self.num_iter, packed_digest(transformer)
        saved.options["base_model_name_or_path"] = str(folder.absolute() / OWN_BASE)
        partial = folder / f".{OWN_BASE}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        with model.disable_adapters():
            tensors = {key: tensor for key, tensor in transformer.state_dict().items() if ".adapters." not in key}
            nf4_files.save(transformer, {k.replace(".base_layer.", "."): v for k, v in tensors.items()}, partial)
        save_tokenizer(transformer, partial)
        # File by file, as a model that was loaded from this very folder still maps the old ones.
        (folder / OWN_BASE).mkdir(exist_ok=True)
        for file in partial.iterdir():
            file.replace(folder / OWN_BASE / file.name)
        partial.rmdir()

    @classmethod
    def _from_saved(cls, saved: Saved, options: dict[str, Any], model: nn.Module, **common: Any) -> PeftConfig:
        if saved.notes.get(DIGEST) != packed_digest(model):
            raise SettingError(
                "This LoftQ adapter fits only the quantised base that was made with it. Use load_model on the "
                f"adapter's folder, or on the folder {OWN_BASE!r} within it."
            )
        # The start that peft is told of only keeps it from quantising again.
        options.pop("init_lora_weights", None)
        config = super()._from_saved(saved, options, model, **common)
        vars(config)["_is_restoring"] = True
        return config


def _holds_loftq(folder: Path) -> bool:
    return (folder / files.CONFIG).is_file() and DIGEST in files.read_adapter(folder).notes
