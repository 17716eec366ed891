"""The settings and the folder that prompt tuning and prefix tuning share."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from curate.errors import SettingError
from curate.settings import check_number, refuse
from curate_train.adapters.config import PeftConfig, Saved, take
from curate_train.adapters.layer import Adapter
from curate_train.forward.virtual import position_limit
from curate_train.models.parts import transformer_of

KEY = "prompt_embeddings"


@dataclass(frozen=True, kw_only=True)
class VirtualTokenConfig(PeftConfig):
    mergeable = False

    num_virtual_tokens: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "num_virtual_tokens", low=1, whole=True)
        if self.target_modules:
            refuse(self, "target_modules", "empty, as virtual tokens belong to no layer")

    def _adapters_for(self, model: nn.Module) -> dict[str, Adapter]:
        transformer = transformer_of(model)
        causal = {module.is_causal for module in transformer.modules() if hasattr(module, "is_causal")}
        if transformer.config.is_encoder_decoder or causal == {False}:
            raise SettingError(
                f"{type(self).__name__} needs a causal decoder, and {type(transformer).__name__} is not one. "
                "Use LoraConfig."
            )
        if (limit := position_limit(transformer.config.get_text_config())) and self.num_virtual_tokens >= limit:
            refuse(self, "num_virtual_tokens", f"below the model's {limit:,} positions")
        return {}

    def _adapter_for(self, layer: nn.Module, generator: torch.Generator) -> Adapter:
        raise SettingError(f"{type(self).__name__} adapts no single layer. Give PeftModel the whole model.")

    @staticmethod
    @abstractmethod
    def _sizes_in(model: nn.Module) -> dict[str, int]:
        """Those of peft's options that describe the model, and decide how the saved numbers are read."""

    def _to_peft(self) -> dict[str, Any]:
        own = {"num_virtual_tokens": self.num_virtual_tokens, "num_transformer_submodules": 1}
        return {"peft_type": self.peft_type.name, **own}

    def _finish_export(self, saved: Saved, model: Any, name: str, folder: Path) -> None:
        saved.options |= self._sizes_in(model)
        # With no task, peft would load the virtual tokens and then leave them out.
        saved.options["task_type"] = saved.options["task_type"] or "FEATURE_EXTRACTION"

    @classmethod
    def _from_saved(cls, saved: Saved, options: dict[str, Any], model: nn.Module, **common: Any) -> PeftConfig:
        sizes = cls._sizes_in(model)
        for name in ("token_dim", "num_layers", "num_attention_heads"):
            if (theirs := options.pop(name, None)) and theirs != sizes.get(name, theirs):
                base = options.get("base_model_name_or_path") or "a model with no name"
                raise SettingError(f"it was made for {base}, where {name} is {theirs}. Here it is {sizes[name]}.")
        return cls._from_peft(options, **common)

    @classmethod
    def _from_peft(cls, options: dict[str, Any], **common: Any) -> Self:
        if options.get("num_transformer_submodules") == 1:
            del options["num_transformer_submodules"]
        # A folder holds the finished numbers, however they began or were trained.
        for name in ("encoder_hidden_size", "prefix_projection", "init_weights", "prompt_tuning_init"):
            options.pop(name, None)
        for name in ("prompt_tuning_init_text", "tokenizer_name_or_path", "tokenizer_kwargs"):
            options.pop(name, None)
        return cls(**take(options, {"num_virtual_tokens": "num_virtual_tokens"}), **common)
