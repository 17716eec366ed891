"""What the settings of every adapter method have in common."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from curate.settings import check_number, refuse
from curate_train.adapters.companion import Companion
from curate_train.adapters.layer import Adapter
from curate_train.adapters.own_weights import whole_modules
from curate_train.adapters.targets import Targets, find_targets


class PeftType(StrEnum):
    """The adapter methods. Each config class has its own as `peft_type`."""

    LORA = "lora"
    QLORA = "qlora"
    DORA = "dora"
    LOHA = "loha"
    LOKR = "lokr"
    IA3 = "ia3"
    VERA = "vera"
    PREFIX_TUNING = "prefix_tuning"
    PROMPT_TUNING = "prompt_tuning"
    ADAPTER = "adapter"
    LOFTQ = "loftq"
    ADALORA = "adalora"
    DYLORA = "dylora"


@dataclass
class Saved:
    """An adapter as its folder holds it: peft's options and tensors, and notes on what peft has no place for."""

    options: dict[str, Any]
    tensors: dict[str, Tensor]
    notes: dict[str, Any]


class BiasMode(StrEnum):
    """Which of the model's biases train with a LoRA adapter: none, all, or those of the targeted layers."""

    NONE = "none"
    ALL = "all"
    LORA_ONLY = "lora_only"


@dataclass(frozen=True, kw_only=True)
class PeftConfig(ABC):
    """The base of all adapter settings. `peft_type` names the method, and `mergeable` says whether it merges.

    Args:
        target_modules: Layer names or dotted suffixes; or one regular expression for the whole path; or "all-linear",
            which leaves out the output head. By default, the query and value projections.
        modules_to_save: Modules that train whole and are saved with the adapter, such as a new head.
        seed: Decides the adapter's starting weights.
    """

    peft_type: ClassVar[PeftType]
    mergeable: ClassVar[bool] = True

    target_modules: str | Sequence[str] = ()
    modules_to_save: Sequence[str] = ()
    seed: int = 0

    def __post_init__(self) -> None:
        check_number(self, "seed", whole=True)
        check_targets(self, "target_modules")
        if isinstance(self.modules_to_save, str) or not _are_names(self.modules_to_save):
            refuse(self, "modules_to_save", "a list of module names")
        object.__setattr__(self, "modules_to_save", tuple(sorted(set(self.modules_to_save))))

    def resolved(self) -> "PeftConfig":
        """The settings that are used. LoRA with a LoftQ start gives a `LoftQConfig`, and most give themselves."""
        return self

    def _prepare_base(self, model: nn.Module) -> None:  # noqa: B027
        """May change the model's own layers, before `_adapters_for`. It refuses before it changes any."""

    def _adapters_for(self, model: nn.Module) -> dict[str, Adapter]:
        """A new adapter for each targeted layer, by path. The model is not changed."""
        targets = self._layers_in(model)
        return {path: self._adapter_for(layer, self._generator_for(path)) for path, layer in targets.items()}

    def _layers_in(self, model: nn.Module, targets: Targets = ()) -> dict[str, nn.Module]:
        """The layers that `targets` names, or else `target_modules`, but for those that train whole."""
        layers = find_targets(model, targets or self.target_modules or self._default_targets(model))
        whole = {path.rpartition(".")[0] for path in whole_modules(model, self.modules_to_save)}
        if layers.keys() <= whole:
            refuse(self, "modules_to_save", "modules that leave a targeted layer for the adapter")
        return {path: layer for path, layer in layers.items() if path not in whole}

    def _default_targets(self, model: nn.Module) -> Sequence[str]:
        """No names stand for the query and value projections."""
        return ()

    def _companion_for(self, model: nn.Module, adapters: Mapping[str, Adapter]) -> Companion | None:
        return None

    def _finish_export(self, saved: Saved, model: Any, name: str, folder: Path) -> None:  # noqa: B027
        """May change what will be written for the adapter `name` of a `PeftModel`, and add files to `folder`."""

    @classmethod
    def _from_saved(cls, saved: Saved, options: dict[str, Any], model: nn.Module, **common: Any) -> "PeftConfig":
        """Settings for an adapter that `saved.tensors` can be copied into. It may change them, or refuse `model`."""
        return cls._from_peft(options, **common, **saved.notes.get("settings", {}))

    def _generator_for(self, path: str) -> torch.Generator:
        """Each layer has its own, so that its start does not depend on the other targets, the device or the rank."""
        digest = hashlib.sha256(f"{self.seed}:{path}".encode()).digest()
        return torch.Generator().manual_seed(int.from_bytes(digest[:7]))

    def _trained_biases(self, model: nn.Module, paths: Sequence[str]) -> list[str]:
        """The paths of the model's own modules whose biases train along with the adapter."""
        return []

    @abstractmethod
    def _adapter_for(self, layer: nn.Module, generator: torch.Generator) -> Adapter: ...

    @abstractmethod
    def _to_peft(self) -> dict[str, Any]:
        """This method's entries in adapter_config.json."""

    @classmethod
    @abstractmethod
    def _from_peft(cls, options: dict[str, Any], **common: Any) -> Self:
        """Removes from `options` those that it has used."""


def _are_names(value: object) -> bool:
    return isinstance(value, Sequence | set | frozenset) and all(isinstance(name, str) for name in value)


def check_targets(owner: object, name: str) -> None:
    if isinstance(targets := getattr(owner, name), str):
        if re.fullmatch(r"\[?[\w. -]+(,[\w. -]*)+\]?", targets):
            refuse(owner, name, 'a list where it has several names, such as ["q_proj", "v_proj"]')
        try:
            re.compile(targets)
        except re.error as error:
            refuse(owner, name, f"a list of names or a regular expression ({error})")
    elif _are_names(targets):
        object.__setattr__(owner, name, tuple(sorted(set(targets))))
    else:
        refuse(owner, name, 'a list of layer names, a regular expression or "all-linear"')


def check_dropout(owner: object, name: str) -> None:
    check_number(owner, name)
    if getattr(owner, name) >= 1:
        refuse(owner, name, "below 1")


def take(options: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Move the entries that have peft's names out of `options`, under ours."""
    return {ours: options.pop(theirs) for theirs, ours in names.items() if theirs in options}
