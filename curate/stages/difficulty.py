"""Difficulty scores that need no model. Higher is harder, and a row that cannot be scored gets null."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from curate.buffers import to_arrow, to_numpy
from curate.errors import SchemaError
from curate.ledger import Ledger, origin_of
from curate.row_keys import check_tokenised, hash_columns, hash_labels, numbers_in, token_counts
from curate.schema import RESERVED, require_columns
from curate.settings import check_choice, check_columns, check_flags, refuse
from curate.stage import Stage
from curate.text.verdicts import annotated
from curate.text.view import Columns, check_text, lacks_text, pieces_of, row_texts
from curate.values import to_values
from curate_kernels.cpu.compiled import F64
from curate_kernels.cpu.word_counts import count_words
from curate_kernels.cpu.words import split_words


@dataclass(frozen=True, kw_only=True)
class _Scorer(Stage):
    column: str = "difficulty"

    def __post_init__(self) -> None:
        if not isinstance(self.column, str) or self.column in ("", *RESERVED):
            refuse(self, "column", "a column name that is not reserved")

    @property
    def runs_python(self) -> bool:
        return False

    @abstractmethod
    def _scores(self, batch: pa.RecordBatch) -> F64: ...

    def process(self, batch: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        scores = self._scores(batch)
        ledger.measure(self.column, scores)
        ledger.count("unscored", int(np.isnan(scores).sum()))
        values = pc.if_else(to_arrow(np.isnan(scores)), pa.nulls(len(batch), pa.float64()), to_arrow(scores))
        return annotated(self, batch, **{self.column: values})


@dataclass(frozen=True, kw_only=True)
class LengthDifficultyScorer(_Scorer):
    """Add `column`: the length of the row's text in words or characters, or the number of its tokens."""

    unit: Literal["words", "characters", "tokens"] = "words"
    columns: Columns = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self, "unit", ("words", "characters", "tokens"))
        check_columns(self, "columns")
        if self.unit == "tokens" and self.columns is not None:
            refuse(self, "columns", "None when unit is 'tokens', which counts the ids of the whole row")

    def check(self, schema: pa.Schema) -> None:
        if self.unit == "tokens":
            check_tokenised(self, schema, "pass unit='words'")
        else:
            check_text(self, schema, self.columns)

    def _scores(self, batch: pa.RecordBatch) -> F64:
        if self.unit == "tokens":
            return token_counts(self, batch).astype(np.float64)
        texts = row_texts(batch, self.columns)
        if self.unit == "characters":
            lengths = to_numpy(pc.utf8_length(texts))
        else:
            lengths = np.concatenate([count_words(split_words(text)).words for text in pieces_of(texts)])
        return np.where(lacks_text(batch, self.columns), np.nan, lengths)


@dataclass(frozen=True)
class ColumnDifficultyScorer(_Scorer):
    """Add `column` from the column `by`: its number, or its label's place in `levels`, which go from easy to hard.

    `higher_is_easier` negates the number, as for a pass rate.
    """

    by: str
    _: KW_ONLY
    levels: Sequence[Any] | None = None
    higher_is_easier: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.by, str):
            refuse(self, "by", "a column name")
        check_flags(self, "higher_is_easier")
        if self.levels is None:
            return
        levels = self.levels if isinstance(self.levels, list | tuple) else []
        if not levels or not all(isinstance(v, str | int | float) for v in levels) or len(set(levels)) < len(levels):
            refuse(self, "levels", "a list of different labels, such as ['easy', 'medium', 'hard']")
        if self.higher_is_easier:
            refuse(self, "higher_is_easier", "False when levels give the order")

    def check(self, schema: pa.Schema) -> None:
        require_columns(self, schema, [self.by])

    def _scores(self, batch: pa.RecordBatch) -> F64:
        if self.levels is None:
            numbers = numbers_in(self, batch, self.by)
            return 0.0 - numbers if self.higher_is_easier else numbers
        labels = hash_columns(batch, self.by)
        places = pc.index_in(to_arrow(labels), to_arrow(hash_labels([(level,) for level in self.levels])))
        known = to_numpy(places.is_valid())
        if (wrong := ~known & (labels != 0)).any():
            row = int(wrong.argmax())
            value = repr(to_values(batch.column(self.by).slice(row, 1))[0])[:60]
            raise SchemaError(
                f"{origin_of(batch, row)}: {self.by!r} is {value}, which is not in ColumnDifficultyScorer's levels."
            )
        scores = np.full(len(batch), np.nan)
        scores[known] = to_numpy(places.drop_null())
        return scores
