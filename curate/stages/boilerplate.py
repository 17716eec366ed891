"""Removes the lines or paragraphs that repeat across the corpus."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from curate.buffers import lists, offsets_of, to_arrow, to_numpy
from curate.deciders.repeats import HASH, IS_FIRST, ROWS, repeats
from curate.deciders.shares import mixed
from curate.engine.corpus import Corpus, Verdicts
from curate.engine.shuffle import table_of
from curate.ledger import Ledger
from curate.settings import check_choice, check_columns, check_flags, check_number
from curate.stage import ROW, CorpusStage
from curate.text.editing import EMPTIED, IDENTICAL, check_editable, made_identical
from curate.text.loose_strings import loose_strings, with_strings
from curate.text.passages import Passages, passages_of, without
from curate.text.rules import share
from curate.text.verdicts import annotated, flagged
from curate.text.view import NO_TEXT, Columns, check_text, lacks_text, pieces_of, with_text
from curate_kernels.cpu.compiled import I64
from curate_kernels.cpu.repetition import leaders_of
from curate_kernels.cpu.text import Text, sums

ONLY_BOILERPLATE = "only_boilerplate"


@dataclass(frozen=True, kw_only=True)
class BoilerplateRemover(CorpusStage):
    """Remove each line, or paragraph, that is in at least `min_rows` rows; with `keep_first`, not from the first.

    Code, tables, lists, headings and whatever has under `min_words` words stay. A row is dropped if it, or one of its
    messages, is left empty. With `annotate`, the text stays as it is.
    """

    min_rows: int = 10
    unit: Literal["line", "paragraph"] = "line"
    keep_first: bool = False
    min_words: int = 5
    columns: Columns = None
    annotate: bool = False

    def __post_init__(self) -> None:
        check_number(self, "min_rows", low=2, whole=True)
        check_number(self, "min_words", low=1, whole=True)
        check_choice(self, "unit", ("line", "paragraph"))
        check_flags(self, "keep_first", "annotate")
        check_columns(self, "columns")

    @property
    def runs_python(self) -> bool:
        return False

    def check(self, schema: pa.Schema) -> None:
        check_text(self, schema, self.columns)
        if not self.annotate:
            check_editable(self, schema, self.columns)

    def process(self, batch: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        return batch if self.annotate else with_text(batch, self.columns, ledger)

    def _passages(self, batch: pa.RecordBatch) -> Iterator[tuple[Text, Passages, I64]]:
        """Piece by piece, with the row of each passage."""
        texts, rows = loose_strings(batch, self.columns)
        for text in pieces_of(texts):
            passages = passages_of(text, self.unit == "paragraph", self.min_words)
            yield text, passages, rows[passages.owners]
            rows = rows[text.rows :]

    def keys(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        found = [(some.hashes[some.loose], rows[some.loose]) for _, some, rows in self._passages(batch)]
        hashes, rows = map(np.concatenate, zip(*found, strict=True))
        hashes, offsets = hashes[np.argsort(rows, kind="stable")], offsets_of(np.bincount(rows, minlength=len(batch)))
        firsts = np.flatnonzero(leaders_of(hashes, offsets) == np.arange(len(hashes)))
        return table_of(**{HASH: lists(hashes[firsts], np.searchsorted(firsts, offsets))})

    def decide(self, corpus: Corpus) -> Verdicts:
        return repeats(corpus)

    def apply(self, batch: pa.RecordBatch, verdicts: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        most, unwanted = np.ones(len(batch), np.int64), np.zeros(0, np.uint64)
        if len(verdicts):
            rows, hashes, counts, is_first = (to_numpy(verdicts.column(name)) for name in (ROW, HASH, ROWS, IS_FIRST))
            np.maximum.at(most, rows, counts)
            unwanted = mixed(hashes, rows)[(counts >= self.min_rows) & ~(is_first & self.keep_first)]
        ledger.measure("most_repeats", most, high=self.min_rows - 1)
        if not len(unwanted) and not self.annotate:
            return batch

        texts, totals = [], np.zeros((3, len(batch)), np.int64)
        lines, removed, characters = totals
        for text, passages, rows in self._passages(batch):
            cut = passages.loose & to_numpy(pc.is_in(to_arrow(mixed(passages.hashes, rows)), to_arrow(unwanted)))
            sizes = sums(passages.lines.lengths, passages.bounds)
            for total, values in zip(totals, (np.diff(passages.bounds) * cut, sizes * cut, sizes), strict=True):
                np.add.at(total, rows, values)
            texts.append(without(text, passages, cut))
        edited, emptied = with_strings(batch, self.columns, pa.concat_arrays(texts))
        failures = {
            NO_TEXT: lacks_text(batch, self.columns),
            ONLY_BOILERPLATE: (removed > 0) & (removed == characters),
            EMPTIED: emptied,
            IDENTICAL: made_identical(batch, edited),
        }
        if self.annotate:
            measures = {"boilerplate_lines": lines, "boilerplate_share": share(removed, characters)}
            return annotated(self, batch, boilerplate_reason=flagged(failures, ledger), **measures)
        failed = np.select(list(failures.values()), range(len(failures)), -1)
        for number, reason in enumerate(failures):
            rows = np.flatnonzero(failed == number)
            ledger.record(batch, rows, reason, lines=lines[rows], most_repeats=most[rows], min_rows=self.min_rows)
        kept = failed < 0
        for name, values in (("rows_edited", lines > 0), ("lines_removed", lines), ("characters_removed", removed)):
            ledger.count(name, int(values[kept].sum()))
        return edited if kept.all() else edited.filter(to_arrow(kept))
