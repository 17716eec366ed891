"""Log-probabilities of chosen tokens, one tile of the vocabulary at a time, so that the logits never exist whole.

A frozen head costs two matrix products, the same as with whole logits: a row's gradient is known in the forward pass
up to one factor. A head that trains computes its tiles again in the backward pass.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

# Rows and columns of a tile. A CPU wants it in cache, and a GPU wants few launches.
CPU_TILE, GPU_TILE = (512, 1024), (4096, 16384)


class Head(NamedTuple):
    """logits = softcap · tanh(scale · (hidden @ weightᵀ + bias) / softcap), or what is inside without a softcap."""

    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None

    def logits(self, hidden: Tensor, columns: slice = slice(None)) -> Tensor:
        """In FP32 or wider, whatever the product ran in."""
        bias = None if self.bias is None else self.bias[columns].to(hidden.dtype)
        return self.shaped(linear(hidden, self.weight[columns].to(hidden.dtype), bias).to(_wide(hidden)))

    def shaped(self, products: Tensor) -> Tensor:
        logits = products if self.scale == 1 else products * self.scale
        return self.softcap * torch.tanh(logits / self.softcap) if self.softcap else logits

    def at_temperature(self, temperature: float) -> "Head":
        return self._replace(scale=self.scale / temperature, softcap=self.softcap and self.softcap / temperature)


def token_logprobs(hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
    """log softmax(head.logits(hidden))[i, targets[i]] for each row i. The products run in the dtype of `hidden`."""
    return _apply(hidden, head, targets, None)


def token_logprobs_and_entropies(hidden: Tensor, head: Head, targets: Tensor) -> tuple[Tensor, Tensor]:
    """With each row's entropy, −Σ p log p, which has no gradient."""
    entropies = hidden.new_empty(len(hidden), dtype=_wide(hidden))
    return _apply(hidden, head, targets, entropies), entropies


def _apply(hidden: Tensor, head: Head, targets: Tensor, entropies: Tensor | None) -> Tensor:
    wants_gradient = torch.is_grad_enabled() and hidden.requires_grad
    with torch.autocast(hidden.device.type, enabled=False):
        result: Tensor = _TokenLogprobs.apply(hidden, *head, targets, wants_gradient, entropies)  # type: ignore[no-untyped-call]
    return result


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _spans(size: int, step: int) -> Iterator[slice]:
    """Nearly equal spans, each a multiple of 32 but the last."""
    count = max(1, -(-size // step))
    step = max(1, min(step, -(-size // (32 * count)) * 32))
    return (slice(start, min(start + step, size)) for start in range(0, size, step))


def _tile(hidden: Tensor) -> tuple[int, int]:
    return CPU_TILE if hidden.is_cpu else GPU_TILE


def _places(targets: Tensor, columns: slice) -> tuple[Tensor, Tensor]:
    """Each target's column in the tile, and whether it really lies there."""
    place = (targets - columns.start)[:, None]
    clamped = place.clamp(0, columns.stop - columns.start - 1)
    return clamped, place == clamped


def _cap_slope(head: Head, logits: Tensor) -> Tensor | None:
    return 1 - (logits / head.softcap).square() if head.softcap else None


def _scan(
    hidden: Tensor, head: Head, targets: Tensor, with_slopes: bool, entropies: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The targets' logits, each row's log-sum-exp, and if asked the gradient of their difference for the row.

    It fills `entropies`, if given.
    """
    peak = hidden.new_full((len(hidden), 1), -torch.inf, dtype=_wide(hidden))
    picked, rest, moment = torch.zeros_like(peak), torch.zeros_like(peak), torch.zeros_like(peak)
    expected = torch.zeros_like(hidden, dtype=peak.dtype) if with_slopes else None
    for columns in _spans(len(head.weight), _tile(hidden)[1]):
        logits = head.logits(hidden, columns)
        place, inside = _places(targets, columns)
        picked = torch.where(inside, logits.gather(1, place), picked)
        cap_slope = _cap_slope(head, logits) if with_slopes else None
        higher = torch.maximum(peak, logits.amax(1, keepdim=True))
        shrink, peak = (peak - higher).exp_(), higher
        odds = (logits.sub_(peak) if entropies is None else logits - peak).exp_()
        if entropies is not None:
            moment.mul_(shrink).add_(logits.mul_(odds).sum(1, keepdim=True))
        # The target's own term is left out: near certainty it would cancel the rest in BF16.
        odds.scatter_(1, place, odds.gather(1, place).masked_fill_(inside, 0))
        rest.mul_(shrink).add_(odds.sum(1, keepdim=True))
        if expected is not None:
            odds = odds if cap_slope is None else odds.mul_(cap_slope)
            expected.mul_(shrink).add_(odds.to(hidden.dtype) @ head.weight[columns].to(hidden.dtype))
    total = rest + (picked - peak).exp()
    if entropies is not None:
        entropies.copy_((peak + total.log() - moment / total)[:, 0].clamp(min=0))
    if expected is not None:
        cap_slope = _cap_slope(head, picked)
        own = head.weight[targets].to(hidden.dtype) * (rest if cap_slope is None else rest * cap_slope)
        expected = (own - expected) * (head.scale / total)
    return picked[:, 0], (peak + total.log())[:, 0], expected


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: float,
        softcap: float | None,
        targets: Tensor,
        wants_gradient: bool,
        entropies: Tensor | None,
    ) -> Tensor:
        head = Head(weight, bias, scale, softcap)
        ctx.head_trains = any(ctx.needs_input_grad[1:3])
        with_slopes = wants_gradient and not ctx.head_trains
        picked, normalisers = hidden.new_empty((2, len(hidden)), dtype=_wide(hidden))
        slopes = torch.empty_like(hidden, dtype=picked.dtype) if with_slopes else None
        for rows in _spans(len(hidden), _tile(hidden)[0]):
            own = None if entropies is None else entropies[rows]
            picked[rows], normalisers[rows], slope = _scan(hidden[rows], head, targets[rows], with_slopes, own)
            if slopes is not None and slope is not None:
                slopes[rows] = slope
        ctx.scale, ctx.softcap = scale, softcap
        ctx.save_for_backward(*((hidden, weight, bias, targets, normalisers) if ctx.head_trains else (slopes,)))
        return torch.sub(picked, normalisers)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.head_trains:
            return ctx.saved_tensors[0] * upstream[:, None], *[None] * 7
        hidden, weight, bias, targets, normalisers = ctx.saved_tensors
        head = Head(weight, bias, ctx.scale, ctx.softcap)
        of_hidden = torch.zeros_like(hidden, dtype=normalisers.dtype)
        of_weight = torch.zeros_like(weight, dtype=normalisers.dtype) if ctx.needs_input_grad[1] else None
        of_bias = torch.zeros_like(bias, dtype=normalisers.dtype) if ctx.needs_input_grad[2] else None
        for rows in _spans(len(hidden), _tile(hidden)[0]):
            for columns in _spans(len(weight), _tile(hidden)[1]):
                logits = head.logits(hidden[rows], columns)
                cap_slope = _cap_slope(head, logits)
                place, inside = _places(targets[rows], columns)
                of_logits = logits.sub_(normalisers[rows, None]).exp_().scatter_add_(1, place, -inside.to(logits.dtype))
                of_logits *= -head.scale * upstream[rows, None]
                if cap_slope is not None:
                    of_logits *= cap_slope
                if of_bias is not None:
                    of_bias[columns] += of_logits.sum(0)
                of_logits = of_logits.to(hidden.dtype)
                of_hidden[rows] += of_logits @ weight[columns].to(hidden.dtype)
                if of_weight is not None:
                    of_weight[columns] += of_logits.T @ hidden[rows]
        return of_hidden, of_weight, of_bias, *[None] * 5
