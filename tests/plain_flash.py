"""What FlashAttention documents: the causal mask and the window are aligned at each sequence's last key."""

from itertools import pairwise

import torch


def plain_flash(query, key, value, query_starts, key_starts, most_queries, most_keys, scale, window):
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert (most_queries, most_keys) == (query_starts.diff().max(), key_starts.diff().max())
    assert (len(query), len(key)) == (query_starts[-1], key_starts[-1])
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    outputs = []
    for (a, b), (c, d) in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        behind = torch.arange(a - b, 0)[:, None] - torch.arange(c - d, 0)
        scores = torch.einsum("qhd,khd->hqk", query[a:b], key[c:d]) * scale
        odds = scores.masked_fill((behind < 0) | (behind >= (window or torch.inf)), -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", odds, value[c:d]))
    return torch.cat(outputs)
