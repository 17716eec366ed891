"""Adapters chosen for one call, row by row, without changing the model.

The call holds its adapters itself, in a context variable. Other threads cannot see them, or take them away.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn, cast

import torch
from torch import Tensor, nn

from curate.errors import SettingError
from curate_train.adapters.tiles import Factors, Stack, Tiles, deal

if TYPE_CHECKING:
    from curate_train.adapters.layer import AdaptedLayer, Adapter

# While set, it gives each adapted layer's output.
route: ContextVar[Callable[..., Any] | None] = ContextVar("route", default=None)

# What one adapter has on each layer, by path.
Parts = Mapping[str, "Adapter | Factors"]

# A shape cannot tell these apart from rows: an expert may be sent as many tokens, and there may be as many images.
_NOT_BY_ROW = re.compile(r"(^|\.)(experts|vision\w*|visual|audio\w*|image\w*|multi_modal\w*)(\.|$)")
_TIME_FIRST = {"fsmt", "led", "longformer", "xlnet"}


@contextmanager
def following(chosen: Callable[..., Any]) -> Iterator[None]:
    token = route.set(chosen)
    try:
        yield
    finally:
        route.reset(token)


class Route:
    """Row i of a batch goes through `adapters[owners[i]]`.

    A layer may see each row as several neighbours: its beams, or its tokens laid end to end. With `repeated`, the
    layers run many times on weights that do not change, so their stacked factors are kept.
    """

    def __init__(
        self,
        model: nn.Module,
        paths: Mapping["AdaptedLayer", str],
        adapters: Sequence[Parts],
        owners: Sequence[int],
        repeated: bool,
    ) -> None:
        self._model, self._paths, self._adapters, self._repeated = model, paths, adapters, repeated
        self._owners = owners if len(set(owners)) > 1 else owners[:1]
        self._present = dict.fromkeys(owners)
        self._parts: dict[AdaptedLayer, dict[int, Adapter | Factors]] = {}
        self._stacks: dict[AdaptedLayer, tuple[torch.Size, Stack]] = {}
        self._tiles: dict[tuple[int, torch.device], Tiles] = {}
        self._subsets: dict[tuple[int, ...], Route] = {}

    def __call__(self, layer: "AdaptedLayer", x: Tensor) -> Tensor:
        base: Callable[[Tensor], Tensor] = layer.base_layer
        if layer not in self._paths:
            # Another model, such as an assistant or one in a logits processor, keeps its own adapter.
            return base(x) if layer.adapter is None else cast(Tensor, layer.adapter(base, x))
        if (kept := self._stacks.get(layer)) is not None and kept[0] == x.shape:
            return kept[1].added(x, base(x))
        parts = self._parts_on(layer)
        if not parts or not x.numel():
            return base(x)
        self._check_shape(layer, x)
        whole = {owner: part for owner, part in parts.items() if not isinstance(part, Factors)}
        if not whole:
            return self._low_rank(layer, x, parts)
        if len(self._owners) == 1:
            return cast(Tensor, whole[self._owners[0]](base, x))
        return self._in_groups(layer, x, whole)

    def _parts_on(self, layer: "AdaptedLayer") -> dict[int, "Adapter | Factors"]:
        if (parts := self._parts.get(layer)) is None:
            path = self._paths[layer]
            found = ((owner, self._adapters[owner].get(path)) for owner in self._present)
            parts = {owner: simplest(part, layer.base_layer) for owner, part in found if part is not None}
            if parts and len(self._owners) > 1:
                self._check_place(path)
            self._parts[layer] = parts
        return parts

    def _low_rank(self, layer: "AdaptedLayer", x: Tensor, parts: Mapping[int, Any]) -> Tensor:
        y, tokens = layer.base_layer(x), x.numel() // x.shape[-1] // len(self._owners)
        if (tiles := self._tiles.get((tokens, y.device))) is None:
            tiles = self._tiles[tokens, y.device] = deal(self._owners, tokens, y.device)
        stack = Stack(tiles, [parts.get(owner) for owner in tiles.owners], y)
        if self._repeated and len(tiles.owners) <= 2 * len(self._present):
            self._stacks[layer] = x.shape, stack
        return stack.added(x, y)

    def _in_groups(self, layer: "AdaptedLayer", x: Tensor, whole: Mapping[int, Any]) -> Tensor:
        """An adapter that is more than a low-rank term runs on its own rows. All other rows run together."""
        groups = defaultdict(list)
        for row, owner in enumerate(self._owners):
            groups[owner if owner in whole else None].append(row)
        by_row, outputs = x.unflatten(0, (len(self._owners), -1)), []
        for rows in groups.values():
            # The base may be a block with adapted layers of its own, and they too see these rows only.
            with following(subset := self._subset(tuple(rows))):
                outputs.append(subset(layer, by_row[rows].flatten(0, 1)).unflatten(0, (len(rows), -1)))
        order = torch.tensor([row for rows in groups.values() for row in rows])
        return torch.cat(outputs)[order.argsort()].flatten(0, 1)

    def _subset(self, rows: tuple[int, ...]) -> "Route":
        if rows not in self._subsets:
            owners = [self._owners[row] for row in rows]
            self._subsets[rows] = Route(self._model, self._paths, self._adapters, owners, self._repeated)
        return self._subsets[rows]

    def _check_shape(self, layer: "AdaptedLayer", x: Tensor) -> None:
        count = len(self._owners)
        may_be_many = x.ndim == 2 or self._repeated
        if count > 1 and (x.ndim < 2 or len(x) % count or (len(x) != count and not may_be_many)):
            _refuse(self._paths[layer], f"its input has the shape {list(x.shape)}, and the batch has {count} rows")

    def _check_place(self, path: str) -> None:
        if _NOT_BY_ROW.search(path):
            _refuse(path, "it sees chosen tokens, images or sounds, and not the rows of the batch")
        attention = getattr(self._model.get_submodule(path.rpartition(".")[0]), "self_attn", None)
        kind = getattr(getattr(self._model, "config", None), "model_type", None)
        if kind in _TIME_FIRST or getattr(attention, "batch_first", True) is False:
            _refuse(path, "the model puts time before the batch")


def simplest(part: "Adapter | Factors", base: nn.Module) -> "Adapter | Factors":
    """The adapter's factors, if at present it only adds a low-rank term to `base`.

    Not those of VeRA and LoHa: they are many times the adapter's size, and all other rows would be padded to them.
    """
    if isinstance(part, Factors) or not hasattr(part, "lora_A") or (projection := part._projection(base)) is None:
        return part
    return Factors(projection.down, projection.up, projection.scale)


def _refuse(path: str, why: str) -> NoReturn:
    raise SettingError(f"Rows cannot have different adapters on {path}: {why}. Give each adapter a batch of its own.")
