"""Which tokens of a flat row see which: runs of tokens, each of which stands alone or continues an earlier run."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """A run's tokens see those before them in the run, and all of its parent, of that one's parent, and so on.

    So a prompt is computed once for all of its replies. Every run has at least one token.
    """

    lengths: tuple[int, ...]
    parents: tuple[int | None, ...]

    def with_run(self, length: int) -> "Layout":
        return Layout((*self.lengths, length), (*self.parents, None))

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
        """The tokens in each run's chain."""
        return tuple(sum(self.lengths[link] for link in chain) for chain in self.chains)

    def chain_tokens(self, run: int) -> Tensor:
        return torch.cat([torch.arange(self.starts[link], self.starts[link + 1]) for link in self.chains[run]])

    def positions(self) -> Tensor:
        shifts = torch.tensor([reach - end for reach, end in zip(self.reaches, self.starts[1:], strict=True)])
        return torch.arange(self.starts[-1]) + shifts.repeat_interleave(torch.tensor(self.lengths))
