"""Where tokens stand in their text, and how far two rows of ids agree."""

import numpy as np

from curate_kernels.cpu.compiled import I32, I64, U8, Bools, Out, kernel, u64

_SPACE = 32


@kernel
def _place(
    data: U8,
    offsets: I64,
    ids: I32,
    bounds: I64,
    letters: U8,
    spelt: I64,
    added: Bools,
    out: Out[I64],
    fits: Out[Bools],
) -> None:
    for row in range(len(offsets) - 1):
        at, end, opens, differs = offsets[row], offsets[row + 1], True, 0
        for token in range(bounds[row], bounds[row + 1]):
            number = u64(ids[u64(token)])
            first, stop = spelt[number], spelt[number + u64(1)]
            # SentencePiece puts a space before a text, and may after an added token.
            if opens and first < stop and letters[first] == _SPACE and at < end and data[at] != _SPACE:
                first += 1
            size = min(stop - first, end - at)
            differs |= stop - first - size
            for place in range(size):
                differs |= data[u64(at + place)] ^ letters[u64(first + place)]
            out[u64(token)], at, opens = at, at + size, added[number]
        fits[row] = not differs and at == end


def token_starts(
    data: U8, offsets: I64, ids: I32, bounds: I64, letters: U8, spelt: I64, added: Bools
) -> tuple[I64, Bools]:
    """The byte at which each token starts, then the end of all; and whether each row's tokens do spell its text.

    `letters` and `spelt` hold the bytes of each id, and `added` says which are added tokens. The starts never fall.
    """
    starts, fits = np.empty(len(ids) + 1, np.int64), np.empty(len(offsets) - 1, bool)
    _place(data, offsets, ids, bounds, letters, spelt, added, starts, fits)
    starts[-1] = len(data)
    return starts, fits


@kernel
def _share(left: I32, left_bounds: I64, right: I32, right_bounds: I64, shared: Out[I64]) -> None:
    for row in range(len(shared)):
        a, b = left_bounds[row], right_bounds[row]
        while a < left_bounds[row + 1] and b < right_bounds[row + 1] and left[a] == right[b]:
            a, b = a + 1, b + 1
        shared[row] = a - left_bounds[row]


def shared_lengths(left: I32, left_bounds: I64, right: I32, right_bounds: I64) -> I64:
    """For each pair of rows, the length of the start that they have in common."""
    shared = np.empty(len(left_bounds) - 1, np.int64)
    _share(left, left_bounds, right, right_bounds, shared)
    return shared
