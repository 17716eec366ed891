"""A weight that is spread over processes, as a DTensor: this process's part of it, and where that lies in the whole."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# Attributes of the tensors that stand in for a weight during a run.
ORIGINAL, SHARD_OF = "_curate_original", "_curate_shard_of"


class Region(NamedTuple):
    offsets: Sequence[int]
    shape: Sequence[int]

    def within(self, outer: "Region") -> tuple[slice, ...]:
        return tuple(slice(a - b, a - b + n) for a, n, b in zip(self.offsets, self.shape, outer.offsets, strict=True))


def is_spread(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements")


def local(tensor: Any) -> Tensor:
    """A view, with no gradient."""
    own: Tensor = tensor.detach()
    return own.to_local().detach() if is_spread(own) else own  # type: ignore[attr-defined]


def whole(tensor: Any) -> Tensor:
    """Every process must call it."""
    own: Tensor = tensor.detach()
    return own.full_tensor() if is_spread(own) else own  # type: ignore[attr-defined]


def original(weight: nn.Parameter) -> nn.Parameter:
    """The parameter that the model has outside the run."""
    found: nn.Parameter = vars(weight).get(ORIGINAL, weight)
    return found


def weight_of(parameter: Tensor) -> Tensor:
    """The model's weight behind one of an optimizer's parameters."""
    found: Tensor = vars(parameter).get(SHARD_OF, parameter)
    return found


def cuts(tensor: Any) -> dict[int, int]:
    """For each dimension of its mesh that cuts the tensor, the axis that is cut."""
    placements = getattr(tensor, "placements", ())
    return {place: each.dim for place, each in enumerate(placements) if hasattr(each, "dim")}


def region_of(tensor: Any) -> Region:
    offsets, shape = [0] * tensor.ndim, list(tensor.shape)
    # Tensor parallelism, the mesh's last dimension, cuts first. Each cut is as by torch.chunk.
    for place, axis in reversed(cuts(tensor).items()):
        size = -(-shape[axis] // tensor.device_mesh.size(place))
        start = min(shape[axis], size * tensor.device_mesh.get_local_rank(place))
        offsets[axis], shape[axis] = offsets[axis] + start, min(size, shape[axis] - start)
    return Region(offsets, shape)


def part_for(weight: Tensor, values: Tensor) -> Tensor:
    """Of values for the whole weight, those for this process's part."""
    return values[region_of(weight).within(Region([0] * values.ndim, values.shape))]


def assembled(wanted: Region, pieces: Iterable[tuple[Region, Tensor]]) -> Tensor:
    """From pieces that cover it."""
    result = None
    for region, values in pieces:
        if region == wanted:
            return values
        result = values.new_empty(tuple(wanted.shape)) if result is None else result
        if (shared := overlap(region, wanted)) is not None:
            result[shared.within(wanted)] = values[shared.within(region)]
    return torch.empty(tuple(wanted.shape)) if result is None else result


def overlap(one: Region, other: Region) -> Region | None:
    starts = list(map(max, one.offsets, other.offsets))
    ends = map(min, *(map(sum, zip(*each, strict=True)) for each in (one, other)))
    shape = [end - start for start, end in zip(starts, ends, strict=True)]
    return Region(starts, shape) if all(size > 0 for size in shape) else None
