"""Removal of rows that say the same in other words."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
import pyarrow as pa

from curate.buffers import to_arrow, to_numpy
from curate.deciders.twins import drop_duplicates
from curate.engine.corpus import Corpus, Verdicts
from curate.ledger import Ledger
from curate.models.loading import need
from curate.models.stage import EmbeddingStage, only
from curate.models.twins import IS_COPY, READABLE, SIMILARITY, as_keys, semantic_twins
from curate.settings import check_number
from curate.stage import CorpusStage
from curate.text.verdicts import annotated, flagged
from curate.text.view import NO_TEXT, lacks_text, row_texts, with_text

REASON = "semantic_duplicate"


@dataclass(frozen=True)
class SemanticDeduplicator(EmbeddingStage, CorpusStage):
    """Drop each row whose embedding has a cosine of at least `threshold` with that of an earlier row that is kept.

    In a large corpus, a row is looked for in the `probes` nearest cells of the index; with None, among all kept rows.
    The means of long texts look alike, so two of those must also be closer than chance would make them.
    """

    threshold: float = 0.95
    _: KW_ONLY
    probes: int | None = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "probes", low=1, whole=True, optional=True)

    def check(self, schema: pa.Schema) -> None:
        super().check(schema)
        need("faiss")

    def process(self, batch: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        return batch if self.annotate else with_text(batch, self.columns, ledger)

    def keys(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return as_keys(self._embedder.whole(row_texts(batch, self.columns)))

    def decide(self, corpus: Corpus) -> Verdicts:
        return semantic_twins(corpus, self.threshold, self.probes)

    def apply(self, batch: pa.RecordBatch, verdicts: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        similarity = to_numpy(verdicts.column(SIMILARITY))
        copies, empty = to_numpy(verdicts.column(IS_COPY)), lacks_text(batch, self.columns)
        ledger.measure(SIMILARITY, similarity, high=self.threshold, reason=REASON)
        ledger.count("not compared: unknown to the model", int((~to_numpy(verdicts.column(READABLE)) & ~empty).sum()))
        ledger.count("kept: long, and alike only on average", int(((similarity >= self.threshold) & ~copies).sum()))
        if not self.annotate:
            twins = verdicts.drop_columns([READABLE, IS_COPY]).filter(to_arrow(copies))
            return drop_duplicates(batch, twins, ledger, REASON)
        found, names = ~np.isnan(similarity), (SIMILARITY, "twin_source", "twin_line")
        columns = {f"semantic_{name}": only(verdicts.column(name), found) for name in names}
        return annotated(self, batch, semantic_reason=flagged({NO_TEXT: empty, REASON: copies}, ledger), **columns)
