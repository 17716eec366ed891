"""Runs a stage on a batch and balances the books: whatever went in comes out, or is recorded as dropped."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from curate.buffers import to_arrow, to_numpy
from curate.errors import CurateError
from curate.ledger import Ledger
from curate.report.observed import Observed
from curate.schema import LINE, ORIGIN, SOURCE, is_list
from curate.stage import Stage
from curate.values import concat

_LINE_BITS = 40


@dataclass
class StageCounts:
    """What one stage did. `rows_added` counts the extra rows made when one row became several."""

    name: str
    rows_in: int = 0
    rows_out: int = 0
    rows_added: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)

    def add(self, other: "StageCounts") -> None:
        self.rows_in += other.rows_in
        self.rows_out += other.rows_out
        self.rows_added += other.rows_added
        self.dropped = _summed(self.dropped, other.dropped)
        self.counts = _summed(self.counts, other.counts)


def _summed(a: dict[str, int], b: dict[str, int]) -> dict[str, int]:
    return {key: a.get(key, 0) + b.get(key, 0) for key in sorted(a.keys() | b.keys())}


class Account:
    """One stage's books within one task."""

    def __init__(self, name: str, redactors: Sequence[Stage] = (), reported: bool = True) -> None:
        self.ledger = Ledger(name, redactors, reported)
        self.observed = Observed()
        self.added: list[pa.RecordBatch] = []  # An origin for each extra row.
        self.rows_in = self.rows_out = self.rows_added = 0
        self.origins_in = 0  # As rows_in, but a pack counts once for each of its sequences, as it does when dropped.

    def counts(self) -> StageCounts:
        ledger = self.ledger
        flow = (self.rows_in, self.rows_out, self.rows_added)
        return StageCounts(ledger.stage, *flow, dict(ledger.reasons), dict(ledger.counts))

    @contextmanager
    def timed(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.observed.seconds += time.perf_counter() - start

    def passed(self, batch: pa.RecordBatch) -> None:
        self.rows_out += len(batch)
        if self.ledger.reported:
            self.observed.passed(batch)

    def run(self, step: Callable[[pa.RecordBatch, Ledger], pa.RecordBatch], batch: pa.RecordBatch) -> pa.RecordBatch:
        recorded = len(self.ledger.records)
        try:
            with self.timed():
                result = step(batch, self.ledger)
        except CurateError:
            raise
        except Exception as error:
            first = flat_origins(batch)
            where = f"{first.column(SOURCE)[0]}, line {first.column(LINE)[0]}"
            error.add_note(f"In {self.ledger.stage}, on the {len(batch)} rows from {where}.")
            raise
        if isinstance(result, pa.Table):
            result = concat(result.to_batches() or [pa.RecordBatch.from_pylist([], result.schema)])
        if not isinstance(result, pa.RecordBatch) or not set(ORIGIN) <= set(result.schema.names):
            raise CurateError(
                f"{self.ledger.stage} must return a pyarrow.RecordBatch that still has the columns {SOURCE} and {LINE}."
            )
        self._balance(flat_origins(batch), [flat_origins(result), *self.ledger.records[recorded:]])
        return result

    def _balance(self, before: pa.RecordBatch, after: list[pa.RecordBatch]) -> None:
        columns = [(part.column(name), before.column(name).type) for part in after if len(part) for name in ORIGIN]
        if any(column.null_count or column.type != kind for column, kind in columns):
            raise self._invented()
        lines = [to_numpy(part.column(LINE)) for part in after if len(part)]
        if sum(map(len, lines)) == len(before) and _checksum(to_numpy(before.column(LINE))) == _checksum(*lines):
            return
        files = before.column(SOURCE).unique()
        known, first, had = np.unique(self._numbered(before, files), return_index=True, return_counts=True)
        found = np.concatenate([self._numbered(part, files) for part in after if len(part)] or [known[:0]])
        places = np.searchsorted(known, found).clip(max=len(known) - 1)
        if (known[places] != found).any():
            raise self._invented()
        change = np.bincount(places, minlength=len(known)) - had
        self.ledger.record(before, np.repeat(first, (-change).clip(0)), "removed")
        if (change > 0).any():
            self.added.append(before.take(to_arrow(np.repeat(first, change.clip(0)))))
            self.rows_added += len(self.added[-1])

    def _numbered(self, origins: pa.RecordBatch, files: pa.Array) -> NDArray[np.int64]:
        file = pc.index_in(origins.column(SOURCE), files)
        if file.null_count:
            raise self._invented()
        numbers: NDArray[np.int64] = to_numpy(file).astype(np.int64) << _LINE_BITS | to_numpy(origins.column(LINE))
        return numbers

    def _invented(self) -> CurateError:
        return CurateError(
            f"{self.ledger.stage} returned a row whose {SOURCE} and {LINE} match no row that it was given. "
            "Copy both, with their types, from the row that the new one is made from."
        )


def _checksum(*parts: NDArray[Any]) -> int:
    """Ignores order. Cubed, so that losing lines 1 and 3 while repeating line 2 still shows."""
    return sum(int((part.astype(np.uint64) ** 3).sum()) for part in parts) % 2**64


def flat_origins(batch: pa.RecordBatch) -> pa.RecordBatch:
    origins = batch.select(ORIGIN)
    if is_list(origins.schema.field(LINE).type):
        return pa.RecordBatch.from_arrays([column.flatten() for column in origins.columns], names=ORIGIN)
    return origins
