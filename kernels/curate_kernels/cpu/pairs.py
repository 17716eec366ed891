"""A fixed table from pairs of numbers to a number, for kernels to look into."""

import numpy as np

from curate_kernels.cpu.compiled import I64, U64, Out, i64, inline, kernel, u64
from curate_kernels.cpu.text import KEY_A, ONE


@inline
def _slot(table: U64, key: int) -> int:
    """Where the key is, or would go. Keys and values alternate, and 0 is no key."""
    last = u64(len(table) - 2)
    slot = (u64(key) * KEY_A >> u64(32)) & last
    while table[slot] != 0 and table[slot] != key:
        slot = (slot + u64(2)) & last
    return slot  # type: ignore[no-any-return]


@inline
def _key(left: int, right: int) -> int:
    return (u64(left) << u64(32) | u64(right)) + ONE  # type: ignore[no-any-return]


@inline
def value_of(table: U64, left: int, right: int) -> int:
    """-1 if the pair is not there."""
    return i64(table[_slot(table, _key(left, right)) + ONE]) - 1  # type: ignore[no-any-return]


@kernel
def _fill(lefts: I64, rights: I64, values: I64, table: Out[U64]) -> None:
    for index in range(len(lefts)):
        key = _key(lefts[index], rights[index])
        slot = _slot(table, key)
        table[slot], table[slot + ONE] = key, values[index] + 1


def pair_table(lefts: I64, rights: I64, values: I64) -> U64:
    """All from 0 to 2**31. Of equal pairs the last counts."""
    table = np.zeros(4 << len(lefts).bit_length(), np.uint64)
    _fill(lefts, rights, values, table)
    return table
