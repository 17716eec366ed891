"""The FlashAttention that torch ships, over many sequences at once. Tensors are [tokens, heads, width]."""

from typing import Any

import torch
from torch import Tensor


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    most_queries: int,
    most_keys: int,
    scale: float,
    window: int | None,
) -> Tensor:
    """The operator behind `varlen_attn`, which in torch 2.11 would need a copy of the keys for each query head."""
    sides = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    output: Tensor = torch.ops.aten._flash_attention_forward(
        query, key, value, query_starts, key_starts, most_queries, most_keys, 0.0, True, False, scale=scale, **sides
    )[0]
    return output


def repeated(key: Tensor, value: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
    """`key[tokens]` and `value[tokens]`."""
    return tuple(_Repeat.apply(key, value, tokens))  # type: ignore[no-untyped-call]


class _Repeat(torch.autograd.Function):
    """Autograd would sort the indices in every layer, or with index_select add up a shared token's gradient in BF16."""

    @staticmethod
    def forward(ctx: Any, key: Tensor, value: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        ctx.tokens, ctx.count = tokens, len(key)
        return key.index_select(0, tokens), value.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        both = torch.stack(upstreams)
        sums = both.new_zeros((2, ctx.count, *both.shape[2:]), dtype=torch.float32)
        return *sums.index_add_(1, ctx.tokens, both.float()).to(both.dtype), None
