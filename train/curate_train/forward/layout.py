"""Which tokens of a flat row see which: runs of tokens, each of which stands alone or continues an earlier run."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """A run's tokens see those before them in the run, and all of its parent, of that one's parent, and so on.

    So a prompt is computed once for all of its replies. Every run has at least one token.

    Every run also sees the `prefix`: so many keys and values, which come first and belong to no token of the row.
    """

    lengths: tuple[int, ...]
    parents: tuple[int | None, ...]
    prefix: int = 0

    def with_run(self, length: int) -> "Layout":
        return replace(self, lengths=(*self.lengths, length), parents=(*self.parents, None))

    def behind_run(self, length: int) -> "Layout":
        """With a first run that all the others continue."""
        parents = (0 if parent is None else parent + 1 for parent in self.parents)
        return replace(self, lengths=(length, *self.lengths), parents=(None, *parents))

    @cached_property
    def starts(self) -> tuple[int, ...]:
        """Where each run begins, and last the number of tokens."""
        return (0, *accumulate(self.lengths))

    @cached_property
    def chains(self) -> tuple[tuple[int, ...], ...]:
        """For each run, the runs that it sees, in order, ending with itself."""
        chains: list[tuple[int, ...]] = []
        for run, parent in enumerate(self.parents):
            chains.append((run,) if parent is None else (*chains[parent], run))
        return tuple(chains)

    @cached_property
    def reaches(self) -> tuple[int, ...]:
        """The keys that each run sees: the prefix, and the tokens of its chain."""
        return tuple(self.prefix + sum(self.lengths[link] for link in chain) for chain in self.chains)

    def key_spans(self, run: int) -> list[tuple[int, int]]:
        """The start and the length of each stretch of keys that a run sees, in order."""
        spans = [(self.prefix + self.starts[link], self.lengths[link]) for link in self.chains[run]]
        return [(0, self.prefix), *spans] if self.prefix else spans

    def seen_keys(self) -> Tensor:
        """Those of each run in turn."""
        starts, lengths = np.array([span for run in range(len(self.lengths)) for span in self.key_spans(run)]).T
        return torch.from_numpy(np.arange(lengths.sum()) + np.repeat(starts + lengths - lengths.cumsum(), lengths))

    def positions(self) -> Tensor:
        shifts = torch.tensor([reach - end for reach, end in zip(self.reaches, self.starts[1:], strict=True)])
        return torch.arange(self.starts[-1]) + shifts.repeat_interleave(torch.tensor(self.lengths))
