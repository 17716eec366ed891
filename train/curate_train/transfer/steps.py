"""The loop's steps, as numbers of rows. Features and the rows that they came from thus have the same order."""

from collections.abc import Generator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from curate_train.data.feed import Step
from curate_train.loop import ranks
from curate_train.loop.config import LoopConfig
from curate_train.transfer.rows import Rows, digest_of


class NumberedSteps:
    """Each micro-batch carries `key` as its column's name, which tells the objective whose rows these are."""

    def __init__(self, rows: Rows, key: str, config: LoopConfig, training: bool) -> None:
        self._count, self._key, self._batch_size = len(rows), key, config.batch_size
        self._seed = config.seed if config.shuffle and training else None
        self._accumulation = config.gradient_accumulation_steps if training else 1
        self._step_rows = config.batch_size * self._accumulation * ranks.world_size()
        self._per_epoch = -(-self._count // self._step_rows)
        self.fingerprint = digest_of([rows.fingerprint, self._seed])
        self._done = 0

    def total_steps(self, num_epochs: int) -> int:
        return num_epochs * self._per_epoch

    def steps(self) -> Generator[Step, None, None]:
        while True:
            for step in self._epoch(*divmod(self._done, self._per_epoch)):
                self._done += 1
                yield step

    def first_epoch(self) -> Generator[Step, None, None]:
        return self._epoch(0, 0)

    def _epoch(self, epoch: int, first: int) -> Generator[Step, None, None]:
        order = np.arange(self._count)
        if self._seed is not None:
            np.random.RandomState(np.array([self._seed, epoch], "<u8").view("<u4")).shuffle(order)
        size, world = self._batch_size, ranks.world_size()
        for place in range(first, self._per_epoch):
            starts = place * self._step_rows + size * (ranks.rank() + world * np.arange(self._accumulation))
            batches = [pa.record_batch({self._key: order[start : start + size]}) for start in starts]
            yield Step(epoch, place == self._per_epoch - 1, batches)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._done}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._done = state["steps"]
