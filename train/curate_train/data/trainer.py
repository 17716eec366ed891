"""A loader's batches, through transformers' Trainer.

The Trainer groups a dataset's items into batches, and accelerate gives each rank its share of those, repeating some to
even out the last. So the dataset has one item for each slot of every rank's batch. This rank's first slot holds all
its rows, and the others are empty.
"""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import torch
from torch.utils.data import IterableDataset, get_worker_info

from curate.errors import SettingError
from curate.values import to_batch
from curate_train.data.batches import PaddingFreeBatch
from curate_train.data.feed import Feed, Position, open_feed

if TYPE_CHECKING:
    from transformers import TrainingArguments


def trainer_inputs(loader: Any, args: "TrainingArguments") -> dict[str, Any]:
    config: Any = args.accelerator_config
    refused = {
        "split_batches": config.split_batches,
        "dispatch_batches": config.dispatch_batches,
        "dataloader_in_order=False": not getattr(args, "dataloader_in_order", True),
        "several GPUs in one process (start it with torchrun)": args.n_gpu > 1,
        "parallelism_config": getattr(args, "parallelism_config", None) is not None,
    }
    for name in filter(refused.__getitem__, refused):
        raise SettingError(f"A loader gives each process whole batches in order, so the Trainer cannot use {name}.")
    feed = open_feed(
        loader,
        batch_size=args.per_device_train_batch_size,
        accumulation=args.gradient_accumulation_steps,
        seed=args.seed if args.data_seed is None else args.data_seed,
        rank=args.process_index,
        world_size=args.world_size,
    )
    # The first would cut batches along their one row, and the second take loss_mask from an eval_dataset.
    config.dispatch_batches = args.remove_unused_columns = False
    return {"train_dataset": Slots(Feed(feed.order, replace(feed.layout, accumulation=1))), "data_collator": collate}


def collate(items: list[Any]) -> dict[str, Any]:
    """From a loader's slots, or from the rows of an eval_dataset."""
    rows = to_batch(items) if isinstance(items[0], Mapping) else items[0]
    return dict(PaddingFreeBatch.from_rows(rows)._runnable())


class Slots(IterableDataset[pa.RecordBatch | None]):
    """The Trainer takes every epoch to be as long as the first. If they differ, its epochs run on over ours."""

    def __init__(self, feed: Feed) -> None:
        self._feed, self._batches = feed, feed.steps_per_epoch
        self._start = torch.zeros(2, dtype=torch.int64).share_memory_()

    def __len__(self) -> int:
        return self._batches * self._feed.layout.step_rows

    def set_epoch(self, epoch: int) -> None:
        ours, skipped = 0, epoch * self._batches
        while skipped >= self._feed.steps_in(ours):
            ours, skipped = ours + 1, skipped - self._feed.steps_in(ours)
        self._start.copy_(torch.tensor([ours, skipped * self._feed.layout.step_rows]))

    def __iter__(self) -> Iterator[pa.RecordBatch | None]:
        layout, worker = self._feed.layout, get_worker_info()
        first, every = (0, 1) if worker is None else (worker.id, worker.num_workers)
        with closing(self._feed.read(Position(*self._start.tolist()), first, every)) as steps:
            for step, _ in islice(steps, first, self._batches, every):
                slots = [None] * layout.step_rows
                slots[layout.rank * layout.batch_size] = step.micro_batches[0]
                yield from slots
