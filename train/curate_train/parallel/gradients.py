"""Summing gradients over the ranks, and their norm, when some weights are whole and others are spread."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from curate_train.loop import ranks
from curate_train.parallel.shards import cuts, is_spread

# Marks a whole weight of which each of a rank's processes has only a part of the gradient.
PARTIAL = "_curate_partial"


def sum_over_ranks(weights: Sequence[Any], sums: Sequence[Tensor], mesh: Any) -> None:
    """`sums` are this process's parts. FSDP has summed what it shards.

    A rank's processes have equal gradients for what they do not cut. Those are averaged, or rounding would part them.
    """
    size = ranks.processes() // ranks.world_size()
    by_group: dict[str | None, list[Tensor]] = defaultdict(list)
    for weight, total in zip(weights, sums, strict=True):
        names = set(mesh.mesh_dim_names) if mesh is not None else set() if is_spread(weight) else {"data", "tensor"}
        if mesh is not None:
            names -= {weight.device_mesh.mesh_dim_names[place] for place in cuts(weight)}
        if "tensor" in names and size > 1 and PARTIAL not in vars(weight):
            total.div_(size)
        if len(names) == 2:
            by_group[None].append(total)
        elif names and mesh[name := names.pop()].size() > 1:
            by_group[name].append(total)
    for key, own in by_group.items():
        ranks.sum_in_place(own, key and mesh[key].get_group())


def total_norm(weights: Sequence[Any], sums: Sequence[Tensor]) -> float:
    if not any(map(is_spread, weights)):
        return float(nn.utils.get_total_norm(sums, foreach=True))
    parts = [math.prod(weight.device_mesh.size(place) for place in cuts(weight)) for weight in weights]
    squares = torch.stack(torch._foreach_norm(list(sums))).double().square()
    # Each number is held by processes / parts of them.
    total = (squares * squares.new_tensor(parts)).sum()[None] / ranks.processes()
    ranks.sum_in_place([total])
    return math.sqrt(float(total))
