"""Prefix tuning (Li and Liang, 2021) and P-tuning v2 (Liu et al., 2022): trained keys and values in every layer."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache
from transformers.modeling_layers import GradientCheckpointingLayer

from curate.errors import SettingError
from curate.settings import check_number
from curate_train.adapters.config import PeftType
from curate_train.adapters.layer import Adapter
from curate_train.adapters.leading import Leader, cache_name
from curate_train.adapters.virtual import KEY, VirtualTokenConfig
from curate_train.forward.blocks import forwarding
from curate_train.forward.layout import Layout
from curate_train.forward.virtual import Slots
from curate_train.models.parts import transformer_of

# From a layer's keys, values and number, to the keys and values that it attends to.
_Change = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
# With a deviation of 1, a pretrained model would start at more than twice its own loss.
_START_DEVIATION = 0.02
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_INSTEAD = "Use PromptTuningConfig or LoraConfig."


@dataclass(frozen=True, kw_only=True)
class PrefixTuningConfig(VirtualTokenConfig):
    """A prefix of keys and values. With no encoder, this is P-tuning v2.

    Args:
        num_virtual_tokens: Its length.
        encoder_hidden_size: If set, the prefix is the output of a two-layer network of this width, which trains in
            its place. Only that output is exported.
    """

    peft_type = PeftType.PREFIX_TUNING

    encoder_hidden_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "encoder_hidden_size", low=1, whole=True, optional=True)

    @staticmethod
    def _sizes_in(model: nn.Module) -> dict[str, int]:
        transformer = transformer_of(model)
        config = transformer.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ())
        if not getattr(config, "num_attention_heads", None) or not kinds <= _ATTENTION_LAYERS:
            raise SettingError(f"Not every layer of {type(transformer).__name__} has keys for a prefix. {_INSTEAD}")
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return {"num_layers": config.num_hidden_layers, "num_attention_heads": heads, "token_dim": heads * width}

    def _companion_for(self, model: nn.Module, adapters: Mapping[str, Adapter]) -> "Prefix":
        sizes, generator = self._sizes_in(model), self._generator_for(KEY)
        layers, heads, width = sizes["num_layers"], sizes["num_attention_heads"], sizes["token_dim"]
        count, outputs = self.num_virtual_tokens, 2 * layers * width
        if (hidden := self.encoder_hidden_size) is None:
            return Prefix(_START_DEVIATION * torch.randn(count, outputs, generator=generator), [], layers, heads)
        encoder = [
            torch.empty(shape).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
            for inputs, size in ((width, hidden), (hidden, outputs))
            for shape in ((size, inputs), (size,))
        ]
        return Prefix(torch.randn(count, width, generator=generator), encoder, layers, heads)


class Prefix(Leader):
    """`encoder` is empty, or the weight and the bias of two layers."""

    predicts = False

    def __init__(self, start: Tensor, encoder: list[Tensor], layers: int, heads: int) -> None:
        super().__init__()
        self.embeddings, self.encoder = nn.Parameter(start), nn.ParameterList(encoder)
        self.count, self.layers, self.heads = len(start), layers, heads

    def table(self) -> Tensor:
        """A row for each token: the first layer's keys, its values, the second layer's keys, and so on."""
        if not len(self.encoder):
            return self.embeddings
        inner, inner_bias, outer, outer_bias = (part.float() for part in self.encoder)
        # In FP32 always, so that what is exported is what was trained.
        with torch.autocast(self.embeddings.device.type, enabled=False):
            return linear(linear(self.embeddings.float(), inner, inner_bias).tanh(), outer, outer_bias)

    def _stored(self) -> dict[str, Tensor]:
        return {KEY: self.table()}

    def lead(self, ids: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
        return ids, replace(layout, prefix=self.count)

    def run_packed(self, model: Any, inputs: dict[str, Any]) -> Any:
        shares = _Shares(self)
        return shares.checked(_run_uncached(model, inputs, shares.in_front))

    def run_padded(self, model: Any, inputs: dict[str, Any], slots: Slots) -> Any:
        shares, name = _Shares(self), cache_name(model)
        wants_cache = inputs.get("use_cache", getattr(model.config.get_text_config(), "use_cache", True))
        if name not in inputs and (not wants_cache or _checkpointed(model)):
            return shares.checked(_run_uncached(model, inputs, partial(shares.in_slots, slots)))
        past: Any = inputs[name] if name in inputs else DynamicCache(config=model.config)
        keep = past.update

        def update(keys: Tensor, values: Tensor, layer_idx: int, *more: Any, **options: Any) -> Any:
            return keep(*shares.in_slots(slots, keys, values, layer_idx), layer_idx, *more, **options)

        past.update = update
        try:
            return shares.checked(model(**inputs | {name: past}))
        finally:
            del past.update

    def extra_repr(self) -> str:
        return f"tokens={self.count}, layers={self.layers}"


class _Shares:
    """Each layer's part of the prefix, for one forward pass. Keys and values are [rows, heads, tokens, width]."""

    def __init__(self, prefix: Prefix) -> None:
        self._parts = prefix.table().view(prefix.count, 2 * prefix.layers, prefix.heads, -1).unbind(1)
        self._unserved = set(range(prefix.layers))

    def _pairs(self, layer: int, *own: Tensor) -> list[tuple[Tensor, Tensor]]:
        parts = self._parts[2 * layer : 2 * layer + 2]
        if [part.shape[1:] for part in parts] != [each.shape[1::2] for each in own]:
            raise SettingError(f"Layer {layer} has other keys and values than the model's config says. {_INSTEAD}")
        self._unserved.discard(layer)
        return list(zip(parts, own, strict=True))

    def in_front(self, keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        pairs = self._pairs(layer, keys, values)
        keys, values = (torch.cat([part.to(own).transpose(0, 1)[None], own], dim=2) for part, own in pairs)
        return keys, values

    def in_slots(self, slots: Slots, keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        pairs = self._pairs(layer, keys, values)
        keys, values = (slots.write(part, own.transpose(1, 2)).transpose(1, 2) for part, own in pairs)
        return keys, values

    def checked(self, output: Any) -> Any:
        if self._unserved:
            raise SettingError(
                f"Layer {min(self._unserved)} did not take its prefix. With gradient checkpointing, give the model no "
                f"cache. Otherwise it is a layer that keeps no keys. {_INSTEAD}"
            )
        return output


class _Passing:
    """Stands for a cache that stays empty, so that a checkpointed block can run a second time."""

    def __init__(self, change: _Change) -> None:
        self._change, self._empty = change, DynamicCache()

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self._change(keys, values, layer_idx)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._empty, name)


def _run_uncached(model: Any, inputs: dict[str, Any], change: _Change) -> Any:
    """The prefix enters where cached keys would, so whatever a layer does to those, it does to the prefix."""
    past = _Passing(change)
    with _checkpointing_with_prefixes(model):
        output = model(**inputs | {cache_name(model): past, "use_cache": False, "return_dict": True})
    return type(output)(**{field: value for field, value in output.items() if value is not past})


def _checkpointed(model: Any) -> list[Any]:
    """The modules on which transformers' own switch acts in this pass."""
    if not torch.is_grad_enabled():
        return []
    return [each for each in model.modules() if each.training and getattr(each, "gradient_checkpointing", False)]


@contextmanager
def _switched_off(modules: list[Any]) -> Iterator[None]:
    before = [module.gradient_checkpointing for module in modules]
    for module in modules:
        module.gradient_checkpointing = False
    try:
        yield
    finally:
        for module, was in zip(modules, before, strict=True):
            module.gradient_checkpointing = was


def _run_twice(block: Any, *arguments: Any, **keywords: Any) -> Any:
    def run(*arguments: Any) -> Any:
        with _switched_off([block]):
            return type(block).forward(block, *arguments, **keywords)

    return checkpoint(partial(copy_context().run, run), *arguments, use_reentrant=False)


@contextmanager
def _checkpointing_with_prefixes(model: Any) -> Iterator[None]:
    """Takes over from transformers' own, which drops the cache and, if reentrant, frees the encoder's graph."""
    modules = _checkpointed(model)
    blocks = [each for each in modules if isinstance(each, GradientCheckpointingLayer)]
    with forwarding({block: partial(_run_twice, block) for block in blocks}), _switched_off(modules):
        yield
