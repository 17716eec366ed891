"""From places in a text to places in its ids, without offsets, which tokenizers 1.0 does not give."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from curate.buffers import string_parts, to_arrow
from curate.tokens.encoder import Encoder, Ids

Span = tuple[int, int]


def shared_length(a: NDArray[np.int32], b: NDArray[np.int32]) -> int:
    most = min(len(a), len(b))
    differences = np.flatnonzero(a[:most] != b[:most])
    return int(differences[0]) if len(differences) else most


def spans_by_spelling(
    encoder: Encoder, texts: pa.Array, ids: Ids, spans: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """For each span of bytes in all the texts, the tokens that hold any of it; and the rows for which that is sure."""
    from curate_kernels.cpu.spelling import token_starts  # Late, as training imports this module and needs no Numba.

    starts, fits = token_starts(*string_parts(texts), *ids, *string_parts(encoder.spellings), encoder.is_added)
    found = starts.searchsorted(spans)
    found[:, 0] -= starts[found[:, 0]] > spans[:, 0]
    return found, fits


def token_spans(encoder: Encoder, texts: list[str], ids: Ids, spans: Sequence[Sequence[Span]]) -> list[list[Span]]:
    """For each span of characters, the tokens that hold any of it."""
    column = to_arrow(texts)
    cuts = [
        start + (cut if text.isascii() else len(text[:cut].encode()))
        for text, start, own in zip(texts, string_parts(column)[1].tolist(), spans, strict=False)
        for span in own
        for cut in span
    ]
    found, fits = spans_by_spelling(encoder, column, ids, np.array(cuts, np.int64).reshape(-1, 2))
    counts = list(map(len, spans))
    pairs = map(tuple, (found - np.repeat(ids.offsets[:-1], counts)[:, None]).tolist())
    results = [list(islice(pairs, count)) for count in counts]
    for row in np.flatnonzero(~fits).tolist():
        results[row] = _by_prefixes(encoder, texts[row], ids.row(row), spans[row])
    return results


def _by_prefixes(encoder: Encoder, text: str, ids: NDArray[np.int32], spans: Sequence[Span]) -> list[Span]:
    """For tokens that do not spell the text, as after a normalizer: encode the text up to each place, and compare."""
    cuts = sorted({cut for span in spans for cut in span} - {len(text)})
    prefixes = encoder.encode([text[:cut] for cut in cuts])
    found = {len(text): (len(ids), len(ids))}
    for place, cut in enumerate(cuts):
        prefix = prefixes.row(place)
        shared = shared_length(prefix, ids)
        found[cut] = shared, min(len(ids), shared + (shared < len(prefix)))
    return [(found[start][0], found[end][1]) for start, end in spans]
