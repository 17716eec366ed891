"""Which held-out rows are in a train split. Packs have no text, and origins miss copies, so token n-grams decide."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from curate.buffers import offsets_of
from curate_train.comparison.folders import HeldOut
from curate_train.data.sequences import Numbers, Sequences

Hashes = NDArray[np.uint64]
# A row is in the training data when this share of its n-grams is.
NGRAM, SHARE = 20, 1 / 3
# A part of a prompt that so many different sequences have, or over half of them, is a template and no leak.
_COMMON = 25
_BASE = 0x9E3779B97F4A7C15
_SIEVE_BITS = 24


def ngrams(ids: Numbers, lengths: Numbers) -> tuple[Hashes, Numbers, Numbers]:
    """Each n-gram's hash, start and end. A shorter sequence is one n-gram."""
    bounds = offsets_of(lengths)
    ends = np.arange(1, len(ids) + 1)
    starts = np.maximum(ends - NGRAM, np.repeat(bounds[:-1], lengths))
    wanted = (ends - starts == NGRAM) | (ends == np.repeat(bounds[1:], lengths))
    starts, ends = starts[wanted], ends[wanted]
    # A polynomial modulo 2**64: a window's is the difference of two running sums, moved back to the first place.
    powers, inverses = (np.full(len(ids), base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 2**64)))
    sums = np.zeros(len(ids) + 1, np.uint64)
    np.cumsum((ids + 1).astype(np.uint64) * powers, out=sums[1:])
    return (sums[ends] - sums[starts]) * inverses[starts], starts, ends


def _telling_ngrams(held_out: HeldOut) -> tuple[Hashes, Numbers]:
    """Those that are not a template's, each with its row."""
    samples = held_out.samples
    lengths = np.array([len(each.ids) for each in samples])
    hashes, starts, ends = ngrams(np.concatenate([each.ids for each in samples]), lengths)
    owners = np.searchsorted(offsets_of(lengths), starts, "right") - 1
    # Copies of a sequence count once.
    kinds: dict[bytes, int] = {}
    kind_of = np.array([kinds.setdefault(each.ids.tobytes(), len(kinds)) for each in samples])
    distinct, which = np.unique(hashes, return_inverse=True)
    spread = np.bincount(np.unique(which * len(kinds) + kind_of[owners]) // len(kinds), minlength=len(distinct))
    is_common = spread[which] >= min(_COMMON, max(2, len(kinds) // 2 + 1))
    # What is all targets stays, or a page with many near copies would pass for a template.
    targets = offsets_of(np.concatenate([each.targets for each in samples]))
    telling = ~is_common | (targets[ends] - targets[starts + 1] == ends - starts - 1)
    telling |= np.bincount(owners, telling)[owners] == 0
    return hashes[telling], held_out.row_of[owners[telling]]


def rows_seen(sets: Sequence[HeldOut], training: Iterable[Sequences]) -> list[NDArray[np.bool_]]:
    """For each set, which of its rows are in `training`. Memory grows with the sets alone."""
    telling = list(map(_telling_ngrams, sets))
    wanted = np.unique(np.concatenate([hashes for hashes, _ in telling]))
    found, sieve, shift = np.zeros(len(wanted), bool), np.zeros(1 << _SIEVE_BITS, bool), np.uint64(64 - _SIEVE_BITS)
    sieve[wanted >> shift] = True
    for batch in training:
        hashes, _, _ = ngrams(batch.ids, batch.lengths)
        hashes = hashes[sieve[hashes >> shift]]
        places = np.searchsorted(wanted, hashes).clip(max=len(wanted) - 1)
        found[places[wanted[places] == hashes]] = True
    hits = [(np.bincount(rows, found[np.searchsorted(wanted, hashes)]), np.bincount(rows)) for hashes, rows in telling]
    return [matched / total >= SHARE for matched, total in hits]
