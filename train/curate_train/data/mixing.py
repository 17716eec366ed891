"""Sources interleaved by weight, with no chance involved: every stretch of the mix has the right shares.

Each source has a clock, which a row moves on by its size over the source's weight. Rows leave in the order of their
midpoints.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np
from numpy.typing import NDArray

from curate_train.data.catalog import Refs
from curate_train.data.orders import Order

Timed = tuple[Refs, NDArray[np.float64]]


class _Clock:
    """A source's epochs end to end."""

    def __init__(self, order: Order, weight: float, tokens: bool) -> None:
        self._order, self._weight, self._tokens = order, weight, tokens
        self._before = {0: 0}  # Not a list: the loop and the prefetch thread may both extend it.

    def start_of(self, epoch: int) -> float:
        for done in range(len(self._before) - 1, epoch):
            self._before[done + 1] = self._before[done] + self._order.total(done, self._tokens)
        return self._before[epoch] / self._weight

    def epoch(self, epoch: int, used: int = 0) -> Iterator[Timed]:
        for refs in filter(len, self._order.chunks(epoch)):
            sizes = self._order.sizes(refs, self._tokens)
            ends = used + np.cumsum(sizes)
            used = int(ends[-1])
            yield refs, (ends - sizes / 2) / self._weight

    def between(self, start: float, stop: float) -> Iterator[Timed]:
        while self.start_of(len(self._before) - 1) <= start:
            self.start_of(len(self._before))
        for epoch in count(bisect_right(range(len(self._before)), start, key=self.start_of) - 1):
            if self.start_of(epoch) >= stop:
                return
            for refs, times in self.epoch(epoch, self._before[epoch]):
                low, high = np.searchsorted(times, [start, stop])
                if low < high:
                    yield refs[low:high], times[low:high]
                if high < len(refs):
                    return


class Mixed(Order):
    """`leader` is the place of the source that is through once in each epoch, if one is."""

    def __init__(
        self, orders: Sequence[Order], weights: Sequence[float], by: str, when_exhausted: str, leader: int | None
    ) -> None:
        identity = ["mix", list(weights), by, when_exhausted, *(order.identity for order in orders)]
        super().__init__(orders[0].catalog, identity if leader is None else [*identity, leader])
        self.orders = orders
        self._clocks = [_Clock(order, weight, by == "tokens") for order, weight in zip(orders, weights, strict=True)]
        self._policy = when_exhausted
        self._pacing = self._clocks if leader is None else [self._clocks[leader]]

    def chunks(self, epoch: int) -> Iterator[Refs]:
        if self._policy == "drain":
            return _merged([clock.epoch(epoch) for clock in self._clocks])
        # The clocks run on across epochs, so no row comes again before the rest of its source has come.
        pick = min if self._policy == "stop" else max
        start, stop = (pick(clock.start_of(number) for clock in self._pacing) for number in (epoch, epoch + 1))
        return _merged([clock.between(start, stop) for clock in self._clocks])


def _merged(streams: list[Iterator[Timed]]) -> Iterator[Refs]:
    heads = [next(stream, None) for stream in streams]
    while live := [(place, head) for place, head in enumerate(heads) if head is not None]:
        known = min(times[-1] for _, (_, times) in live)  # Nothing that is still to come lies before this.
        ready = []
        for place, (refs, times) in live:
            cut = np.searchsorted(times, known, "right")
            ready.append((refs[:cut], times[:cut]))
            heads[place] = (refs[cut:], times[cut:]) if cut < len(refs) else next(streams[place], None)
        refs, times = map(np.concatenate, zip(*ready, strict=True))
        yield refs[np.argsort(times, kind="stable")]
