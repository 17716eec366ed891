"""Decoding by replaying one recorded step, as on a GPU the launches of a step take far longer than its work.

A recording needs fixed shapes. So it serves for a stretch of tokens, in which stopped rows stay and the cache has room
to spare. Each stretch starts with a plain step, which drops those rows, and which the recording must reproduce.
"""

from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from curate_train.models.parts import agree
from curate_train.rollouts import recording
from curate_train.rollouts.decoder import Decoder

STRETCH = 256
# A recording costs about four plain steps.
FEWEST_STEPS = 8
# Theirs keep nothing from one step to the next.
_RECORDABLE_HOOKS = ("transformers.", "curate_train.adapters.", "curate_train.transfer.", "curate_train.vision.")


class CannotReplay(Exception):
    """The decoder is spoilt, and the batch must start again without recordings."""


def suits(decoder: Decoder, steps: int) -> bool:
    """Every layer must see all tokens, and all work must be launches on one device: a hook would not run again."""
    device, width = decoder.mask.device, decoder.mask.shape[1]
    if not recording.can_record(device) or type(decoder.cache) is not DynamicCache:
        return False
    layers: list[Any] = decoder.cache.layers
    windows = [layer.sliding_window for layer in layers if type(layer) is DynamicSlidingWindowLayer]
    windows += _windows_outside_the_cache(decoder.model)
    return (
        all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
        and all(layer.get_seq_length() == width for layer in layers)
        and all(width + steps < window for window in windows)
        and all(type(each.data) is Tensor and each.device == device for each in decoder.model.parameters())
        and not any(map(_is_hooked, decoder.model.modules()))
    )


def _windows_outside_the_cache(model: nn.Module) -> set[int]:
    """GPT-Neo counts its window back from the cache's end. In 16 bits, the error can pass for rounding."""
    configs: list[Any] = [getattr(module, "config", None) for module in model.modules()]
    return {config.window_size for config in configs if getattr(config, "model_type", None) == "gpt_neo"}


def _is_hooked(module: nn.Module) -> bool:
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(not (getattr(hook, "__module__", None) or "").startswith(_RECORDABLE_HOOKS) for hook in hooks)


class ReplayingDecoder:
    """It advances like the decoder that it takes over, `steps` times at most."""

    def __init__(self, decoder: Decoder, steps: int) -> None:
        self._decoder, self._steps = decoder, steps
        self._stretch: _Stretch | None = None

    def advance(self, tokens: Tensor, rows: Tensor | None) -> Tensor:
        self._steps -= 1
        if self._stretch is not None:
            if rows is not None:
                self._stretch.live = self._stretch.live[rows]
            if self._stretch.room:
                return self._stretch.advance(tokens)
            rows, self._stretch = self._stretch.end(), None
        logits = self._decoder.advance(tokens, rows)
        if self._steps >= FEWEST_STEPS:
            try:
                self._stretch = _Stretch(self._decoder, tokens, min(self._steps, STRETCH))
            except Exception as error:
                raise CannotReplay(str(error).strip().partition("\n")[0]) from error
        return logits


class _Stretch:
    """It starts on the token that the decoder has just taken, and writes that one's keys again."""

    def __init__(self, decoder: Decoder, tokens: Tensor, room: int) -> None:
        self._decoder, self.room = decoder, room
        self.live = torch.arange(len(tokens), device=tokens.device)
        self._ids, self._positions = tokens[:, None].clone(), decoder.mask.sum(1, keepdim=True) - 1
        self._place = tokens.new_tensor([decoder.mask.shape[1] - 1])
        layers = decoder.cache.layers
        for number in range(len(layers)):
            layers[number] = _FixedLayer(layers[number], room, self._place)
        # transformers takes a mask of four dimensions as it is, and adds it to the scores.
        hidden, dtype = pad(decoder.mask, (0, room))[:, None, None] == 0, decoder.logits.dtype
        self._mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)
        self._replay = recording.record(partial(decoder.call, self._ids, self._mask, self._positions), tokens.device)
        if not agree(self._replay(), decoder.logits):
            raise CannotReplay("its logits differ with a cache of fixed size")

    def advance(self, tokens: Tensor) -> Tensor:
        self.room -= 1
        self._ids[self.live, 0] = tokens
        self._positions += 1
        self._place += 1
        self._mask.index_fill_(3, self._place, 0)
        return self._replay()[self.live]

    def end(self) -> Tensor:
        """Hands the full cache back, and gives the rows that are live."""
        self._decoder.mask = (self._mask[:, 0, 0] == 0).long()
        layers = self._decoder.cache.layers
        for number, full in enumerate(layers):
            layers[number] = DynamicLayer()
            layers[number].update(full.keys, full.values)
        return self.live


class _FixedLayer(DynamicLayer):
    keys: Tensor
    values: Tensor

    def __init__(self, layer: Any, room: int, place: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.keys, self.values = (pad(part, (0, 0, 0, room)) for part in (layer.keys, layer.values))
        self.is_initialized, self._place = True, place

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.keys.index_copy_(2, self._place, key_states.to(self.keys.dtype))
        self.values.index_copy_(2, self._place, value_states.to(self.values.dtype))
        return self.keys, self.values

    def get_seq_length(self) -> NoReturn:
        """A recording would keep the first answer for ever."""
        raise CannotReplay("it counts the tokens in its cache")
