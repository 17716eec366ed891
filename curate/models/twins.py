"""Goes through the rows in order, and finds for each the nearest row that was kept before it.

Only kept rows are indexed, so chains do not merge, and a million copies cost no more than a million searches. The rows
are cut into spans that fit in memory, and each span is held against the kept rows of the earlier ones in turn. The
cells and blocks depend on the corpus alone, so the verdicts do not depend on the spans.
"""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from curate.buffers import to_arrow, to_numpy
from curate.deciders.twins import TWIN, with_twins
from curate.engine.corpus import Corpus, Sections, Verdicts
from curate.engine.shuffle import FILE, Shuffled, table_of, write_mail
from curate.engine.spill import Spill
from curate.models.embed import Vectors, Whole
from curate.models.neighbours import I64, Neighbours, trained_centres
from curate.stage import ROW

VECTOR, NOISE, SIMILARITY, READABLE, IS_COPY = "vector", "noise", "similarity", "readable", "is_copy"
# Long twins must be this much closer than chance. The slack is for the rounding of equal vectors.
OF_CHANCE, _SLACK = 0.5, 1e-5
# Within a block all pairs are compared, and so they are in a corpus of up to EXACT_ROWS.
BLOCK, EXACT_ROWS = 256, 20_000
MAX_CELLS, SAMPLE_PER_CELL = 2048, 32
_COPIES = 6  # Of a span's vectors: its own, an earlier span's, and the index with its room to grow.
_KEPT = "kept.npy"


def as_keys(texts: Whole) -> pa.RecordBatch:
    vectors = pa.FixedSizeListArray.from_arrays(to_arrow(texts.vectors.ravel()), texts.vectors.shape[1])
    return table_of(**{VECTOR: vectors, NOISE: texts.noise})


def _vectors(keys: Spill, rows: I64) -> Vectors:
    return to_numpy(keys.take(rows, [VECTOR]).column(VECTOR).flatten()).reshape(len(rows), -1)


def _noise(keys: Spill, rows: I64) -> Any:
    return to_numpy(keys.take(rows, [NOISE]).column(NOISE))


def semantic_twins(corpus: Corpus, threshold: float, probes: int | None) -> Verdicts:
    """A verdict on every row. One with no neighbour is its own twin, at a similarity of NaN."""
    count, centres = corpus.num_rows, None
    if probes is not None and count > EXACT_ROWS:
        cells = min(MAX_CELLS, math.isqrt(count))
        chosen = np.random.default_rng(0).choice(count, min(count, cells * SAMPLE_PER_CELL), replace=False)
        sample = _vectors(corpus.keys, np.sort(chosen))
        sample = sample[sample.any(1)]
        centres = trained_centres(sample, min(cells, len(sample))) if len(sample) else None
    row_bytes = _COPIES * _vectors(corpus.keys, np.arange(1)).nbytes + 12 * min(probes or 1, MAX_CELLS)
    size = max(1, corpus.budget // (row_bytes * BLOCK)) * BLOCK
    search = _Search(corpus.keys, corpus.to_sections, centres, probes or 1, threshold)
    folders: list[Path] = []
    for start in range(0, count, size):
        span = range(start, min(count, start + size))
        [done] = corpus.run(f"searching from row {start:,}", partial(search.run, tuple(folders)), [span])
        folders.append(done.folder)
    return with_twins(corpus, Shuffled(tuple(folder / FILE for folder in folders), count))


@dataclass(frozen=True)
class _Search:
    keys: Spill
    sections: Sections
    centres: Vectors | None
    probes: int
    threshold: float

    def run(self, earlier: tuple[Path, ...], span: range, folder: Path) -> dict[str, Any]:
        rows = np.arange(span.start, span.stop)
        vectors = _vectors(self.keys, rows)
        new_index = partial(Neighbours, vectors.shape[1], self.centres, self.probes)
        index = new_index()
        blocks = [slice(start, start + BLOCK) for start in range(0, len(rows), BLOCK)]
        probes = [index.probes(vectors[block]) for block in blocks]
        best, twins, readable = np.full(len(rows), -np.inf), rows.copy(), np.asarray(vectors.any(1))

        def look_in(index: Neighbours, number: int) -> None:
            block = blocks[number]
            found, numbers = index.nearest(vectors[block], probes[number])
            closer = readable[block] & (found > best[block])
            best[block][closer], twins[block][closer] = found[closer], numbers[closer]

        for path in earlier:
            numbers, cells = np.load(path / _KEPT)
            if len(numbers):
                index.add(_vectors(self.keys, numbers), numbers, cells)
                for number in range(len(blocks)):
                    look_in(index, number)
                index = new_index()
        copies = np.zeros(len(rows), bool)
        for number, block in enumerate(blocks):
            look_in(index, number)
            copies[block] = self._settle(vectors[block], rows[block], readable[block], best[block], twins[block])
            kept = readable[block] & ~copies[block]
            index.add(vectors[block][kept], rows[block][kept], probes[number].cells[kept, 0])
        kept = readable & ~copies
        np.save(folder / _KEPT, [rows[kept], np.concatenate([each.cells[:, 0] for each in probes])[kept]])
        similarity = np.where(np.isfinite(best), best, np.nan)
        verdicts = table_of(**{ROW: rows, TWIN: twins, SIMILARITY: similarity, READABLE: readable, IS_COPY: copies})
        return write_mail(folder / FILE, self.sections.send(verdicts, by=TWIN))

    def _settle(self, vectors: Vectors, rows: I64, readable: Any, best: Any, twins: I64) -> Any:
        """Each row that is kept, in order, becomes the twin of the later ones in its block to which it is nearest.

        Returns which rows are copies.
        """
        noise, copies = _noise(self.keys, rows), np.zeros(len(rows), bool)
        wide = vectors.astype(np.float64)
        pairs = np.where(readable, (wide @ wide.T).round(6), -np.inf)
        for place in np.flatnonzero(readable).tolist():
            copies[place] = best[place] >= self.threshold and self._beats_chance(
                best[place], noise[place], twins[place]
            )
            if not copies[place]:
                closer = np.flatnonzero(pairs[place, place + 1 :] > best[place + 1 :]) + place + 1
                best[closer], twins[closer] = pairs[place, closer], rows[place]
        return copies

    def _beats_chance(self, cosine: float, noise: float, twin: int) -> bool:
        if math.isinf(noise):
            return True
        chance = (noise + _noise(self.keys, np.array([twin]))[0]) / 2
        return bool(1 - cosine <= OF_CHANCE * chance + _SLACK)
