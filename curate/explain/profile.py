"""What an unknown input holds, in words, and a pipeline to start from."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from curate.buffers import constant, to_arrow, to_numpy
from curate.errors import InputError
from curate.explain.duplicates import Estimate, estimate
from curate.explain.overview import columns, extent, files
from curate.explain.sampling import sample_of
from curate.explain.starter import Shape, definition, reasons_of, shape_of, tried
from curate.explain.wording import brief, counted, percent, some, table
from curate.io.rejects import UNREADABLE
from curate.schema import LINE, SOURCE, with_column
from curate.stages.language import LanguageFilter
from curate.text.view import kinds_of, lacks_text, pieces_of, row_texts
from curate.values import concat
from curate_kernels.cpu.word_counts import count_words
from curate_kernels.cpu.words import split_words

_KINDS = {
    "messages": "conversations",
    "chosen": "preference pairs",
    "completion": "unpaired preferences",
    "text": "documents",
    "prompt": "prompts",
}
_MAX_NAMED_FILES = 200
_SHAPE_ROWS, _LANGUAGE_ROWS = 64, 1000
_QUANTILES = {"least": 0, "10%": 0.1, "median": 0.5, "90%": 0.9, "99%": 0.99, "most": 1}


class Profile:
    def __init__(self, paths: Sequence[str], settings: dict[str, Any], budget: int | None = None) -> None:
        self._paths, self._given = paths, settings
        self.sample = sample = sample_of(paths, settings, budget)
        if not sample.batches:
            causes = [*sample.refused.values(), *sample.unreadable][:3]
            raise InputError(" ".join(causes) or f"{some(paths)}: holds no rows.")
        rows = concat(sample.batches)
        self._sources = rows.column(SOURCE)
        rows = with_column(rows, SOURCE, constant("sample", len(rows)))
        self.rows = with_column(rows, LINE, to_arrow(np.arange(len(rows))))
        self.shape: Shape = shape_of(_spread(self.rows, _SHAPE_ROWS))
        self.shaped, self._unshaped = tried(self.rows, [self.shape.formatter] if self.shape.formatter else [])
        self._textless = 0
        if self.shape.has_text and len(self.shaped):
            lacking = lacks_text(self.shaped, self.shape.columns)
            self.shaped, self._textless = self.shaped.filter(to_arrow(~lacking)), int(lacking.sum())

    def lines(self) -> Iterator[str]:
        sections = {
            "Files": files(self.sample, self._given),
            "Rows": extent(self.sample),
            "Columns": columns(self.rows),
            "Shape": self._shape(),
            "Lengths": self._lengths(),
            "Languages": self._languages(),
            "Duplicates": self._duplicates(),
        }
        for title, lines in sections.items():
            if listed := [f"  {line}" for line in lines]:
                yield from (title, *listed, "")

    def _shape(self) -> Iterator[str]:
        shape, total = self.shape, len(self.rows)
        if not shape.has_text:
            yield "No column holds text."
        elif shape.columns:
            yield f"Taken as documents, with their text in {some([brief(name) for name in shape.columns])}"
            if shape.refusal:
                yield f"InstructionDataFormatter would drop most rows, as {shape.refusal}"
        else:
            kinds = {_KINDS[kind]: int(rows.sum()) for kind, rows in kinds_of(self.shaped).items()}
            how = "InstructionDataFormatter gives " if shape.formatter else ""
            yield how + ", ".join(f"{count:,} {kind}" for kind, count in kinds.items())
        if shape.formatter and shape.formatter.settings:
            yield f"That takes a guess: columns={shape.formatter.settings['columns']!r}"
        for reason, count in reasons_of(self._unshaped).most_common():
            yield f"It drops {counted(count, 'row')} ({percent(count / total)}) as {reason}"
        if self._textless:
            rows = f"{counted(self._textless, 'row')} ({percent(self._textless / total)})"
            yield f"No such text is in {rows}, which the figures below leave out"
        if 10 * (self._textless + len(self._unshaped)) > total and self.sample.files_read > 1:
            yield "If the files hold different kinds of data, inspect each kind on its own."

    @property
    def _has_text(self) -> bool:
        return self.shape.has_text and len(self.shaped) > 0

    def _lengths(self) -> Iterator[str]:
        if not self._has_text:
            return
        texts = row_texts(self.shaped, self.shape.columns)
        words = np.concatenate([count_words(split_words(piece)).words for piece in pieces_of(texts)])
        measures = {"characters": to_numpy(pc.utf8_length(texts)), "words": words.round().astype(np.int64)}
        quantiles = {name: np.quantile(v, list(_QUANTILES.values()), method="nearest") for name, v in measures.items()}
        rows = [("", *_QUANTILES), *((name, *(f"{v:,}" for v in values)) for name, values in quantiles.items())]
        yield from (line[2:] for line in table(rows))

    def _languages(self) -> Iterator[str]:
        if not self._has_text:
            return
        texts = row_texts(_spread(self.shaped, _LANGUAGE_ROWS), self.shape.columns, rejected=False)
        rows = LanguageFilter(annotate=True)(pa.table({"text": texts}))
        counts = Counter(code or "und" for code in rows.column("language").to_pylist())
        shares = some([f"{code} {percent(count / len(rows))}" for code, count in counts.most_common()], 8)
        yield shares + f", going by {len(rows):,} rows" * (len(rows) < len(self.shaped))

    @cached_property
    def duplicates(self) -> tuple[Estimate, Estimate] | None:
        """The exact ones, and those with the near ones."""
        if not len(self.shaped) or not (calls := self.shape.deduplicators()):
            return None
        places = to_numpy(self.shaped.column(LINE))
        stretches = np.concatenate(self.sample.stretches)[places]
        _, dropped = tried(with_column(self.shaped, LINE, to_arrow(np.arange(len(places)))), calls)
        share = 1 if self.sample.is_whole else min(1, len(self.rows) / self.sample.rows)
        exact, both = (
            estimate(dropped.filter(pc.ends_with(dropped["reason"], ending)), stretches, share)
            for ending in ("exact_duplicate", "_duplicate")
        )
        return exact, both._replace(likely=max(exact.likely, both.likely))

    def _duplicates(self) -> Iterator[str]:
        if self.duplicates is None:
            return
        sample = self.sample
        named = list(zip(("Exact", "Exact or near"), self.duplicates, strict=True))[: 1 + self.shape.has_text]
        for name, found in named:
            if sample.is_whole:
                yield f"{name}: {percent(found.seen)} of the rows"
            elif not sample.is_counted or not found.seen:
                yield f"{name}: {percent(found.seen)} within the sample, and perhaps far more in all"
            elif self.is_random:
                span = f"from {percent(found.seen)}, as within the sample, to {percent(found.most)}"
                yield f"{name}: roughly {percent(found.likely)} ({span})"
            else:
                guess = f"roughly {percent(found.likely)} if the rows are in random order"
                yield f"{name}: {percent(found.seen)} within the sample; {guess}"
        if not sample.is_whole:
            yield "A sample misses the twins outside it, so only a run gives the true share."

    @property
    def is_random(self) -> bool:
        """Whether nearly all rows were drawn a few at a time."""
        return 20 * self.sample.in_runs < len(self.rows)

    def _paths_to_read(self) -> Sequence[str]:
        sample, paths = self.sample, list(self._paths)
        if any(listed.split for listed in sample.listed):  # Named one by one, a run's parts would lose their splits.
            return paths
        names = [listed.name for listed in sample.listed if listed.name not in sample.refused]
        if sample.refused and len(sample.listed) <= _MAX_NAMED_FILES:
            paths = names
        fitting = self._sources.take(self.shaped.column(LINE)).unique().to_pylist()
        # A run checks its columns on the first rows. A file that is named twice is read once.
        if names and fitting and names[0] not in fitting and len(fitting) < len(self._sources.unique()):
            paths = list(dict.fromkeys([fitting[0], *paths]))
        return [f"./{path}" if path.startswith("~") and path in names else path for path in paths]

    def definition(self) -> Iterator[str]:
        sample, shape = self.sample, self.shape
        calls = [shape.formatter] if shape.formatter else []
        if self._has_text:
            reasons = reasons_of(tried(self.shaped, [shape.filter()])[1])
            share = reasons.total() / len(self.shaped)
            remark = f"{'Would drop' if share > 0.5 else 'Drops'} {percent(share)} of the sample"
            remark += f", most often as {reasons.most_common(1)[0][0]}." if reasons else "."
            calls.append(replace(shape.filter(), remark=remark, off=share > 0.5))
        settings = sample.settings | ({"on_error": "skip"} if sample.skipped[UNREADABLE] else {})
        paths = self._paths_to_read()
        if sample.refused and len(sample.listed) <= _MAX_NAMED_FILES and paths != list(self._paths):
            yield "# This leaves out the files that cannot be read."
        elif sample.refused:
            yield "# First mend or move the files that cannot be read: they stop the run."
        yield from definition(paths, settings, [*calls, *shape.deduplicators()])


def _spread(rows: pa.RecordBatch, count: int) -> pa.RecordBatch:
    return rows.take(to_arrow(np.sort(np.random.default_rng(0).permutation(len(rows))[:count])))
