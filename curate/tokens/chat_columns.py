"""Usual conversations to ids, all at once. It takes only rows for which `ChatEncoder` would give the same."""

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from curate.buffers import offsets_of, string_parts, strings, to_arrow, to_numpy
from curate.chat.plain import SYSTEM, WHITE_SPACE, Mask, Turns, byte_lengths
from curate.tokens.align import spans_by_spelling
from curate.tokens.encoder import Encoder, Ids
from curate.tokens.layouts import Layout, Layouts
from curate.tokens.renderer import Renderer
from curate_kernels.cpu.pieces import WholeTokens

Numbers = NDArray[np.int64]


class EncodedTurns(NamedTuple):
    """A row that is not `done` has no ids or spans of any meaning."""

    done: Mask
    ids: Ids
    spans: Numbers  # The start and end of each of the assistant's turns, as places in `ids.values`.
    span_offsets: Numbers


class ChatColumns:
    def __init__(self, encoder: Encoder, renderer: Renderer, controls: Collection[str]) -> None:
        self._encoder, self._layouts, self._controls = encoder, Layouts(renderer), frozenset(controls)

    def encode(self, turns: Turns, wanted: Mask, prompt: bool = False) -> EncodedTurns:
        groups = self._groups(turns, wanted & turns.are_usual(), prompt)
        texts, edges, span_offsets = _rendered(turns, groups)
        ids = self._encoder.encode(texts)
        spans, done = spans_by_spelling(self._encoder, texts, ids, edges)
        return EncodedTurns(done & (byte_lengths(texts) > 0), ids, spans, span_offsets)

    def _groups(self, turns: Turns, wanted: Mask, prompt: bool) -> list[tuple[Layout, Numbers]]:
        """The rows that each layout holds for."""
        rows = np.flatnonzero(wanted)
        shapes = 2 * turns.lengths[rows] + (turns.roles[turns.offsets[rows]] == SYSTEM)
        found = {shape: self._layouts.get(shape // 2, bool(shape % 2), prompt) for shape in np.unique(shapes).tolist()}
        layouts = {shape: layout for shape, layout in found.items() if layout is not None}
        if not layouts:
            return []
        sought = self._controls.union(*(layout.sought for layout in layouts.values()))
        unusual = _finder(sought).are_in(*string_parts(turns.contents))
        trimmed = pc.utf8_trim(turns.contents, characters=WHITE_SPACE)
        for opening in set().union(*(layout.openings for layout in layouts.values())):
            starts = pc.starts_with(trimmed, opening)
            unusual |= to_numpy(starts.fill_null(False) if starts.null_count else starts)
        fits = turns.in_each_row(unusual)[rows] == 0
        is_bare = turns.in_each_row(byte_lengths(trimmed) != byte_lengths(turns.contents))[rows] == 0
        return [(each, rows[(shapes == n) & fits & (is_bare | each.takes_margins)]) for n, each in layouts.items()]


@lru_cache(maxsize=8)
def _finder(sought: frozenset[str]) -> WholeTokens:
    return WholeTokens({words.encode(): 0 for words in sought})


def _rendered(turns: Turns, groups: list[tuple[Layout, Numbers]]) -> tuple[pa.Array, Numbers, Numbers]:
    """A text for each row, the byte places of the turns in them all, and offsets into those. Other rows get no text."""
    trims = sorted({slot[1:] for layout, _ in groups for slot in layout.slots})
    literals = [literal for layout, _ in groups for literal in layout.literals]
    pool = pa.concat_arrays([*(_trimmed(turns.contents, *trim) for trim in trims), to_arrow(literals)])
    parts, spans = np.zeros((2, len(turns.lengths)), np.int64)
    for layout, rows in groups:
        parts[rows], spans[rows] = 2 * len(layout.slots) + 1, len(layout.edges) // 2
    part_offsets, span_offsets = offsets_of(parts), offsets_of(spans)
    picks = np.empty(part_offsets[-1], np.int64)
    owners, places = np.empty((2, 2 * span_offsets[-1]), np.int64)
    first = len(pool) - len(literals)
    for layout, rows in groups:
        own = part_offsets[rows, None] + np.arange(2 * len(layout.slots) + 1)
        slots = [trims.index(slot[1:]) * len(turns.contents) + slot.message for slot in layout.slots]
        picks[own[:, ::2]] = first + np.arange(len(layout.literals))
        picks[own[:, 1::2]] = turns.offsets[rows, None] + np.array(slots, np.int64)
        first += len(layout.literals)
        edges = 2 * span_offsets[rows, None] + np.arange(len(layout.edges))
        owners[edges] = own[:, [2 * literal for literal, _ in layout.edges]]
        places[edges] = [len(layout.literals[literal][:place].encode()) for literal, place in layout.edges]
    data, offsets = string_parts(pool.take(to_arrow(picks)))
    return strings(data, offsets[part_offsets]), (offsets[owners] + places).reshape(-1, 2), span_offsets


def _trimmed(texts: pa.Array, left: str, right: str) -> pa.Array:
    texts = pc.utf8_ltrim(texts, characters=left) if left else texts
    return pc.utf8_rtrim(texts, characters=right) if right else texts
