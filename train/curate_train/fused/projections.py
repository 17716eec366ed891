"""Frozen linear layers with low-rank additions, computed together when they share an input.

The backward pass keeps only the input (or what remakes it) and its low-rank image, and adds its products in place.
The products also apply the scale, as on a GPU each further operation is a launch to wait for.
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
        downs = (torch.cat(factors[::2]) if len(projections) > 1 else factors[0]).to(x.dtype)
        ups = [up.to(x.dtype) for up in factors[1::2]]
        images = linear(x, downs)
        outputs = []
        for projection, up, image in zip(projections, ups, images.split([up.shape[1] for up in ups], 1), strict=True):
            if projection.bias is None:
                output, scale = linear(image, up), projection.scale
            else:
                output, scale = torch.addmm(projection.bias.to(x.dtype), image, up.T, alpha=projection.scale), 1
            outputs.append(output.addmm_(x, projection.weight().to(x.dtype).T, beta=scale))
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
        of_images, of_ups = torch.empty_like(images), []
        for (_, scale), upstream, up, image, of_image in zip(
            ctx.frozen, upstreams, ups, images.split(ranks, 1), of_images.split(ranks, 1), strict=True
        ):
            of_image.addmm_(upstream, up, beta=0, alpha=scale)
            of_ups.append(up.new_empty(up.shape).addmm_(upstream.T, image, beta=0, alpha=scale).float())
        of_downs = (of_images.T @ x).float().split(ranks)
        of_factors = [each for pair in zip(of_downs, of_ups, strict=True) for each in pair]
        of_x = None
        if ctx.needs_input_grad[0]:
            of_x = of_images @ downs
            for (weight, _), upstream in zip(ctx.frozen, upstreams, strict=True):
                of_x.addmm_(upstream, weight().to(x.dtype))
        return of_x, None, None, *of_factors
