"""Frozen linear layers with low-rank additions, computed together when they share an input.

The backward pass keeps only the input (or what remakes it) and its low-rank image, and adds its products in place.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from curate_train.fused.remake import Recipe, recipe_for
from curate_train.precision.policy import compute_dtype


class Projection(NamedTuple):
    """x @ weight()ᵀ + bias + scale · x @ downᵀ @ upᵀ. The weight is asked for in each pass, and is never kept."""

    weight: Callable[[], Tensor]
    bias: Tensor | None
    down: Tensor
    up: Tensor
    scale: float


def project(x: Tensor, projections: Sequence[Projection]) -> list[Tensor]:
    flat = x.to(compute_dtype(x)).reshape(-1, x.shape[-1])
    factors = [factor for projection in projections for factor in (projection.down, projection.up)]
    with torch.autocast(x.device.type, enabled=False):
        outputs = _Project.apply(flat, recipe_for(x), projections, *factors)  # type: ignore[no-untyped-call]
    return [output.view(*x.shape[:-1], output.shape[-1]) for output in outputs]


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, recipe: Recipe, projections: Sequence[Projection], *factors: Tensor
    ) -> tuple[Tensor, ...]:
        downs = torch.cat(factors[::2]).to(x.dtype)
        ups = [(up * projection.scale).to(x.dtype) for projection, up in zip(projections, factors[1::2], strict=True)]
        images = linear(x, downs)
        outputs = []
        for projection, up, image in zip(projections, ups, images.split([up.shape[1] for up in ups], 1), strict=True):
            bias = None if projection.bias is None else projection.bias.to(x.dtype)
            outputs.append(linear(image, up, bias).addmm_(x, projection.weight().to(x.dtype).T))
        ctx.frozen = [(projection.weight, projection.scale) for projection in projections]
        ctx.remake, kept = recipe
        ctx.save_for_backward(images, downs, *ups, *kept)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        images, downs, *rest = ctx.saved_tensors
        ups, kept = rest[: len(upstreams)], rest[len(upstreams) :]
        x = ctx.remake(*kept).to(downs.dtype).reshape(len(images), downs.shape[1])
        ranks = [up.shape[1] for up in ups]
        of_images = torch.cat([upstream @ up for upstream, up in zip(upstreams, ups, strict=True)], 1)
        of_downs = (of_images.T @ x).float().split(ranks)
        of_factors = []
        for (_, scale), upstream, image, of_down in zip(
            ctx.frozen, upstreams, images.split(ranks, 1), of_downs, strict=True
        ):
            of_factors += [of_down, (image.T @ upstream).float().mul_(scale).T]
        of_x = None
        if ctx.needs_input_grad[0]:
            of_x = of_images @ downs
            for (weight, _), upstream in zip(ctx.frozen, upstreams, strict=True):
                of_x.addmm_(upstream, weight().to(x.dtype))
        return of_x, None, None, *of_factors
