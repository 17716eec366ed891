"""Packed attention as one operator in a compiled graph, which therefore never learns how a pack is divided.

The operator runs the usual eager code, and keeps that autograd graph for its own backward pass. So every kernel works
as it does without compiling, and nothing is computed twice.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from curate.errors import CurateError

# From query, key, value, scale, dropout and softcap to [1, tokens, heads, width].
Attention = Callable[[Tensor, Tensor, Tensor, float, float, float | None], Tensor]

_attentions: ContextVar[Sequence[Attention]] = ContextVar("attentions")
# By ticket. A compiled graph can save only tensors, so each entry lives as long as the tensor that holds its number.
_graphs: dict[int, tuple[GradientEdge, list[GradientEdge]]] = {}
_tickets = count()


@contextmanager
def serving(attentions: Sequence[Attention]) -> Iterator[None]:
    token = _attentions.set(attentions)
    try:
        yield
    finally:
        _attentions.reset(token)


@contextmanager
def _autograd_on() -> Iterator[None]:
    """An operator runs below autograd."""
    keys, exclusion = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with exclusion(keys.AutogradFunctionality, False), exclusion(keys.ADInplaceOrView, False), torch.enable_grad():
        yield


class _Entry(torch.autograd.Function):
    """A copy, as Inductor reuses an operator's arguments. Unlike a leaf, it is freed unless attention saves it."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, anchor: Tensor) -> Tensor:
        return part.clone()


@torch.library.custom_op("curate::attend", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def attend(
    query: Tensor, key: Tensor, value: Tensor, which: int, scale: float, dropout: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """The output of `serving`'s attention number `which`, and a ticket."""
    # Checkpointing drops the ticket, and with it all that is saved here.
    with _autograd_on(), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        anchor = torch.empty(0, requires_grad=True)
        query, key, value = (_Entry.apply(part.detach(), anchor) for part in (query, key, value))  # type: ignore[no-untyped-call]
        output = _attentions.get()[which](query, key, value, scale, dropout, softcap)
        _graphs[number := next(_tickets)] = get_gradient_edge(output), [*map(get_gradient_edge, (query, key, value))]
    ticket = torch.tensor([number], device="cpu")
    weakref.finalize(ticket.untyped_storage(), _graphs.pop, number)
    return output.detach().clone(memory_format=torch.contiguous_format), ticket


@attend.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    output = query.new_empty(1, query.shape[2], query.shape[1], value.shape[3])
    return output, torch.empty(1, dtype=torch.long, device="cpu")


@torch.library.custom_op("curate::attend_backward", mutates_args=())
def _attend_backward(upstream: Tensor, ticket: Tensor, shapes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients are [1, tokens, heads, width], which is how the kernels make them and the projections take them."""
    if (graph := _graphs.get(int(ticket))) is None:
        raise CurateError(
            "Hooks on saved tensors cannot move those of a compiled block. Use recomputing(offload=True)."
        )
    with _autograd_on():
        found = torch.autograd.grad([graph[0]], graph[1], [upstream], retain_graph=True)
    of_query, of_key, of_value = (each.transpose(1, 2) for each in found)
    # An operator's outputs must share no memory, and a kernel may make the last two as one.
    of_key, of_value = (each.clone(memory_format=torch.contiguous_format) for each in (of_key, of_value))
    return of_query.contiguous(), of_key, of_value


@_attend_backward.register_fake
def _(upstream: Tensor, ticket: Tensor, shapes: Sequence[int]) -> tuple[Tensor, ...]:
    return tuple(upstream.new_empty(1, *shapes[start : start + 3]) for start in (0, 3, 6))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.shapes = [part.shape[axis] for part in inputs[:3] for axis in (2, 1, 3)]
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, upstream: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    found = _attend_backward(upstream, *ctx.saved_tensors, ctx.shapes)
    return *(each.transpose(1, 2) for each in found), None, None, None, None


attend.register_autograd(_backward, setup_context=_remember)
