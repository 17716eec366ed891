"""A checkpoint's pieces of spread weights and of their optimizer state. Any layout can be read from any other."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from curate_train.loop import ranks
from curate_train.parallel.shards import Region, assembled, is_spread, local, overlap, region_of, weight_of

Pieces = list[tuple[Region, Any]]
SHARD = "shard-"


def _weights_of(optimizer: Optimizer | None) -> list[Tensor]:
    """In the order of its state's keys."""
    return [weight_of(each) for group in (optimizer.param_groups if optimizer else ()) for each in group["params"]]


def divide(tensors: Mapping[str, Tensor], optimizer: Optimizer | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The parts that all processes have, and this one's own. Of equal pieces, the first process's is written."""
    saved, weights = optimizer and optimizer.state_dict(), _weights_of(optimizer)
    states = saved["state"] if saved else {}
    spread: dict[Any, Any] = {("model", name): (each, local(each)) for name, each in tensors.items() if is_spread(each)}
    for key in [key for key in states if is_spread(weights[key])]:
        own = {name: local(each) if isinstance(each, Tensor) else each for name, each in states[key].items()}
        spread["optimizer", key] = weights[key], own
    common = {
        "model": {name: each for name, each in tensors.items() if not is_spread(each)},
        "optimizer": saved and saved | {"state": {k: v for k, v in states.items() if ("optimizer", k) not in spread}},
    }
    if not spread:
        return common, {}
    regions = {key: region_of(weight) for key, (weight, _) in spread.items()}
    earlier = ranks.everyone(regions)[: ranks.process()]
    shard: dict[str, dict[Any, Any]] = {"model": {}, "optimizer": {}}
    for (part, key), (weight, values) in spread.items():
        region = regions[part, key]
        if all(theirs[part, key] != region for theirs in earlier):
            shard[part][key] = {**region._asdict(), "whole": list(weight.shape), "values": values}
    return common, {f"{SHARD}{ranks.process():05d}": shard}


def _saved_pieces(parts: Mapping[str, Any], part: str) -> dict[Any, list[dict[str, Any]]]:
    found: dict[Any, list[dict[str, Any]]] = {}
    for shard in (each for name, each in parts.items() if name.startswith(SHARD)):
        for key, piece in shard[part].items():
            found.setdefault(key, []).append(piece)
    return found


def _pieces(saved: list[dict[str, Any]]) -> Pieces:
    return [(Region(each["offsets"], each["shape"]), each["values"]) for each in saved]


def _entire(shape: Any, values: Any) -> Pieces:
    return [(Region([0] * len(shape), list(shape)), values)]


def saved_shapes(parts: Mapping[str, Any]) -> dict[str, Tensor]:
    """Tensors with no values, in the whole shapes."""
    cut = _saved_pieces(parts, "model")
    return dict(parts["model"]) | {
        n: own[0]["values"].new_empty(own[0]["whole"], device="meta") for n, own in cut.items()
    }


def fill_weights(parts: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    cut = _saved_pieces(parts, "model")
    for name, tensor in tensors.items():
        pieces = _pieces(cut[name]) if name in cut else _entire(tensor.shape, parts["model"][name])
        local(tensor).copy_(assembled(region_of(tensor), pieces))


def optimizer_state(parts: Mapping[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """What `load_state_dict` takes, for this process's parts of the weights."""
    saved, cut, weights = parts["optimizer"], _saved_pieces(parts, "optimizer"), _weights_of(optimizer)
    own = [each for group in optimizer.param_groups for each in group["params"]]
    states = dict(saved["state"])
    for key, weight in enumerate(weights):
        if key in cut or (key in states and is_spread(weight)):
            pieces = _pieces(cut[key]) if key in cut else _entire(weight.shape, states[key])
            states[key] = _recut(optimizer, region_of(weight), pieces)
            if is_spread(own[key]):
                states[key] = {name: _like(own[key], each) for name, each in states[key].items()}
    return {**saved, "state": states}


def _recut(optimizer: Optimizer, wanted: Region, pieces: Pieces) -> dict[str, Any]:
    if (same := next((state for region, state in pieces if region == wanted), None)) is not None:
        return dict(same)
    pieces = [(region, state) for region, state in pieces if overlap(region, wanted)] or pieces[:1]
    # Quantised state has blocks that end elsewhere in another cut, so it goes by way of FP32.
    if (unpack := getattr(optimizer, "unpack_state", None)) is not None:
        pieces = [(region, unpack(state, region.shape)) for region, state in pieces]
    (first, state), found = pieces[0], {}
    for name, value in state.items():
        is_cut = isinstance(value, Tensor) and list(value.shape) == first.shape
        found[name] = assembled(wanted, [(region, own[name]) for region, own in pieces]).clone() if is_cut else value
    return found


def _like(weight: Any, value: Any) -> Any:
    """An optimizer of DTensors has its moments as DTensors."""
    if not isinstance(value, Tensor) or value.shape != local(weight).shape or not value.is_floating_point():
        return value
    layout = {"shape": weight.shape, "stride": weight.stride()}
    return type(weight.data).from_local(value.to(weight.device), weight.device_mesh, weight.placements, **layout)
