"""VeRA (Kopiczko et al., 2024): y = W x + b ⊙ B (d ⊙ A x), where all layers share the frozen, random A and B."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from curate.settings import check_number, check_positive
from curate_train.adapters.companion import Companion
from curate_train.adapters.config import PeftConfig, PeftType, Saved, check_dropout, take
from curate_train.adapters.layer import Adapter, shape_of
from curate_train.adapters.low_rank import LowRank


@dataclass(frozen=True, kw_only=True)
class VeraConfig(PeftConfig):
    """Two learnt vectors for each layer, around random matrices that all layers share.

    Args:
        projection_rank: The rank of the shared matrices.
        d_initial: Where the vector between them starts.
        vera_dropout: The share of the adapter's inputs that is dropped in training.
    """

    peft_type = PeftType.VERA

    projection_rank: int = 256
    d_initial: float = 0.1
    vera_dropout: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "projection_rank", low=1, whole=True)
        check_positive(self, "d_initial")
        check_dropout(self, "vera_dropout")

    def _adapter_for(self, layer: nn.Module, generator: torch.Generator) -> Adapter:
        return VeraLayer(*shape_of(layer), self)

    def _companion_for(self, model: nn.Module, adapters: Mapping[str, Adapter]) -> Companion:
        return _Shared([cast(VeraLayer, each) for each in adapters.values()], self.projection_rank, self.seed)

    def _to_peft(self) -> dict[str, Any]:
        own = {"d_initial": self.d_initial, "vera_dropout": self.vera_dropout, "projection_prng_key": self.seed}
        return {"peft_type": "VERA", "r": self.projection_rank, "save_projection": True, **own}

    @classmethod
    def _from_saved(cls, saved: Saved, options: dict[str, Any], model: nn.Module, **common: Any) -> PeftConfig:
        is_seeded = not options.pop("save_projection", True)
        config = cls._from_peft(options, **common)
        if is_seeded:
            saved.tensors = config._companion_for(model, config._adapters_for(model))._stored() | saved.tensors
        return config

    @classmethod
    def _from_peft(cls, options: dict[str, Any], **common: Any) -> Self:
        options.pop("init_weights", None)
        if options.get("bias") == "none":
            del options["bias"]
        names = {"r": "projection_rank", "projection_prng_key": "seed"}
        return cls(**take(options, names | {name: name for name in ("d_initial", "vera_dropout")}), **common)


class VeraLayer(LowRank):
    shared: "_Shared"

    def __init__(self, outputs: int, inputs: int, config: VeraConfig) -> None:
        super().__init__()
        self.vera_lambda_b = nn.Parameter(torch.zeros(outputs))
        self.vera_lambda_d = nn.Parameter(torch.full((config.projection_rank,), float(config.d_initial)))
        self.outputs, self.inputs, self.dropout = outputs, inputs, config.vera_dropout

    def _factors(self) -> tuple[Tensor, Tensor, float]:
        down, up = self.shared.vera_A[:, : self.inputs], self.shared.vera_B[: self.outputs]
        return down * self.vera_lambda_d[:, None], up * self.vera_lambda_b[:, None], 1.0

    def _stored(self) -> dict[str, Tensor]:
        return dict(self.named_parameters())


class _Shared(Companion):
    """Large enough for every layer, and drawn as peft draws them, so that a seed alone can stand for them."""

    vera_A: Tensor
    vera_B: Tensor

    def __init__(self, layers: Sequence[VeraLayer], rank: int, seed: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        inputs, outputs = max(layer.inputs for layer in layers), max(layer.outputs for layer in layers)
        for name, shape in (("vera_A", (rank, inputs)), ("vera_B", (outputs, rank))):
            self.register_buffer(name, nn.init.kaiming_uniform_(torch.empty(shape), generator=generator))
        for layer in layers:
            layer._refer_to("shared", self)

    def _stored(self) -> dict[str, Tensor]:
        return {"base_model.vera_A": self.vera_A, "base_model.vera_B": self.vera_B}
