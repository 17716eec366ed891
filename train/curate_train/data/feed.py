"""Optimizer steps for the training loop: the same rows in each, however they are spread over ranks."""

import hashlib
import json
import threading
import weakref
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import count, pairwise
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from curate.buffers import offsets_of
from curate.errors import SettingError
from curate.io.parts import DEFAULT_SPLIT
from curate.settings import check_flags, check_number
from curate_train.data.catalog import Reader, Refs
from curate_train.data.orders import HOLE, Order
from curate_train.data.plan import Plan, has_split, order_of, own_setting

__all__ = ["Feed", "Position", "Source", "Step", "has_split", "open_feed"]

T = TypeVar("T")
# A position means something only in the same order of rows, so a change to any order is a new version.
STATE_VERSION = 1
# Steps are read together, up to this much for one rank, to spread the cost of each call to Arrow.
_AHEAD_BYTES, _AHEAD_ROWS = 4 << 20, 4096


@dataclass(frozen=True)
class Step:
    """`micro_batches` are this rank's. A feed's are `accumulation` many, and at an epoch's end short or empty.

    A source that makes its rows tells of them in `metrics`, each a sum and its count, and in `notes` for the record.
    """

    epoch: int
    ends_epoch: bool
    micro_batches: list[pa.RecordBatch]
    metrics: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    notes: Mapping[str, Any] = field(default_factory=dict)


class Source(Protocol):
    """What the loop takes its steps from."""

    fingerprint: str

    def total_steps(self, num_epochs: int) -> int: ...

    def steps(self) -> Generator[Step, None, None]: ...

    def first_epoch(self) -> Generator[Step, None, None]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Position(NamedTuple):
    """`row` counts over all ranks, from the start of the epoch."""

    epoch: int = 0
    row: int = 0


@dataclass(frozen=True, kw_only=True)
class Layout:
    batch_size: int
    accumulation: int
    rank: int
    world_size: int
    seed: int
    shuffle: bool

    def __post_init__(self) -> None:
        check_number(self, "batch_size", "accumulation", "world_size", low=1, whole=True)
        check_number(self, "rank", high=self.world_size - 1, whole=True)
        check_number(self, "seed", high=2**64 - 1, whole=True)
        check_flags(self, "shuffle")

    @property
    def step_rows(self) -> int:
        return int(self.batch_size * self.accumulation * self.world_size)


def open_feed(
    data: Any,
    *,
    split: str = DEFAULT_SPLIT,
    batch_size: int,
    accumulation: int = 1,
    seed: int = 0,
    shuffle: bool = True,
    rank: int = 0,
    world_size: int = 1,
) -> "Feed":
    """`data` is an output folder, a Pipeline, data in memory or a loader, whose own seed, shuffle and split win."""
    shared = {"batch_size": batch_size, "rank": rank, "world_size": world_size}
    layout = Layout(**shared, accumulation=accumulation, seed=seed, shuffle=shuffle)
    for name, value in shared.items():
        if (own := own_setting(data, name)) not in (None, value):
            raise SettingError(f"The loader has {name}={own}, and the trainer {value}. Make them equal, or unset one.")
    rows, held_out = layout.step_rows, split != DEFAULT_SPLIT
    plan = Plan(split=split, seed=seed, shuffle=shuffle, batch_size=batch_size, step_rows=rows, held_out=held_out)
    return Feed(order_of(data, plan), layout)


class Feed:
    def __init__(self, order: Order, layout: Layout) -> None:
        self.order, self.layout = order, layout
        self.schema = order.catalog.schema()
        self.token_facts = order.catalog.token_facts
        self.fingerprint = hashlib.sha256(json.dumps(order.identity).encode()).hexdigest()
        self.position = Position()
        self._open: weakref.WeakSet[Generator[Step, None, None]] = weakref.WeakSet()

    @property
    def steps_per_epoch(self) -> int:
        """In the first epoch. Those of a mix can differ a little, so schedules use `total_steps`."""
        return self.steps_in(0)

    def steps_in(self, epoch: int) -> int:
        return -(-self.order.total(epoch) // self.layout.step_rows)

    def total_steps(self, num_epochs: int) -> int:
        return sum(map(self.steps_in, range(num_epochs)))

    def steps(self) -> Generator[Step, None, None]:
        """From the current position, without end. Closing it, or the feed, stops the reading ahead."""
        steps = self._steps()
        self._open.add(steps)
        return steps

    def _steps(self) -> Generator[Step, None, None]:
        while True:
            with closing(self.read(self.position)) as steps:
                for step, after in steps:
                    self.position = after
                    yield step
                    if self.position != after:  # A state was loaded, so what was read ahead is of no use.
                        break

    def first_epoch(self) -> Generator[Step, None, None]:
        """For evaluation. The position does not move."""
        with closing(self.read(Position())) as steps:
            for step, _ in steps:
                yield step
                if step.ends_epoch:
                    return

    def close(self) -> None:
        for steps in list(self._open):
            steps.close()

    def state_dict(self) -> dict[str, Any]:
        return {"format_version": STATE_VERSION, "fingerprint": self.fingerprint, **self.position._asdict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        numbers = [state.get(name) if isinstance(state, Mapping) else None for name in Position._fields]
        if not all(type(number) is int and number >= 0 for number in numbers):
            raise SettingError(f"This is not the state of a loader: {state!r:.200}. Pass what state_dict() gave.")
        if state.get("format_version") != STATE_VERSION:
            raise SettingError(
                f"This loader state has format_version {state.get('format_version')!r}, and this version of curate "
                f"reads {STATE_VERSION}. Upgrade, or pass what state_dict() gave."
            )
        if state.get("fingerprint") != self.fingerprint:
            raise SettingError(
                "The saved position is in another order of rows. The data, the seed or a loader's settings have "
                "changed, or under a curriculum the rows in a step. Put them back, or start afresh."
            )
        self.position = Position(state["epoch"], state["row"])

    def read(self, start: Position, first: int = 0, every: int = 1) -> Generator[tuple[Step, Position], None, None]:
        """Steps from `start`, each with the position after it. The feed's own position does not move.

        Of those that `first` and `every` leave to other workers, only the epoch is filled in.
        """
        with closing(_ahead(self._read(start, first, every))) as runs:
            for run in runs:
                yield from run

    def _read(self, start: Position, first: int, every: int) -> Iterator[list[tuple[Step, Position]]]:
        layout, catalog = self.layout, self.order.catalog
        reader, number = Reader(catalog, self.schema), 0
        widest = max(shelf.size // shelf.rows + 1 for shelf in catalog.shelves)
        together = max(1, min(_AHEAD_ROWS, _AHEAD_BYTES // widest) // (layout.batch_size * layout.accumulation))
        for epoch in count(start.epoch):
            row = start.row if epoch == start.epoch else 0
            for refs, last in _runs(self.order.chunks(epoch), row, together * layout.step_rows):
                refs = np.pad(refs, (0, -len(refs) % layout.step_rows), constant_values=HOLE)
                own = refs.reshape(-1, layout.accumulation, layout.world_size, layout.batch_size)[:, :, layout.rank]
                real = (own != HOLE) & ((number + np.arange(len(own))) % every == first)[:, None, None]
                rows, bounds = reader.rows(own[real]), offsets_of(real.sum(2).ravel()).tolist()
                batches = [rows.slice(low, high - low) for low, high in pairwise(bounds)]
                run = []
                for place in range(len(own)):
                    ends, row = last and place == len(own) - 1, row + layout.step_rows
                    step = Step(epoch, ends, batches[place * layout.accumulation : (place + 1) * layout.accumulation])
                    run.append((step, Position(epoch + 1, 0) if ends else Position(epoch, row)))
                number += len(own)
                yield run

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _open=weakref.WeakSet())


def _runs(chunks: Iterator[Refs], skip: int, size: int) -> Iterator[tuple[Refs, bool]]:
    """After `skip` references, runs of `size`, and whether each is the last."""
    held = np.zeros(0, np.int64)
    for chunk in chunks:
        held, skip = np.concatenate([held, chunk[skip:]]), max(0, skip - len(chunk))
        while len(held) > size:
            yield held[:size], False
            held = held[size:]
    if len(held):
        yield held, True


def _ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """Make each item of an endless iterator in a thread, while the one before is in use."""
    workers: list[int] = []
    pool = ThreadPoolExecutor(1, "curate-prefetch", lambda: workers.append(threading.get_ident()))
    try:
        coming = pool.submit(next, items)
        while True:
            item, coming = coming.result(), pool.submit(next, items)
            yield item
    finally:
        # The garbage collector may close this from that very thread, which cannot wait for itself.
        pool.shutdown(wait=threading.get_ident() not in workers, cancel_futures=True)
