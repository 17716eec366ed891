"""Layers whose `weight` is computed each time that it is read: unpacked for deployment, or rounded for QAT.

A layer gets a subclass of its own class. So it keeps its hooks and its `forward`, and a model that reads the weight
without calling the layer gets the same values.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from curate.errors import SettingError
from curate_train.models.parts import find_transformer
from curate_train.models.quantized import quantizable
from curate_train.parallel.shards import is_spread
from curate_train.precision.integers import GROUP, Integers, rounded, unpack
from curate_train.precision.nf4_layer import _ReadOnly
from curate_train.precision.policy import DeployedWeight

BITS = {"int8": 8, "int4": 4}


def layers_to_round(model: nn.Module, bits: int) -> dict[str, int]:
    """The path of each, and its bits. Token embeddings and the head get 8, as do rows without whole groups."""
    chosen = {path: 8 if layer.weight.shape[1] % GROUP else bits for path, layer in quantizable(model).items()}
    if (transformer := find_transformer(model)) is not None:
        for end in (_embeddings_of(transformer), transformer.get_output_embeddings()):
            if end is not None and (weight := end._parameters.get("weight")) is not None:
                users = {p: m for p, m in model.named_modules() if any(w is weight for w in m._parameters.values())}
                if all(map(_holds_a_table, users.values())):
                    chosen |= dict.fromkeys(users, 8)
    if not chosen:
        raise SettingError(f"{type(model).__name__} has no nn.Linear or Conv1D within it to quantise.")
    return chosen


def _embeddings_of(transformer: Any) -> Any:
    try:
        return transformer.get_input_embeddings()
    except NotImplementedError:
        return None


def _holds_a_table(layer: nn.Module) -> bool:
    # With max_norm, a lookup writes to the weight.
    return type(layer) is nn.Linear or (isinstance(layer, nn.Embedding) and layer.max_norm is None)


class PackedLayer(nn.Module):
    """All that is packed is held as integers, which no cast of the model touches. `unpacked` is empty, and has the
    dtype that the weight would have."""

    unpacked: nn.Parameter
    codes: nn.Parameter
    scales: nn.Parameter

    @property
    def integers(self) -> Integers:
        return Integers(self.codes.data, self.scales.view(torch.bfloat16))

    @property
    def bits(self) -> int:
        return 4 if self.codes.dtype == torch.uint8 else 8

    @property
    def weight(self) -> Tensor:
        return unpack(*self.integers, self.unpacked.dtype).as_subclass(_ReadOnly)

    def _rows(self, ids: Tensor) -> Tensor:
        codes, scales = self.integers
        return unpack(embedding(ids, codes), embedding(ids, scales), self.unpacked.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        # Its class is made at run time, so pickle cannot find it by name.
        return _new_packed, (self.plain_class,), self.__getstate__()  # type: ignore[no-untyped-call]


def _new_packed(kind: type) -> object:
    return object.__new__(_subclass(kind, PackedLayer))


class RoundedLayer(nn.Module):
    rounds_to: int
    # Adds an adapter to the weight.
    merge: Callable[[Tensor], Tensor] | None = None

    @property
    def weight(self) -> Tensor:
        # Looked up each time: FSDP swaps the parameter. Between passes it is a shard, with which nothing is computed.
        own = cast(Tensor, self._parameters["weight"])
        if is_spread(own):
            return own
        result: Tensor = rounded(own if self.merge is None else self.merge(own), self.rounds_to)
        return result.to(own.dtype)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        if is_spread(cast(Tensor, self._parameters["weight"])):
            raise SettingError("Quantisation-aware training needs whole rows, which tensor parallelism does not leave.")
        return super().forward(*arguments, **keywords)

    def _rows(self: Any, ids: Tensor) -> Tensor:
        rows = embedding(
            ids, self._parameters["weight"], self.padding_idx, None, 2, self.scale_grad_by_freq, self.sparse
        )
        result: Tensor = rounded(rows, self.rounds_to)
        return result


class _Lookup(nn.Embedding):
    """Each row has its own scale, so only those that are asked for are computed."""

    def forward(self: Any, input: Tensor) -> Tensor:
        rows: Tensor = self._rows(input)
        return rows


def subclass(layer: nn.Module, computed: type) -> type:
    """Of the layer's class. `computed` is PackedLayer or RoundedLayer."""
    kind: Any = type(layer)
    return _subclass(kind, computed)


@cache
def _subclass(kind: type, computed: type) -> type:
    bases: tuple[type, ...] = (kind,)
    if issubclass(kind, nn.Embedding):  # A subclass that scales the rows finds ours under `super()`.
        bases = (_Lookup,) if kind is nn.Embedding else (kind, _Lookup)
    return type(computed.__name__.removesuffix("Layer") + kind.__name__, (computed, *bases), {"plain_class": kind})


@contextmanager
def changed(layer: nn.Module, kind: type, **attributes: object) -> Iterator[None]:
    """Within it, the layer has that class and those attributes."""
    own = type(layer)
    vars(layer).update(attributes)
    layer.__class__ = kind
    try:
        yield
    finally:
        layer.__class__ = own
        for name in attributes:
            del vars(layer)[name]


def install(layers: list[Any], integers: Integers) -> None:
    """The layers share a weight, and afterwards share its codes."""
    shared = {
        "unpacked": nn.Parameter(layers[0].weight.new_empty(0, 0), requires_grad=False),
        "codes": DeployedWeight(integers.codes, requires_grad=False),
        "scales": nn.Parameter(integers.scales.view(torch.int16), requires_grad=False),
    }
    for layer in layers:
        del layer._parameters["weight"]
        layer._parameters.update(shared)
        layer.__class__ = subclass(layer, PackedLayer)


def refuse_while_rounded(model: nn.Module, what: str) -> None:
    if any(isinstance(layer, RoundedLayer) for layer in model.modules()):
        raise SettingError(f"{what} cannot be used within fake_quantized, or during a run with quantization_aware.")


def packed_layers(model: nn.Module) -> dict[str, PackedLayer]:
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, PackedLayer)}
