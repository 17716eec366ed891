"""Any loss of whole rows of logits, a block of rows at a time, so that tokens × vocabulary never exists.

The gradients of the sum are found in the forward pass, so no product with the head is made twice.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from curate_train.losses.logprobs import Head

# The logits of a block, and of the part of it that is worked on at once: a CPU wants that in its cache.
_CPU_LOGITS, _GPU_LOGITS = (3 << 22, 1 << 18), (1 << 26, 1 << 26)
_WEIGHT_ROWS = 2048
# For a block's rows: what the loss needs beside their logits, each with a row for each of them.
Beside = Callable[[slice], Sequence[Tensor]]
# From logits and those, to [rows, parts]. The first part is the loss, and the others are only reported.
Terms = Callable[..., Tensor]


def blocks_of(hidden: Tensor, vocabulary: int) -> list[slice]:
    size = max(1, (_CPU_LOGITS if hidden.is_cpu else _GPU_LOGITS)[0] // vocabulary // 32) * 32
    return [slice(start, min(start + size, len(hidden))) for start in range(0, len(hidden), size)]


def filled(hidden: Tensor) -> Tensor:
    """On a CPU each new shape of a BF16 product compiles code that is then kept."""
    return pad(hidden, (0, 0, 0, -len(hidden) % 32)) if hidden.is_cpu else hidden


def sum_over_logits(hidden: Tensor, head: Head, beside: Beside, terms: Terms) -> tuple[Tensor, Tensor]:
    """The summed loss, and all the rows' terms with no gradient. The products run in the dtype of `hidden`."""
    inputs = (hidden, head.weight, head.bias)
    wanted = [torch.is_grad_enabled() and each is not None and each.requires_grad for each in inputs]
    gradients = [
        torch.zeros_like(each, dtype=torch.promote_types(each.dtype, torch.float32))
        if want and each is not None
        else None
        for each, want in zip(inputs, wanted, strict=True)
    ]
    of_hidden, of_weight, of_bias = gradients
    found = []
    with torch.no_grad():
        weight, bias = head.weight.to(hidden.dtype), None if head.bias is None else head.bias.to(hidden.dtype)
        for block in blocks_of(hidden, len(weight)):
            others, rows, count = beside(block), filled(hidden[block]), block.stop - block.start
            with torch.autocast(hidden.device.type, enabled=False):
                products = linear(rows, weight, bias)
                found += _into_slopes(products[:count], head, others, terms, any(wanted))
                products[count:] = 0
                if of_hidden is not None:
                    of_hidden[block] = (products @ weight)[:count]
                if of_bias is not None:
                    of_bias += products.sum(0, dtype=of_bias.dtype)
                if of_weight is not None:
                    step = _WEIGHT_ROWS if hidden.is_cpu else len(weight)
                    for total, columns in zip(of_weight.split(step), products.split(step, 1), strict=True):
                        total += columns.T @ rows
            del others, products
    parts = torch.cat(found)
    return _WithGradients.apply(parts[:, 0].sum(), gradients, *inputs), parts  # type: ignore[no-untyped-call]


def _into_slopes(products: Tensor, head: Head, others: Sequence[Tensor], terms: Terms, trains: bool) -> list[Tensor]:
    """The rows' terms. If anything trains, each product is overwritten with the loss's slope there."""
    size = max(1, (_CPU_LOGITS if products.is_cpu else _GPU_LOGITS)[1] // products.shape[1])
    found = []
    for part, *theirs in zip(*(each.split(size) for each in (products, *others)), strict=True):
        with torch.set_grad_enabled(trains):
            wide = part.detach().to(torch.promote_types(part.dtype, torch.float32)).requires_grad_(trains)
            own = terms(head.shaped(wide), *theirs)
            slopes = torch.autograd.grad(own[:, 0].sum(), wide) if trains and own.requires_grad else None
        if trains:
            part.zero_() if slopes is None else part.copy_(slopes[0])
        found.append(own.detach())
    return found


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: Tensor, gradients: Sequence[Tensor | None], *inputs: Tensor | None) -> Tensor:
        ctx.save_for_backward(*gradients)
        return total.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # In place, as a head's gradient is large. Autograd refuses a second backward pass, which would scale it again.
        return None, None, *(None if each is None else each.mul_(upstream) for each in ctx.saved_tensors)
