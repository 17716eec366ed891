"""Cuts each split into runs of rows that are packed on their own."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from curate.buffers import offsets_of, to_numpy
from curate.engine.corpus import Corpus, Section, Verdicts
from curate.engine.shuffle import runs_of, table_of
from curate.io.parts import split_order
from curate.schema import SPLIT
from curate.stage import GROUP, ROW

LENGTH = "length"
_ROW_TOKENS = 16  # A row's origin and offsets take as much memory as this many tokens.


def windows(corpus: Corpus, tokens: int) -> Verdicts:
    """A split's windows are of equal size, so that none is tiny."""
    totals: Counter[str] = Counter()
    before = []
    for own in corpus.map(_totals, corpus.sections):
        before.append({name: totals[name] for name in own})
        totals.update(own)
    layout, used = {}, 0
    for name in sorted(totals, key=split_order):
        count = -(-totals[name] // tokens)
        layout[name] = (used, -(-totals[name] // count))
        used += count
    return Verdicts(partial(_numbered, layout, before))


def _by_split(section: Section) -> Iterator[tuple[str, NDArray[np.int64], NDArray[np.int64]]]:
    keys = section.keys.read()
    weights, splits = to_numpy(keys.column(LENGTH)).astype(np.int64) + _ROW_TOKENS, keys.column(SPLIT)
    for code, rows in runs_of(to_numpy(splits.indices)):
        yield splits.dictionary[code].as_py(), rows, weights[rows]


def _totals(section: Section) -> dict[str, int]:
    return {name: int(weights.sum()) for name, _, weights in _by_split(section)}


def _numbered(layout: dict[str, tuple[int, int]], before: list[dict[str, int]], section: Section) -> pa.RecordBatch:
    groups = np.empty(len(section), np.int64)
    for name, rows, weights in _by_split(section):
        first, size = layout[name]
        groups[rows] = first + (before[section.number][name] + offsets_of(weights)[:-1]) // size
    return table_of(**{ROW: np.arange(len(section)) + section.start, GROUP: groups})
