"""Where a stage says what it removed, and why."""

from bisect import insort
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from curate.buffers import constant, to_arrow, to_numpy
from curate.distribution import Distribution
from curate.redaction import scrubbed_detail
from curate.schema import LINE, ORIGIN, SOURCE, is_list, is_text
from curate.values import dump_json

if TYPE_CHECKING:
    from curate.memo import Memo
    from curate.stage import Stage

EXAMPLES = 3
# A slice is quicker than a copy, but keeps its whole batch, which a long task cannot afford.
_DRAWS_WITHOUT_COPYING = 100
DROPPED = pa.schema(
    [
        (SOURCE, pa.string()),
        (LINE, pa.int64()),
        ("stage", pa.string()),
        ("reason", pa.string()),
        ("detail", pa.string()),
    ]
)


def origin_of(batch: pa.RecordBatch, row: int) -> str:
    """Where a row came from, as error messages give it."""
    return f"{batch.column(SOURCE)[row].as_py()}, line {batch.column(LINE)[row].as_py()}"


class Example(NamedTuple):
    """A dropped row for the report. Those with the lowest `draw`, a hash of the line, are shown."""

    draw: int
    record: pa.RecordBatch
    row: pa.RecordBatch


class Ledger:
    """What `Stage.process` is given, to record its dropped rows and counts. Only the engine builds one.

    A stage that `is_costly` also finds its `memo` here.
    """

    def __init__(self, stage: str, redactors: Sequence["Stage"] = (), reported: bool = True) -> None:
        """Details pass through the scrubbers of `redactors`. Samples and measures are kept only if it is `reported`."""
        self.stage, self._redactors, self.reported = stage, redactors, reported
        self.memo: Memo | None = None  # The run's, for a stage that `is_costly`.
        self._draws = 0
        self.examples: dict[str, list[Example]] = {}
        self.records: list[pa.RecordBatch] = []
        self.reasons: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()
        self.measures: dict[str, Distribution] = {}

    def drop(self, batch: pa.RecordBatch, where: Any, reason: str, **detail: Any) -> pa.RecordBatch:
        """Record the rows where the mask is true as dropped, and return the others.

        Each detail is a single value, or an Arrow or NumPy array with a value for every row of the batch.
        """
        mask = _as_mask(where)
        if len(mask) != len(batch):
            raise ValueError(f"the mask has {len(mask)} values for {len(batch)} rows")
        if not mask.any():
            return batch
        rows = np.flatnonzero(mask)
        picked = {name: to_arrow(v).take(to_arrow(rows)) if _is_array(v) else v for name, v in detail.items()}
        self.record(batch, rows, reason, **picked)
        return batch.filter(to_arrow(~mask))

    def record(self, batch: pa.RecordBatch, rows: Any, reason: str, **detail: Any) -> None:
        """Record the rows with these numbers as dropped; the caller removes them. Arrays line up with `rows`."""
        rows = np.asarray(rows, np.int64)
        if not len(rows):
            return
        sources, lines = batch.select(ORIGIN).take(to_arrow(rows)).columns
        if self._redactors:
            detail = scrubbed_detail(
                self._redactors, {k: to_arrow(v) if _is_array(v) else v for k, v in detail.items()}
            )
        details, owners = _json_objects(detail, len(rows)), rows
        if is_list(lines.type):  # A pack takes all its sequences with it.
            parents = pc.list_parent_indices(lines)
            details, owners = details.take(parents), rows[to_numpy(parents)]
            sources, lines = sources.flatten(), lines.flatten()
        columns = [sources, lines, constant(self.stage, len(lines)), constant(reason, len(lines)), details]
        self.records.append(pa.RecordBatch.from_arrays(columns, schema=DROPPED))
        self.reasons[reason] += len(rows)
        if self.reported:
            self._draw_examples(reason, self.records[-1], batch, owners)

    def _draw_examples(self, reason: str, records: pa.RecordBatch, batch: pa.RecordBatch, rows: Any) -> None:
        drawn = self.examples.setdefault(reason, [])
        draws = to_numpy(records.column(LINE)).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        self._draws += 1
        for at in np.argsort(draws, kind="stable")[:EXAMPLES].tolist():
            if len(drawn) == EXAMPLES and draws[at] >= drawn[-1].draw:
                break
            row = batch.slice(rows[at], 1)
            if self._draws > _DRAWS_WITHOUT_COPYING:
                row = pa.concat_batches([row, row.slice(0, 0)])
            insort(drawn, Example(int(draws[at]), records.slice(at, 1), row), key=lambda example: example.draw)
            del drawn[EXAMPLES:]

    def count(self, what: str, amount: int = 1) -> None:
        """Count something short of a drop, such as a truncation, for the closing table and the manifest."""
        if amount:
            self.counts[what] += int(amount)

    def measure(
        self, name: str, values: Any, *, low: float | None = None, high: float | None = None, reason: str | None = None
    ) -> None:
        """Note a number for each row, kept or not, for the report's chart. NaN means that it does not apply.

        `reason` is what rows below `low` or above `high` are dropped as.
        """
        if not self.reported:
            return
        known = self.measures.setdefault(name, Distribution())
        known.low, known.high = (
            old if new is None else float(new) for old, new in ((known.low, low), (known.high, high))
        )
        known.reason = known.reason or reason
        known.add(to_numpy(to_arrow(values).drop_null()) if isinstance(values, pa.Array | pa.ChunkedArray) else values)


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | pa.Array | pa.ChunkedArray)


def _as_mask(where: Any) -> np.ndarray[Any, np.dtype[np.bool_]]:
    if isinstance(where, pa.Array | pa.ChunkedArray):
        return to_numpy(to_arrow(where).fill_null(False) if where.null_count else to_arrow(where)).astype(bool)
    return np.asarray(where, bool)


def _json_objects(detail: dict[str, Any], length: int) -> pa.Array:
    pieces: list[pa.Array] = []
    for name, value in detail.items():
        pieces.append(constant(("," if pieces else "{") + dump_json(name) + ":", length))
        if not _is_array(value):
            pieces.append(constant(dump_json(value), length))
            continue
        column = to_arrow(value)
        numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
        if numeric and not column.null_count and np.isfinite(to_numpy(column)).all():
            pieces.append(column.cast(pa.string()))
        elif is_text(column.type):  # Few distinct values, as a rule: file names and the like.
            coded = column.cast(pa.string()).dictionary_encode(null_encoding="encode")
            pieces.append(to_arrow([dump_json(text) for text in coded.dictionary.to_pylist()]).take(coded.indices))
        else:
            pieces.append(to_arrow([dump_json(None if item != item else item) for item in column.to_pylist()]))
    return pc.binary_join_element_wise(*pieces, constant("}" if pieces else "{}", length), constant("", length))
