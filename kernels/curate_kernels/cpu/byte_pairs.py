"""Byte-pair encoding of cut text. A piece is merged once, and found in a memory afterwards."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from curate_kernels.cpu.compiled import I32, I64, U8, U64, Out, i64, inline, kernel, subroutine, u64
from curate_kernels.cpu.intrinsics import fold_product, load8
from curate_kernels.cpu.pairs import pair_table, value_of
from curate_kernels.cpu.pieces import PADDING, WHOLE, character_at, next_cut
from curate_kernels.cpu.text import KEY_A

AS_BYTES = -2  # For a character that has no token of its own.
_LONGEST_KEPT = 96
_SLOTS, _WORDS = 1 << 19, 1 << 21
_SPACE = 32


class Lead(IntEnum):
    """Which stretches of text between whole tokens get a space before them."""

    NONE = 0
    ALL = 1
    UNSPACED = 2  # Those that do not start with one.
    FIRST_UNSPACED = 3


# A memory is a hash table of places in a pool. The pool's first word says how many words are used, and its second how
# many entries there are. An entry is the piece's size, its number of ids, its bytes, and its ids.


@inline
def _word(data: U8, at: int, end: int) -> int:
    return load8(data, at) & (~u64(0) >> u64(8 * max(0, 8 - end + at)))  # type: ignore[no-any-return]


@inline
def _slot(data: U8, start: int, end: int, slots: I32, pool: U64) -> int:
    """Where the piece is, or would go."""
    mixed = u64(end - start)
    for at in range(start, end, 8):
        mixed = fold_product(mixed ^ _word(data, at, end), KEY_A)
    last = u64(len(slots) - 1)
    while slots[mixed & last]:
        entry = u64(slots[mixed & last])
        if pool[entry] == u64(end - start):
            at, entry = start, entry + u64(2)
            while at < end and pool[entry] == _word(data, at, end):
                at, entry = at + 8, entry + u64(1)
            if at >= end:
                break
        mixed += u64(1)
    return mixed & last  # type: ignore[no-any-return]


@inline
def _recall(pool: U64, entry: int, ids: I32, count: int) -> int:
    first = u64(entry + 2 + (i64(pool[u64(entry)]) + 7 >> 3))
    for place in range(i64(pool[u64(entry + 1)])):
        ids[u64(count + place)] = pool[first + u64(place)]
    return count + i64(pool[u64(entry + 1)])  # type: ignore[no-any-return]


@subroutine
def _keep(data: U8, start: int, end: int, ids: I32, first: int, stop: int, slots: I32, pool: U64) -> None:
    if 2 * i64(pool[1]) >= len(slots) or i64(pool[0]) + 4 + (end - start) + (stop - first) > len(pool):
        for slot in range(len(slots)):
            slots[slot] = 0
        pool[0] = pool[1] = 0
    entry = max(2, i64(pool[0]))
    slots[_slot(data, start, end, slots, pool)] = entry
    pool[entry], pool[entry + 1] = end - start, stop - first
    entry += 2
    for at in range(start, end, 8):
        pool[entry] = _word(data, at, end)
        entry += 1
    for place in range(first, stop):
        pool[entry] = ids[place]
        entry += 1
    pool[0], pool[1] = entry, pool[1] + u64(1)


@subroutine
def _offer(heap: I64, size: int, ranks: U64, left: int, right: int, place: int) -> int:
    """Queue the merge of two neighbours, if there is one. Low ranks come first, and then early places."""
    rank = value_of(ranks, left, right) if left >= 0 and right >= 0 else -1
    if rank < 0:
        return size
    item, at = rank << 32 | place, size
    while at and heap[(at - 1) >> 1] > item:
        heap[at] = heap[(at - 1) >> 1]
        at = (at - 1) >> 1
    heap[at] = item
    return size + 1


@inline
def _remove_least(heap: I64, size: int) -> None:
    item, at = heap[size - 1], 0
    while 2 * at + 2 < size:
        child = 2 * at + 1 + (heap[2 * at + 2] < heap[2 * at + 1])
        if heap[child] >= item:
            break
        heap[at], at = heap[child], child
    heap[at] = item


@subroutine
def _merge(ids: I32, first: int, stop: int, ranks: U64, merged: I32, links: I32, heap: I64) -> int:
    """Merge `ids[first:stop]` in place, and say where they then stop. `links` has each one's two neighbours."""
    count, size = stop - first, 0
    for place in range(count):
        links[2 * place], links[2 * place + 1] = place - 1, place + 1
        if place:
            size = _offer(heap, size, ranks, i64(ids[first + place - 1]), i64(ids[first + place]), place - 1)
    while size:
        place, token = heap[0] & 0xFFFFFFFF, i64(merged[heap[0] >> 32])
        _remove_least(heap, size)
        size -= 1
        before, other = i64(links[2 * place]), i64(links[2 * place + 1])
        if other >= count or ids[first + other] < 0:
            continue
        # As in the tokenizers library, a queued merge holds for as long as the pair there makes the same token.
        rank = value_of(ranks, ids[first + place], ids[first + other])
        if rank < 0 or merged[rank] != token:
            continue
        after = i64(links[2 * other + 1])
        ids[first + place], links[2 * place + 1], links[2 * other + 1] = token, after, count
        if before >= 0:
            size = _offer(heap, size, ranks, i64(ids[first + before]), token, before)
        if after < count:
            links[2 * after] = place
            size = _offer(heap, size, ranks, token, i64(ids[first + after]), place)
    place, stop = 0, first
    while place < count:
        ids[stop] = ids[first + place]
        place, stop = links[2 * place + 1], stop + 1
    return stop


@subroutine
def _spell(data: U8, at: int, end: int, byte_ids: I32, character_ids: I32, ids: I32, count: int) -> int:
    """The ids that merging starts from."""
    while at < end:
        point, size = character_at(data, at)
        if point < len(character_ids) and character_ids[point] != AS_BYTES:
            ids[count] = character_ids[point]
            count += 1
        else:
            for place in range(at, min(at + size, end)):
                ids[count] = byte_ids[data[place]]
                count += 1
        at += size
    return count


@kernel
def _encode(
    data: U8,
    offsets: I64,
    cuts: U8,
    wholes: I32,
    lead: int,
    byte_ids: I32,
    character_ids: I32,
    ranks: U64,
    merged: I32,
    word_slots: I32,
    word_pool: U64,
    slots: Out[I32],
    pool: Out[U64],
    links: Out[I32],
    heap: Out[I64],
    ids: Out[I32],
    bounds: Out[I64],
) -> None:
    count = 0
    for row in range(len(offsets) - 1):
        end, leads = offsets[row], lead != Lead.NONE
        while end < offsets[row + 1]:
            start, end, first = end, next_cut(cuts, end), count
            if cuts[u64(start)] == WHOLE:
                ids[count], count, leads = wholes[start], count + 1, lead == Lead.ALL or lead == Lead.UNSPACED
                continue
            spaced, leads = leads and (lead == Lead.ALL or data[start] != _SPACE), False
            entry = slots[_slot(data, start, end, slots, pool)]
            if spaced:
                ids[count], count = character_ids[_SPACE], count + 1
            elif entry:
                count = _recall(pool, entry, ids, count)
                continue
            entry = word_slots[_slot(data, start, end, word_slots, word_pool)]
            if entry:
                count = _recall(word_pool, entry, ids, count)
            else:
                count = _spell(data, start, end, byte_ids, character_ids, ids, count)
                count = _merge(ids, first, count, ranks, merged, links, heap)
            if not spaced and end - start <= _LONGEST_KEPT:
                _keep(data, start, end, ids, first, count, slots, pool)
        bounds[row + 1] = count


@kernel
def _keep_all(data: U8, offsets: I64, ids: Out[I32], slots: Out[I32], pool: Out[U64]) -> None:
    for row in range(len(ids)):
        _keep(data, offsets[row], offsets[row + 1], ids, row, row + 1, slots, pool)


class Memory(NamedTuple):
    slots: I32
    pool: U64

    @classmethod
    def empty(cls, slots: int = _SLOTS, words: int = _WORDS) -> "Memory":
        return cls(np.zeros(slots, np.int32), np.zeros(words, np.uint64))


class BytePairs:
    """`merges` has the ids of a left part, a right part and their token, in order of rank.

    A character starts as its entry in `character_ids`, or else as its bytes' entries in `byte_ids`. `words` are pieces
    that are one token whatever the merges say; they cannot go with a `lead`.
    """

    def __init__(self, byte_ids: I32, character_ids: I32, merges: I64, words: dict[bytes, int], lead: Lead) -> None:
        lefts, rights, merged = merges.T.copy()
        ranks = pair_table(lefts, rights, np.arange(len(merges)))
        offsets = np.cumsum([0, *map(len, words)])
        memory = Memory.empty(4 << len(words).bit_length(), 2 * int(offsets[-1]) + 4 * len(words) + 8)
        if words:
            data = np.frombuffer(b"".join(words) + bytes(PADDING), np.uint8)
            _keep_all(data, offsets, np.array(list(words.values()), np.int32), *memory)
        self._tables = (int(lead), byte_ids, character_ids, ranks, merged.astype(np.int32), *memory)

    def encode(self, data: U8, offsets: I64, cuts: U8, wholes: I32, memory: Memory) -> tuple[I32, I64]:
        """The rows' ids, and offsets into them. A row that cannot be encoded has `NO_ID` among its ids."""
        # Room for the worst case. Only the pages that are written take memory.
        longest = int(np.diff(offsets).max(initial=0)) + 1
        links, heap = np.empty(2 * longest, np.int32), np.empty(3 * longest, np.int64)
        ids, bounds = np.empty(2 * len(data), np.int32), np.zeros(len(offsets), np.int64)
        _encode(data, offsets, cuts, wholes, *self._tables, *memory, links, heap, ids, bounds)
        return ids[: bounds[-1]].copy(), bounds
