"""The steps of continued pretraining, each with the count of its domain and general tokens.

The counts come from the order of the rows. So they are known before the run, are the same on every rank and after a
resume, and need nothing in the rows that tells the two sources apart.
"""

from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from curate_train.data.catalog import ROW_BITS, Refs, Shelf
from curate_train.data.feed import Feed, Step
from curate_train.data.measures import TOKENS
from curate_train.data.mixing import Mixed
from curate_train.loop.callbacks import Record


class DomainMix:
    """`feed` is of a mixer whose first source is the domain's. It has no second if no general data is mixed in."""

    def __init__(self, feed: Feed) -> None:
        assert isinstance(feed.order, Mixed)
        self._feed, self._order, self.fingerprint = feed, feed.order, feed.fingerprint
        domain, *general = feed.order.orders
        self._domain_shelves = domain.shelves_so_far
        self._general_size = general[0].total(0, tokens=True) if general else None
        self._before = [np.zeros(2, np.int64)]

    def shelves(self) -> tuple[list[Shelf], list[Shelf]]:
        """The splits that are trained on: the domain's, and the general ones."""
        shelves = self._order.catalog.shelves
        return shelves[: self._domain_shelves], shelves[self._domain_shelves :]

    def totals(self, steps: int) -> Record:
        """`domain_share` and `general_passes` as they will be after so many steps."""
        epoch = 0
        while steps > self._feed.steps_in(epoch):
            steps, epoch = steps - self._feed.steps_in(epoch), epoch + 1
        return self._so_far(self._running(epoch)[steps])

    def steps(self) -> Generator[Step, None, None]:
        feed = self._feed
        with closing(feed.steps()) as steps:
            while True:
                running = self._running(feed.position.epoch)
                for done in range(feed.position.row // feed.layout.step_rows, len(running) - 1):
                    domain, general = (running[done + 1] - running[done]).tolist()
                    notes = {"tokens_domain": domain, "tokens_general": general, **self._so_far(running[done + 1])}
                    yield replace(next(steps), notes=notes)

    def _so_far(self, tokens: Refs) -> Record:
        domain, general = tokens.tolist()
        passes = {"general_passes": general / self._general_size} if self._general_size else {}
        return {"domain_share": domain / max(1, domain + general), **passes}

    def _running(self, epoch: int) -> Refs:
        """The run's domain and general tokens so far: as this epoch starts, and after each of its steps."""
        for earlier in range(len(self._before) - 1, epoch):
            self._before.append(self._before[earlier] + self._by_step(earlier).sum(0))
        return np.vstack([self._before[epoch], self._by_step(epoch)]).cumsum(0)

    def _by_step(self, epoch: int) -> Refs:
        tokens, row = np.zeros((self._feed.steps_in(epoch), 2), np.int64), 0
        for refs in self._order.chunks(epoch):
            steps = (row + np.arange(len(refs))) // self._feed.layout.step_rows
            sources = (refs >> ROW_BITS >= self._domain_shelves).astype(np.int64)
            np.add.at(tokens, (steps, sources), self._order.catalog.values(TOKENS, refs).astype(np.int64))
            row += len(refs)
        return tokens

    def total_steps(self, num_epochs: int) -> int:
        return self._feed.total_steps(num_epochs)

    def first_epoch(self) -> Generator[Step, None, None]:
        return self._feed.first_epoch()

    def state_dict(self) -> dict[str, Any]:
        return self._feed.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._feed.load_state_dict(state)
