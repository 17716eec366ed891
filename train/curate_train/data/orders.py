"""Orders of rows. Each is a pure function of its settings and the epoch, and reads no row.

So a position is two numbers, and resuming replays only references.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from curate_train.data.catalog import Catalog, Refs, Shelf, groups
from curate_train.data.measures import TOKENS, WIDTH

CHUNK = 1 << 16
# Stands in for a row, to keep the batches after a short one aligned.
HOLE = -1


class Order(ABC):
    def __init__(self, catalog: Catalog, identity: Sequence[object]) -> None:
        """`identity` is JSON for all that decides the order."""
        self.catalog, self.identity = catalog, identity
        self.shelves_so_far = len(catalog.shelves)  # Its own sources, and those that were opened before it.
        self._totals: dict[tuple[int, bool], int] = {}

    @abstractmethod
    def chunks(self, epoch: int) -> Iterator[Refs]:
        """The epoch's references. How they are cut into chunks means nothing."""

    def total(self, epoch: int, tokens: bool = False) -> int:
        """The epoch's references, or their tokens."""
        if (epoch, tokens) not in self._totals:
            self._totals[epoch, tokens] = sum(int(self.sizes(refs, tokens).sum()) for refs in self.chunks(epoch))
        return self._totals[epoch, tokens]

    def sizes(self, refs: Refs, tokens: bool) -> Refs:
        """At least 1 each, so that every row moves a mix on."""
        return self.catalog.values(TOKENS, refs).astype(np.int64).clip(1) if tokens else np.ones(len(refs), np.int64)


class Stored(Order):
    """Each row of one split once: shuffled, or with no seed, as stored."""

    def __init__(self, catalog: Catalog, shelf: Shelf, seed: int | None) -> None:
        super().__init__(catalog, [shelf.split.digest, seed, None if seed is None else shelf.windows])
        self._shelf, self._seed = shelf, seed

    def total(self, epoch: int, tokens: bool = False) -> int:
        return super().total(0, tokens) if tokens else self._shelf.rows

    def chunks(self, epoch: int) -> Iterator[Refs]:
        shelf = self._shelf
        if self._seed is None:
            for start in range(0, shelf.rows, CHUNK):
                yield shelf.first_ref + np.arange(start, min(start + CHUNK, shelf.rows))
            return
        # Unlike Generator's, RandomState's numbers are the same in every version of NumPy.
        chance = np.random.RandomState(np.array([self._seed, shelf.first_ref, epoch], "<u8").view("<u4"))
        for _, pieces in groups(self._deal(chance)):
            refs = shelf.first_ref + np.sort(np.concatenate([shelf.rows_of(piece) for piece in pieces.tolist()]))
            chance.shuffle(refs)
            yield from np.split(refs, range(CHUNK, len(refs), CHUNK))

    def _deal(self, chance: np.random.RandomState) -> Refs:
        """Each piece's window. Neighbouring pieces go one to a window, so every window spans the whole split.

        In each round the largest piece goes to the emptiest window, which keeps all within a piece of each other.
        """
        sizes, count = self._shelf.piece_sizes, self._shelf.windows
        windows, filled = np.zeros(len(sizes), np.int64), np.zeros(count, np.int64)
        grain = max(1, int(sizes.max()) // 4)  # Finer differences must not take the place of chance.
        for start in range(0, len(sizes) if count > 1 else 0, count):
            pieces = start + chance.permutation(min(count, len(sizes) - start))
            pieces = pieces[np.argsort(-(sizes[pieces] // grain), kind="stable")]
            emptiest = np.lexsort((chance.permutation(count), filled // grain))[: len(pieces)]
            windows[pieces] = emptiest
            filled[emptiest] += sizes[pieces]
        return chance.permutation(count)[windows]


class Chained(Order):
    """One order after another."""

    def __init__(self, orders: Sequence[Order]) -> None:
        super().__init__(orders[0].catalog, ["chain", *(order.identity for order in orders)])
        self._orders = orders

    def chunks(self, epoch: int) -> Iterator[Refs]:
        for order in self._orders:
            yield from order.chunks(epoch)


class Bucketed(Order):
    """A batch leaves when its bucket has filled, so the inner order is roughly kept. What is left ends the epoch."""

    def __init__(self, inner: Order, boundaries: Sequence[int], batch_size: int) -> None:
        super().__init__(inner.catalog, ["buckets", list(boundaries), batch_size, inner.identity])
        self._inner, self._boundaries, self._size = inner, boundaries, batch_size

    def chunks(self, epoch: int) -> Iterator[Refs]:
        waiting = np.zeros(0, np.int64)
        for chunk in self._inner.chunks(epoch):
            refs = np.concatenate([waiting, chunk])
            full = [places[: len(places) - len(places) % self._size] for places in self._buckets(refs)]
            batches = np.concatenate([np.zeros(0, np.int64), *full]).reshape(-1, self._size)
            yield refs[batches[np.argsort(batches[:, -1])].ravel()]
            waiting = np.delete(refs, batches.ravel())
        for places in self._buckets(waiting):
            yield np.pad(waiting[places], (0, self._size - len(places)), constant_values=HOLE)

    def _buckets(self, refs: Refs) -> list[Refs]:
        return [places for _, places in groups(np.searchsorted(self._boundaries, self.catalog.values(WIDTH, refs)))]
