"""The layer and attention kernels in plain NumPy. Their backward passes are checked against autograd."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def rms_norm(x: Any, weight: Any, epsilon: float) -> Any:
    return weight * x / np.sqrt(np.mean(x * x, -1, keepdims=True) + epsilon)


def swiglu(gate: Any, up: Any) -> Any:
    return gate * up * (1 + np.tanh(gate / 2)) / 2


def rotate(x: Any, cos: Any, sin: Any) -> Any:
    first, second = np.split(x, 2, -1)
    return x * cos + np.concatenate([-second, first], -1) * sin


def visible(lengths: Sequence[int], parents: Sequence[int | None], window: int | None) -> Any:
    """[queries, keys]"""
    seen: list[list[int]] = []
    mask, token = np.zeros((sum(lengths),) * 2, bool), 0
    for length, parent in zip(lengths, parents, strict=True):
        seen.append([] if parent is None else list(seen[parent]))
        for _ in range(length):
            seen[-1].append(token)
            mask[token, seen[-1][-(window or token + 1) :]] = True
            token += 1
    return mask


def attend(query: Any, key: Any, value: Any, mask: Any, scale: float) -> Any:
    key, value = (np.repeat(part, query.shape[1] // part.shape[1], 1) for part in (key, value))
    scores = np.where(mask, np.einsum("qhd,khd->hqk", query, key) * scale, -np.inf)
    odds = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", odds / odds.sum(-1, keepdims=True), value)
