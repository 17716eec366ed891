"""What every loader does in a user's own loop."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from curate.errors import SettingError
from curate.io.source import Source
from curate.pipeline import Pipeline
from curate_train.data.batches import PackedSequence, PaddingFreeBatch
from curate_train.data.feed import Feed, Position, open_feed
from curate_train.data.live import output_of
from curate_train.data.plan import Arrangement, own_setting
from curate_train.data.trainer import trainer_inputs

if TYPE_CHECKING:
    from transformers import TrainingArguments


@dataclass(frozen=True, kw_only=True, eq=False)
class Batches(Arrangement, IterableDataset[PaddingFreeBatch]):
    def __post_init__(self) -> None:
        super().__post_init__()
        for data in self._inner():
            if isinstance(data, Pipeline | Source):  # Now, or each of a DataLoader's workers would run it.
                output_of(data)
        # The epoch, the row, and whether workers have read on from there. Workers, persistent ones too, share it.
        object.__setattr__(self, "_shared", torch.zeros(3, dtype=torch.int64).share_memory_())

    @property
    def _cells(self) -> torch.Tensor:
        cells: torch.Tensor = vars(self)["_shared"]
        return cells

    @property
    def _position(self) -> Position:
        return Position(*self._cells.tolist()[:2])

    def _move(self, position: Position) -> None:
        self._cells.copy_(torch.tensor([*position, 0]))

    @cached_property
    def _feed(self) -> Feed:
        rank, world_size = own_setting(self, "rank") or 0, own_setting(self, "world_size")
        if world_size is None and dist.is_available() and dist.is_initialized():
            rank, world_size = dist.get_rank(), dist.get_world_size()
        return open_feed(self, batch_size=own_setting(self, "batch_size") or 1, rank=rank, world_size=world_size or 1)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, counted from 0."""
        return self._position.epoch

    def __len__(self) -> int:
        """The batches in all of the current epoch, which is the same on each rank."""
        return self._feed.steps_in(self.epoch)

    def __iter__(self) -> Iterator[PaddingFreeBatch]:
        """The rest of the current epoch. The next loop over this gives the next epoch."""
        worker = get_worker_info()
        first, every = (0, 1) if worker is None else (worker.id, worker.num_workers)
        with closing(self._feed.read(self._position, first, every)) as steps:
            for number, (step, after) in enumerate(steps):
                if number % every == first:
                    batch = PaddingFreeBatch.from_rows(step.micro_batches[0])._runnable()
                    if worker is None:
                        self._move(after)
                    else:
                        self._cells[2] = 1
                    yield batch
                if worker is None and self._position != after:
                    raise SettingError("The loader was moved during this loop over it. Start a new loop.")
                if step.ends_epoch:
                    return

    def packs(self) -> Iterator[PackedSequence]:
        """This rank's rows for the rest of the epoch, one at a time. The loader's position does not move."""
        with closing(self._feed.read(self._position)) as steps:
            for step, _ in steps:
                yield from PackedSequence.from_rows(step.micro_batches[0])
                if step.ends_epoch:
                    return

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of that epoch, unless a loaded state or a broken-off loop is already within it."""
        if not isinstance(epoch, int) or epoch < 0:
            raise SettingError(f"epoch must be a whole number of at least 0, not {epoch!r}.")
        self._feed.steps_in(epoch)  # Workers then inherit the opened data and its lengths.
        self._move(self._position if epoch == self.epoch else Position(epoch, 0))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch given out: small JSON, and the same on every rank."""
        if self._cells[2]:
            raise SettingError(
                "A DataLoader's workers read ahead, so the loader cannot tell which batches were used. To save its "
                "state, loop over the loader itself, which has its own prefetch."
            )
        self._feed.position = self._position
        return self._feed.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from where `state_dict` was taken. A state of other data, or of another order of it, is an error."""
        self._feed.load_state_dict(state)
        self._move(self._feed.position)

    def for_trainer(self, args: "TrainingArguments") -> dict[str, Any]:
        """`train_dataset` and `data_collator`, for `transformers.Trainer(model, args, **loader.for_trainer(args))`.

        In `args`, this turns off `remove_unused_columns` and accelerate's `dispatch_batches`.
        """
        return trainer_inputs(self, args)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has no process group to ask for its rank, so it gets the opened feed."""
        return {**vars(self), "_feed": self._feed}
