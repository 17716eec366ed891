"""Benchmarks as vectors, and the passages of a row that are held against them."""

import logging
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from curate.buffers import constant, list_parts, to_arrow, to_numpy
from curate.errors import InputError
from curate.leaks.fields import Fields, patterns_of
from curate.models.embed import Embedder
from curate.models.neighbours import I64, Neighbours
from curate.text.view import Columns, content_columns, strings_in

# The n-gram stage's default, by which a field counts as too short, or as an instruction that items share.
_NGRAM = 13
# A shorter line is a heading or one step of a sum. It still counts as part of its text.
MIN_LINE_BYTES = 64
_BLANK = r"\n\s*\n"


def passages(batch: pa.RecordBatch, columns: Columns) -> tuple[pa.Array, I64]:
    """Each turn or field, and each longer line and paragraph in it, with their rows. More would dilute a leak."""
    texts, owners = [to_arrow([])], [np.zeros(0, np.int64)]
    for name, rows in content_columns(batch, columns).items():
        whole, places = strings_in(batch.column(name).filter(to_arrow(rows)), system=True)
        places = np.flatnonzero(rows)[places]
        texts.append(whole)
        owners.append(places)
        for parts, offsets in map(list_parts, (pc.split_pattern(whole, "\n"), pc.split_pattern_regex(whole, _BLANK))):
            counts = np.diff(offsets)
            long = (to_numpy(pc.binary_length(parts)) >= MIN_LINE_BYTES) & np.repeat(counts > 1, counts)
            texts.append(parts.filter(to_arrow(long)))
            owners.append(np.repeat(places, counts)[long])
    return pa.concat_arrays([part.cast(pa.large_string()) for part in texts]), np.concatenate(owners)


class LeakIndex:
    """An exhaustive index: benchmarks are small, and a missed leak is costly."""

    def __init__(self, benchmarks: Mapping[str, Fields], embedder: Embedder) -> None:
        self._embedder, self._index = embedder, Neighbours(embedder.width)
        self.unmatchable: dict[str, int] = {}
        labels, start = [], 0
        for name, fields in benchmarks.items():
            patterns = patterns_of(fields, _NGRAM)
            telling = np.union1d(patterns.gram_fields, patterns.whole_fields)
            vectors, owners = embedder.each_window(fields.texts.take(to_arrow(telling)))
            if not len(owners):
                raise InputError(
                    f"The benchmark {name!r} would remove nothing: its items are too short, or "
                    f"{embedder.model.name} does not know their script."
                )
            self._index.add(vectors, telling[owners] + start)
            self.unmatchable[name] = patterns.item_count - len(np.unique(fields.items[telling[owners]]))
            labels.append(fields.labels.append_column("benchmark", constant(name, len(fields.labels))))
            start += len(fields.labels)
        self.labels = pa.concat_tables(labels).combine_chunks()

    def warn(self) -> None:
        for name, count in self.unmatchable.items():
            if count:
                message = "%s: %d of its items are too short to be looked for, or in a script that the model lacks."
                logging.getLogger("curate").warning(message, name, count)

    def nearest(self, batch: pa.RecordBatch, columns: Columns) -> tuple[NDArray[np.float64], I64]:
        """For each row, the highest cosine of a passage with a field, and that field. NaN if nothing was compared."""
        texts, rows = passages(batch, columns)
        coded = texts.dictionary_encode()  # A system prompt is embedded once.
        vectors, owners = self._embedder.each_window(coded.dictionary)
        cosines, fields = _best(*self._index.nearest(vectors), owners, len(coded.dictionary))
        codes = to_numpy(coded.indices)
        cosines, fields = _best(cosines[codes], fields[codes], rows, len(batch))
        return np.where(np.isfinite(cosines), cosines, np.nan), fields


def _best(cosines: NDArray[np.float64], fields: I64, owners: I64, count: int) -> tuple[NDArray[np.float64], I64]:
    order = np.lexsort((fields, -cosines, owners))
    present, firsts = np.unique(owners[order], return_index=True)
    best, chosen = np.full(count, -np.inf), np.zeros(count, np.int64)
    best[present], chosen[present] = cosines[order[firsts]], fields[order[firsts]]
    return best, chosen
