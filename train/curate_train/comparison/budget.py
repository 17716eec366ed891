"""Steps that are counted in tokens. Two folders' rows differ in length, so equal numbers of rows would not do."""

import hashlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from curate.buffers import lists, offsets_of, to_arrow
from curate.schema import LINE, SOURCE
from curate_train.data.feed import Step, open_feed
from curate_train.data.sequences import IDS, sequences_of

_ROWS_READ = 64


class Sample(NamedTuple):
    """One sequence: a conversation, a document, or a piece of one."""

    ids: NDArray[np.int64]
    targets: NDArray[np.bool_]
    origin: str


def samples_in(step: Step, max_length: int | None = None) -> Iterator[Sample]:
    for rows in step.micro_batches:
        found = sequences_of(rows, max_length)
        bounds = offsets_of(found.lengths)[1:-1]
        # With no origins there is still one empty part.
        yield from map(Sample, np.split(found.ids, bounds), np.split(found.targets, bounds), found.origins)


def rows_of(samples: Sequence[Sample]) -> pa.RecordBatch:
    ids, targets, origins = zip(*samples, strict=True)
    bounds = offsets_of(np.array(list(map(len, ids))))
    sources, _, lines = zip(*(origin.rpartition(":") for origin in origins), strict=True)
    columns = {IDS: lists(np.concatenate(ids), bounds), "loss_mask": lists(np.concatenate(targets), bounds)}
    return pa.RecordBatch.from_pydict(columns | {SOURCE: to_arrow(list(sources)), LINE: to_arrow(np.array(lines, int))})


@dataclass(frozen=True)
class Budget:
    """`tokens` counts all that the model reads, prompts too. No step may be shorter than a sequence."""

    tokens: int
    steps: int


class BudgetedSteps:
    """A folder's train split, shuffled as a trainer would, for exactly the budget.

    Step k ends with the sequence that reaches k steps' share of it, so only the very last sequence is cut.
    """

    def __init__(self, folder: str, budget: Budget, seed: int) -> None:
        self._feed, self._budget = open_feed(folder, batch_size=_ROWS_READ, seed=seed), budget
        self.fingerprint = hashlib.sha256(f"{self._feed.fingerprint} {budget}".encode()).hexdigest()

    def total_steps(self, num_epochs: int) -> int:
        return self._budget.steps

    def steps(self) -> Generator[Step, None, None]:
        budget, used = self._budget, 0
        with closing(self._feed.steps()) as steps:
            stream = ((step.epoch, sample) for step in steps for sample in samples_in(step))
            for number in range(1, budget.steps + 1):
                taken = []
                while used < budget.tokens * number // budget.steps:
                    epoch, (ids, targets, origin) = next(stream)
                    taken.append(Sample(ids[: budget.tokens - used], targets[: budget.tokens - used], origin))
                    used += len(taken[-1].ids)
                targets_taken = sum(int(sample.targets.sum()) for sample in taken)
                yield Step(epoch, False, [rows_of(taken)], notes={"targets": targets_taken})

    first_epoch = steps

    def state_dict(self) -> dict[str, Any]:
        raise NotImplementedError("A comparison keeps finished runs, and no checkpoints.")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        raise NotImplementedError("A comparison keeps finished runs, and no checkpoints.")
