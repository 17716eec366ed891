"""Numbers that an order needs for each row: its length, or its difficulty."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from curate.buffers import list_parts, offsets_of, to_numpy
from curate.errors import SchemaError
from curate.ledger import Ledger, origin_of
from curate.schema import ORIGIN, SOURCE, is_list, user_columns
from curate.stage import Stage
from curate_train.data.sequences import IDS, SEQ_LENS

_PROMPT, _REPLIES, _REAL = "prompt_ids", ("chosen_ids", "rejected_ids", "completion_ids"), "attention_mask"


class Measure(Protocol):
    def columns(self, schema: pa.Schema, name: str) -> list[str] | None:
        """Those to read, or None for all. Raises a `CurateError` if the source `name` lacks them."""

    def of(self, rows: pa.RecordBatch) -> NDArray[np.float64]: ...


@dataclass(frozen=True)
class Length:
    """A row's tokens, without padding. Beside a prompt, that is all its replies or only the longest."""

    all_replies: bool

    def columns(self, schema: pa.Schema, name: str) -> list[str]:
        if SEQ_LENS in schema.names and is_list(schema.field(SOURCE).type):
            return [SEQ_LENS]  # A pack's length is known without its ids.
        found = [
            field.name for field in schema if field.name in (IDS, _PROMPT, *_REPLIES, _REAL) and is_list(field.type)
        ]
        if IDS not in found and _PROMPT not in found:
            raise SchemaError(
                f"{name}: the loader counts tokens, and found no lists of ids in {IDS} or {_PROMPT}. The columns are: "
                f"{', '.join(user_columns(schema))}. Put Tokenize in the pipeline."
            )
        return found

    def of(self, rows: pa.RecordBatch) -> NDArray[np.float64]:
        replies = [_count(rows, name) for name in _REPLIES]
        lengths = _count(rows, _PROMPT) + (np.sum if self.all_replies else np.max)(replies, axis=0)
        for better in (_count(rows, IDS), _count(rows, SEQ_LENS, add=True), _count(rows, _REAL, add=True)):
            lengths = np.where(better > 0, better, lengths)
        return np.asarray(lengths, np.float64)


TOKENS, WIDTH = Length(all_replies=True), Length(all_replies=False)


def _count(rows: pa.RecordBatch, name: str, add: bool = False) -> NDArray[np.int64]:
    if name not in rows.schema.names or not is_list(rows.column(name).type):
        return np.zeros(len(rows), np.int64)
    values, offsets = list_parts(rows.column(name))
    return np.diff(offsets_of(to_numpy(values.cast(pa.int64()).fill_null(0)))[offsets] if add else offsets)


@dataclass(frozen=True)
class Difficulty:
    column: str

    def columns(self, schema: pa.Schema, name: str) -> list[str]:
        if self.column not in schema.names:
            raise SchemaError(
                f"{name}: CurriculumIterator needs a column {self.column!r}. The columns are: "
                f"{', '.join(user_columns(schema))}. Put a difficulty scorer in the pipeline (packing leaves its "
                "column behind), pass one as difficulty=, or pass difficulty='length'."
            )
        return [self.column, *ORIGIN]

    def of(self, rows: pa.RecordBatch) -> NDArray[np.float64]:
        from curate.row_keys import numbers_in  # It needs Numba.

        try:
            return numbers_in(self, rows, self.column)
        except SchemaError as error:
            advice = "CurriculumIterator takes labels through ColumnDifficultyScorer(by, levels=)."
            raise SchemaError(f"{error} {advice}") from None


@dataclass(frozen=True, eq=False)
class Scored:
    stage: Stage
    column: str

    def columns(self, schema: pa.Schema, name: str) -> None:
        self.stage.check(pa.schema([field for field in schema if field.name != self.column]))

    def of(self, rows: pa.RecordBatch) -> NDArray[np.float64]:
        from curate.row_keys import numbers_in

        rows = rows.select([name for name in rows.schema.names if name != self.column])
        scored = self.stage.process(rows, Ledger(type(self.stage).__name__))
        if len(scored) != len(rows) or self.column not in scored.schema.names:
            raise SchemaError(
                f"{origin_of(rows, 0)}, or soon after: to give difficulties, {type(self.stage).__name__} must keep "
                f"every row and add the column {self.column!r}."
            )
        return numbers_in(self.stage, scored, self.column)
