"""An adapter's weights in memory, apart from any model."""

import copy
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from curate.errors import InputError, SettingError
from curate_train.adapters import base_check, files
from curate_train.adapters.config import PeftConfig, Saved
from curate_train.adapters.loftq import LoftQConfig
from curate_train.adapters.model import PeftModel
from curate_train.adapters.virtual import VirtualTokenConfig


class AdapterWeights(Mapping[str, Tensor]):
    """One version of an adapter: FP32 tensors by their keys in peft's files. Requests share them: do not write to them.

    Args:
        tensors: They are copied.
        config: The settings that they were trained with.
    """

    # Two versions are never the same entry of `adapter_names`, whatever they hold.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, tensors: Mapping[str, Tensor], config: PeftConfig) -> None:
        if not isinstance(config, PeftConfig):
            raise SettingError(f"An adapter needs settings such as curate_train.LoraConfig(), not {type(config)}.")
        if not isinstance(tensors, Mapping) or not all(isinstance(each, Tensor) for each in tensors.values()):
            raise SettingError("AdapterWeights takes a dict of tensors, by their keys in peft's files.")
        if isinstance(config := config.resolved(), LoftQConfig):
            raise SettingError("Give a LoftQ adapter as its folder, which says what quantised base it belongs to.")
        if isinstance(config, VirtualTokenConfig):
            # The tensor holds the finished numbers, so no encoder or text is needed.
            config = config._from_peft(config._to_peft(), modules_to_save=config.modules_to_save)
        self._config: PeftConfig | None = config
        self._hold(Saved({}, dict(tensors), {}), "The dict of tensors")

    @classmethod
    def _read(cls, folder: Path, origin: str) -> "AdapterWeights":
        weights = cls.__new__(cls)
        weights._config = None
        weights._hold(files.read_adapter(folder), origin)
        return weights

    def _hold(self, saved: Saved, origin: str) -> None:
        # Even those from a file are copied: they map it, and would change if it were overwritten.
        with torch.inference_mode(False):
            tensors = {key: _copied(tensor) for key, tensor in saved.tensors.items()}
        self._saved, self._origin = Saved(saved.options, tensors, saved.notes), origin
        self.nbytes = sum(tensor.nbytes for tensor in tensors.values())

    def _opened(self, model: nn.Module) -> tuple[PeftConfig, Saved]:
        """The settings for `model`, and the tensors as those settings name them."""
        own = self._saved
        saved = Saved(copy.deepcopy(own.options), dict(own.tensors), copy.deepcopy(own.notes))
        return (self._config or files.config_of(saved, model, Path(self._origin))).resolved(), saved

    def _base(self) -> str:
        """All that it says of the model that it was made for."""
        return repr((self._saved.options.get("base_model_name_or_path"), self._saved.notes.get(base_check.NOTE)))

    def _misfit(self, why: str) -> InputError:
        base = self._saved.options.get("base_model_name_or_path") or "a model with no name"
        return InputError(f"{self._origin}, made for {base}, does not fit this model: {why}.")

    def __getitem__(self, key: str) -> Tensor:
        return self._saved.tensors[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._saved.tensors)

    def __len__(self) -> int:
        return len(self._saved.tensors)

    def __repr__(self) -> str:
        return f"AdapterWeights({self._origin}, {self.nbytes:,} bytes)"


Source = str | os.PathLike[str] | PeftModel | AdapterWeights


def _copied(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def weights_of(source: Source) -> AdapterWeights:
    if isinstance(source, AdapterWeights):
        return source
    if isinstance(source, str | os.PathLike):
        return AdapterWeights._read(folder := Path(source).expanduser(), str(folder))
    if isinstance(source, PeftModel):
        with TemporaryDirectory() as temporary:
            source.save_adapters(temporary)
            return AdapterWeights._read(Path(temporary), f"The adapter {source.active_adapter!r}")
    raise SettingError(
        f"An adapter is given as its folder, a PeftModel or AdapterWeights(tensors, config), not {type(source)}."
    )
