"""Sequences that begin alike, as a tree: a system prompt or a prompt with many replies is computed once."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from curate_train.forward.layout import Layout

# A shorter start would save less than its extra call to attention costs.
MIN_SHARED = 8


class Tree(NamedTuple):
    """`places` says, for each token of the sequences, which of `input_ids` stands for it."""

    input_ids: Tensor
    layout: Layout
    places: Tensor


def share_starts(input_ids: Tensor, lengths: Sequence[int]) -> Tree:
    ids = input_ids.cpu().numpy()
    places = np.empty(len(ids), np.int64)
    runs: list[slice] = []
    parents: list[int | None] = []
    count = 0
    rests = [(end - length, end) for length, end in zip(lengths, accumulate(lengths), strict=True)]
    pending: list[tuple[int | None, list[tuple[int, int]]]] = [(None, rests)]
    while pending:
        parent, rests = pending.pop()
        groups = defaultdict(list)
        for start, end in rests:
            if start < end:
                groups[ids[start : start + MIN_SHARED].tobytes() if end - start >= MIN_SHARED else start].append(
                    (start, end)
                )
        for group in groups.values():
            first, length = group[0][0], min(end - start for start, end in group)
            for start, _ in group[1:]:
                differs = ids[first : first + length] != ids[start : start + length]
                length = int(differs.argmax()) if differs.any() else length
            for start, _ in group:
                places[start : start + length] = np.arange(count, count + length)
            pending.append((len(runs), [(start + length, end) for start, end in group]))
            runs.append(slice(first, first + length))
            parents.append(parent)
            count += length
    layout = Layout(tuple(run.stop - run.start for run in runs), tuple(parents))
    return Tree(torch.from_numpy(np.concatenate([ids[run] for run in runs])), layout, torch.from_numpy(places))
