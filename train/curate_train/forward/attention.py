"""Attention within each sequence of a flat row, as an attention implementation of transformers.

The layout reaches each layer in the place of the mask, so it survives models that drop keyword arguments, and
recomputation. Any other call to the model, such as `generate`, gets transformers' own attention.
"""

import sys
from collections.abc import Callable, Collection, Container, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from curate_train.forward.layout import Layout
from curate_train.fused import flash
from curate_train.fused.runs import Schedule, attend_runs
from curate_train.fused.threads import suits_kernels

# What the model used before gives the name, so that other calls can go there.
IMPLEMENTATIONS = {"sdpa": "curate_sdpa", "eager": "curate_eager"}
_UNSUPPORTED = ("s_aux", "position_bias", "head_mask", "alibi")
_current: ContextVar["Visit | None"] = ContextVar("visit", default=None)


class CannotIsolate(Exception):
    """The model's attention does something that is not reproduced here."""


class Glance(NamedTuple):
    """What a layer's attention maps follow from. `query` and `key` are [tokens, heads, width]."""

    query: Tensor
    key: Tensor
    scale: float
    softcap: float | None
    window: int | None


@dataclass
class Visit:
    """One forward pass over a layout."""

    layout: Layout
    layers: set[nn.Module] = field(default_factory=set)
    watched: Container[int] = ()
    glances: dict[int, Glance] = field(default_factory=dict)
    # It stays on, so that a compiled block runs the same graph again in the backward pass.
    was_watched: bool = False


@contextmanager
def watching(layers: Collection[int]) -> Iterator[dict[int, Glance]]:
    """Within a visit: the glances of these layers, counted from 1, as they run."""
    visit = _current.get() or Visit(Layout((), ()))
    visit.watched, visit.was_watched = layers, bool(layers)
    try:
        yield visit.glances
    finally:
        # A layer that runs again in the backward pass records nothing.
        visit.watched, visit.glances = (), {}


def is_visiting() -> bool:
    return _current.get() is not None


@contextmanager
def visiting(layout: Layout) -> Iterator[Visit]:
    visit = Visit(layout)
    token = _current.set(visit)
    try:
        yield visit
    finally:
        _current.reset(token)


@dataclass
class Sight:
    """What the layers of one kind may see."""

    visit: Visit
    window: int | None
    device: torch.device
    _schedules: dict[int, Schedule] = field(default_factory=dict)

    def schedule(self, group: int) -> Schedule:
        if group not in self._schedules:
            self._schedules[group] = Schedule.of(self.visit.layout, group, self.window)
        return self._schedules[group]

    @cached_property
    def masks(self) -> list[Tensor | None]:
        """For each run, or None where plain causal attention is right."""
        layout = self.visit.layout
        return [
            None if length == reach and reach <= (self.window or reach) else self.mask(length, reach)
            for length, reach in zip(layout.lengths, layout.reaches, strict=True)
        ]

    def mask(self, length: int, reach: int) -> Tensor:
        visible = torch.ones(length, reach, dtype=torch.bool, device=self.device).tril(reach - length)
        return visible.triu(reach - length - self.window + 1) if self.window else visible

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Where each run's queries and keys start, and the tokens that the keys are if runs share any."""
        layout = self.visit.layout
        queries, keys = (
            torch.tensor(starts, dtype=torch.int32, device=self.device)
            for starts in (layout.starts, (0, *accumulate(layout.reaches)))
        )
        if layout.reaches == layout.lengths:
            return queries, keys, None
        return queries, keys, layout.seen_keys().to(self.device)


class Unseen:
    """Stands for a sight in a compiled block. `attend` is an operator, which finds the sight by its number."""

    def __init__(self, attend: Callable[..., Any], number: int, is_watched: bool) -> None:
        self.attend, self.number = attend, number
        self.glimpses: list[tuple[Tensor, Tensor, float, float | None]] | None = [] if is_watched else None


def _mask_or_sight(own: str, **arguments: Any) -> Any:
    if (visit := _current.get()) is None:
        return AttentionMaskInterface()[own](**arguments)
    if getattr(arguments.get("config"), "attention_chunk_size", None):
        raise CannotIsolate("it attends in chunks")
    return Sight(visit, arguments.get("local_size"), arguments["device"])


def _attend(own: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, sight: Any, **options: Any) -> Any:
    if not isinstance(sight, (Sight, Unseen)):
        if _current.get() is not None:
            raise CannotIsolate("it builds its own attention mask")
        eager: Any = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        return (eager if own == "eager" else AttentionInterface()[own])(module, query, key, value, sight, **options)
    if used := [name for name in _UNSUPPORTED if name in options and options[name] is not None]:
        raise CannotIsolate(f"its attention takes {used[0]}")
    if torch.is_autocast_enabled(device := query.device.type):
        query, key, value = (part.to(torch.get_autocast_dtype(device)) for part in (query, key, value))
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    dropout, softcap = options.get("dropout") or 0.0, options.get("softcap")
    if isinstance(sight, Unseen):
        if sight.glimpses is not None:
            sight.glimpses.append((query, key, scale, softcap))
        return sight.attend(query, key, value, sight.number, scale, dropout, softcap)[0], None
    sight.visit.layers.add(module)
    note_glance(sight, query, key, scale, softcap)
    return attend_within(sight, query, key, value, scale, dropout, softcap), None


def note_glance(sight: Sight, query: Tensor, key: Tensor, scale: float, softcap: float | None) -> None:
    if (depth := len(sight.visit.layers)) in sight.visit.watched:
        own_keys = key[0, :, sight.visit.layout.prefix :].transpose(0, 1)
        sight.visit.glances[depth] = Glance(query[0].transpose(0, 1), own_keys, scale, softcap, sight.window)


def attend_within(
    sight: Sight, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float, softcap: float | None
) -> Tensor:
    """From [1, heads, tokens, width] to [1, tokens, heads, width]."""
    layout = sight.visit.layout
    if query.shape[:3:2] != (1, layout.starts[-1]) or key.shape[2] != layout.prefix + layout.starts[-1]:
        raise CannotIsolate("it has tokens of its own")
    if not dropout and not softcap and _suits_flash(query, value):
        return _flash(query, key, value, sight, scale)
    if not dropout and not softcap and suits_kernels(0, query, key, value) and value.shape[-1] <= query.shape[-1]:
        q, k, v = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
        return attend_runs(q, k, v, sight.schedule(q.shape[1] // k.shape[1]), scale)[None]
    return _run_by_run(query, key, value, sight, scale, dropout, softcap)


def _run_by_run(
    query: Tensor, key: Tensor, value: Tensor, sight: Sight, scale: float, dropout: float, softcap: float | None
) -> Tensor:
    layout = sight.visit.layout
    keys, values = (part.split([layout.prefix, *layout.lengths], dim=2) for part in (key, value))
    outputs = []
    for q, chain, mask in zip(query.split(list(layout.lengths), dim=2), layout.chains, sight.masks, strict=True):
        seen = [0] * bool(layout.prefix) + [link + 1 for link in chain]
        k, v = (
            runs[seen[0]] if len(seen) == 1 else torch.cat([runs[at] for at in seen], dim=2) for runs in (keys, values)
        )
        if softcap:
            k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for part in (k, v))
            scores = softcap * torch.tanh((q @ k.mT).float() * (scale / softcap))
            scores = scores.masked_fill(~sight.mask(q.shape[2], k.shape[2]), -torch.inf)
            output = nn.functional.dropout(scores.softmax(-1), dropout).to(v.dtype) @ v
        else:
            output = scaled_dot_product_attention(
                q, k, v, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
            )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1)


def _suits_flash(query: Tensor, value: Tensor) -> bool:
    width = query.shape[-1]
    fits = query.is_cuda and query.element_size() == 2 and width == value.shape[-1] and width % 8 == 0 and width <= 256
    return fits and torch.cuda.get_device_capability(query.device) >= (8, 0)


def _flash(query: Tensor, key: Tensor, value: Tensor, sight: Sight, scale: float) -> Tensor:
    """One launch for all runs. Its causal mask is aligned at the last key, which is what a run with a parent needs."""
    layout = sight.visit.layout
    query_starts, key_starts, shared = sight.bounds
    q, k, v = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    if shared is not None:
        k, v = flash.repeated(k, v, shared)
    longest = max(layout.lengths), max(layout.reaches)
    return flash.attend(q, k, v, query_starts, key_starts, *longest, scale, sight.window)[None]


@cache
def register() -> None:
    for own, name in IMPLEMENTATIONS.items():
        AttentionInterface.register(name, lambda *parts, own=own, **options: _attend(own, *parts, **options))
        AttentionMaskInterface.register(name, lambda own=own, **arguments: _mask_or_sight(own, **arguments))
