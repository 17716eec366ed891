"""Cuts UTF-8 text into the pieces that a tokenizer encodes one by one.

Each step refines `cuts`, which has a byte for each byte of the text: 0 within a piece, and at a piece's start `PIECE`,
or `WHOLE` if the piece is one token. That token's id is then in `wholes`, at the same place.
"""

from collections.abc import Mapping

import numpy as np

from curate_kernels.cpu.compiled import I32, I64, U8, U16, U64, Bools, Out, inline, kernel, u64
from curate_kernels.cpu.intrinsics import load8, lowest_bit
from curate_kernels.cpu.pairs import pair_table, value_of

PIECE, WHOLE = 1, 2
NO_ID = -1  # Stands for what the caller must encode in another way.
PADDING = 8  # Of the text and of the cuts, which are read eight bytes at a time.
BLOCK_BITS = 8
_NO_TOKEN = -2


def uncut(text: U8, offsets: I64) -> tuple[U8, U8, I32]:
    """The padded text, cuts between its rows alone, and room for the ids."""
    data = np.concatenate([text, np.zeros(PADDING, np.uint8)])
    cuts = np.zeros(len(data), np.uint8)
    cuts[offsets] = PIECE
    return data, cuts, np.empty(len(data), np.int32)


@inline
def character_at(data: U8, at: int) -> tuple[int, int]:
    """The code point, and its size in bytes."""
    lead = np.int64(data[u64(at)])
    if lead < 0x80:
        return lead, 1  # type: ignore[return-value]
    size = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
    point = lead & (0x7F >> size)
    for place in range(1, size):
        point = point << 6 | data[u64(at + place)] & 0x3F
    return min(point, 0x10FFFF), size  # type: ignore[return-value]


@inline
def next_cut(cuts: U8, start: int) -> int:
    at = start + 1
    while not load8(cuts, at):
        at += 8
    return at + (lowest_bit(load8(cuts, at)) >> 3)  # type: ignore[no-any-return]


@kernel
def mark_blocks(data: U8, seen: Out[Bools]) -> None:
    """Note the blocks of code points that the text has, other than ASCII's."""
    at = 0
    while at < len(data) - PADDING:
        if load8(data, at) & u64(0x8080808080808080):
            point, size = character_at(data, at)
            seen[point >> BLOCK_BITS] = True
            at += size
        else:
            at += 8


@kernel
def cut_matches(
    data: U8, symbols: U8, moves: U16, width: int, keeps_gaps: bool, cuts: Out[U8], wholes: Out[I32]
) -> None:
    """Cut around each match of an automaton that never matches nothing.

    `symbols` has each code point's symbol, and symbol 0 is a piece's end. The entry of `moves` at a state plus a symbol
    is the next state, doubled, plus 1 if a match ends before that symbol. States are multiples of `width`: 0 is dead,
    and the next one is the first.
    """
    start = 0
    while start < len(data) - PADDING:
        limit = next_cut(cuts, start)
        if cuts[start] == WHOLE:
            start = limit
        while start < limit:
            at, end, state = start, start, width
            while state:
                point, size = character_at(data, at)
                move = moves[u64(state + (symbols[u64(point)] if at < limit else 0))]
                end = at if move & 1 else end
                at, state = at + size, move >> 1
            if end > start:
                cuts[u64(start)] = PIECE
            else:
                end = start + character_at(data, start)[1]
                if keeps_gaps:
                    start = end
                    continue
                cuts[start], wholes[start] = WHOLE, NO_ID
            if end < limit:
                cuts[u64(end)] = PIECE
            start = end


@kernel
def _cut_tokens(data: U8, opens: Bools, edges: U64, ids: I32, cuts: Out[U8], wholes: Out[I32]) -> None:
    start = 0
    while start < len(data) - PADDING:
        limit = next_cut(cuts, start)
        if cuts[start] == WHOLE:
            start = limit
        while start < limit:
            if not opens[data[u64(start)]]:
                start += 1
                continue
            at, end, node = start, start + 1, 0
            while at < limit:
                at, node = at + 1, value_of(edges, node, data[at])
                if node < 0:
                    break
                if ids[node] != _NO_TOKEN:
                    cuts[start], wholes[start], end = WHOLE, ids[node], at
            if cuts[start] == WHOLE and end < limit:
                cuts[end] = PIECE
            start = end


class WholeTokens:
    """Finds tokens that stand for themselves wherever they are: the leftmost, and of those the longest."""

    def __init__(self, tokens: Mapping[bytes, int]) -> None:
        edges: dict[tuple[int, int], int] = {}
        ends = {}
        for token, number in tokens.items():
            node = 0
            for byte in token:
                node = edges.setdefault((node, byte), len(edges) + 1)
            ends[node] = number
        self._ids = np.full(len(edges) + 1, _NO_TOKEN, np.int32)
        self._ids[list(ends)] = list(ends.values())
        nodes, labels = np.array(list(edges), np.int64).T.copy()
        self._edges = pair_table(nodes, labels, np.arange(1, len(edges) + 1))
        self._opens = np.isin(np.arange(256), labels[nodes == 0])

    def cut(self, data: U8, cuts: U8, wholes: I32) -> None:
        _cut_tokens(data, self._opens, self._edges, self._ids, cuts, wholes)

    def are_in(self, text: U8, offsets: I64) -> Bools:
        """Whether each row has any."""
        data, cuts, wholes = uncut(text, offsets)
        self.cut(data, cuts, wholes)
        return np.diff(np.flatnonzero(cuts == WHOLE).searchsorted(offsets)) > 0
