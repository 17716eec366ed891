"""Easy rows first, with each row still once in an epoch.

Percentiles of difficulty open one after another. A cursor circles the inner order, and takes each row the first time
that it passes after the row's percentile has opened. So nothing is remembered for each row, and reading stays local.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from curate.errors import SchemaError
from curate_train.data.catalog import Refs
from curate_train.data.measures import Measure
from curate_train.data.orders import Order

LEVELS = 100
_SAMPLE_ROWS = 1 << 20


def opening_steps(schedule: str, warmup_steps: int, start: float, jumps: int) -> Refs:
    """For each percentile, the first step at which the open share covers it."""
    shares = np.arange(1, LEVELS + 1) / LEVELS
    progress = 1 - np.log(shares) / math.log(start) if schedule == "exponential" else (shares - start) / (1 - start)
    if schedule == "step":
        progress = np.ceil(np.round(progress * jumps, 9)) / jumps
    steps: Refs = np.ceil(np.round(progress.clip(0) * warmup_steps, 6)).astype(np.int64)
    return steps


class Graded(Order):
    def __init__(self, inner: Order, measure: Measure, opening: Refs, step_rows: float) -> None:
        super().__init__(inner.catalog, [])
        self._inner, self._measure, self._opening, self._step_rows = inner, measure, opening, step_rows
        self._limits = self._percentiles()
        # The scores stand for their scorer, whose settings may be a loaded model or a path that has moved.
        self.identity = ["curriculum", opening.tolist(), float(step_rows), self.catalog.digest(measure), inner.identity]

    def _percentiles(self) -> NDArray[np.float64]:
        """The hardest score in each percentile. Rows that tie open together, and those with no score last."""
        stride = -(-self._inner.total(0) // _SAMPLE_ROWS)
        scores = np.concatenate([self.catalog.values(self._measure, refs[::stride]) for refs in self._inner.chunks(0)])
        if np.isnan(scores).all():
            raise SchemaError("CurriculumIterator: every row's difficulty is null. Score what the rows do hold.")
        return np.sort(scores)[-(-np.arange(1, LEVELS + 1) * len(scores) // LEVELS) - 1]

    def _levels(self, refs: Refs) -> Refs:
        scores = self.catalog.values(self._measure, refs)
        return np.where(np.isnan(scores), LEVELS - 1, np.searchsorted(self._limits[:-1], scores))

    def total(self, epoch: int, tokens: bool = False) -> int:
        return self._inner.total(epoch, tokens)

    def chunks(self, epoch: int) -> Iterator[Refs]:
        steps = 0
        for earlier in range(epoch + 1):
            if steps >= self._opening[-1]:
                return self._inner.chunks(epoch)
            if earlier < epoch:
                steps += math.ceil(self.total(earlier) / self._step_rows)
        return self._warming(epoch, steps)

    def _warming(self, epoch: int, steps_before: int) -> Iterator[Refs]:
        counts = np.zeros(LEVELS, np.int64)
        for refs in self._inner.chunks(epoch):
            counts += np.bincount(self._levels(refs), minlength=LEVELS)
        rows = int(counts.sum())
        # The rows given out when each level opens: on schedule, or earlier if the easier ones are used up.
        planned = np.ceil((self._opening - steps_before).clip(0) * self._step_rows).astype(np.int64)
        due = np.minimum(planned, np.cumsum(counts) - counts)
        opened = np.where(due == 0, 0, -1)  # Where the cursor was then.
        cursor = given = 0
        while given < rows:
            for refs in self._inner.chunks(epoch):
                levels = self._levels(refs)
                while len(refs):
                    since = opened[levels]
                    places = np.flatnonzero((since >= 0) & (cursor + np.arange(len(refs)) < since + rows))
                    room = int(due[due > given].min(initial=rows)) - given
                    passed = len(refs) if len(places) < room else int(places[room - 1]) + 1
                    yield refs[places[:room]]
                    given, cursor = given + len(places[:room]), cursor + passed
                    if given == rows:
                        return
                    opened[(opened < 0) & (due <= given)] = cursor
                    refs, levels = refs[passed:], levels[passed:]
