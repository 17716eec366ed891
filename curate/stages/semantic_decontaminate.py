"""Removal of rows that give away benchmark items in other words."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from curate.buffers import to_arrow
from curate.leaks.benchmarks import matched_text, named_benchmarks, read_benchmarks
from curate.leaks.fields import Fields
from curate.ledger import Ledger
from curate.models.leaks import LeakIndex
from curate.models.stage import EmbeddingStage, only
from curate.schema import LINE, SOURCE
from curate.text.verdicts import annotated, flagged
from curate.text.view import NO_TEXT, Columns, lacks_text

REASON = "semantically_contaminated"
_DETAIL = {"benchmark": "benchmark", "item_source": SOURCE, "item_line": LINE, "field": "field"}


@dataclass(frozen=True)
class SemanticDecontaminator(EmbeddingStage):
    """Drop each row with a turn, field, paragraph or line whose cosine with an item's field reaches `threshold`.

    `benchmarks` and `fields` are as for `NGramDecontaminator`.
    """

    benchmarks: Any
    _: KW_ONLY
    threshold: float = 0.82
    fields: Columns | Mapping[str, str | Sequence[str]] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "benchmarks", named_benchmarks(self))

    @cached_property
    def _fields(self) -> dict[str, Fields]:
        return read_benchmarks(self.benchmarks, self.fields)

    @cached_property
    def _index(self) -> LeakIndex:
        return LeakIndex(self._fields, self._embedder)

    def check(self, schema: pa.Schema) -> None:
        super().check(schema)
        self._index.warn()

    def process(self, batch: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        similarity, fields = self._index.nearest(batch, self.columns)
        leaks, compared, empty = similarity >= self.threshold, ~np.isnan(similarity), lacks_text(batch, self.columns)
        items = self._index.labels.take(to_arrow(fields))
        detail = {name: to_arrow(items[label]) for name, label in _DETAIL.items()} | {"similarity": similarity}
        ledger.measure("similarity", similarity, high=self.threshold, reason=REASON)
        ledger.count("not compared: unknown to the model", int((~compared & ~empty).sum()))
        for counted in items["benchmark"].filter(to_arrow(leaks)).value_counts().to_pylist():
            ledger.count(f"in {counted['values']}", counted["counts"])
        if self.annotate:
            columns = {f"semantic_leak_{name}": only(values, compared) for name, values in detail.items()}
            reasons = flagged({NO_TEXT: empty, REASON: leaks}, ledger)
            return annotated(self, batch, semantic_leak_reason=reasons, **columns)
        ledger.record(batch, np.flatnonzero(empty), NO_TEXT)
        ledger.drop(batch, leaks, REASON, **detail)
        return batch.filter(to_arrow(~leaks & ~empty))

    def benchmark_text(self, detail: dict[str, Any]) -> str | None:
        return matched_text(self._fields, detail)
