"""Files as blocks of whole lines. NumPy does the scanning, so other threads keep running."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from curate.buffers import offsets_of, to_arrow
from curate.io.files import File, Piece, open_bytes
from curate.io.origins import grouped, with_origin
from curate.io.rejects import Rejects, bad_line, over_limit, too_long
from curate.io.stores import is_url

LF, CR = 10, 13
# Each batch costs every stage some milliseconds of Python, which half this size makes a tenth of a fast job.
BLOCK_BYTES = 8 << 20
_SCAN_BYTES = 1 << 19  # Stays in the cache between the comparison and the search.
_SKIPPABLE = 8  # A line of this many times the limit may have no end, so it is not even skipped.


class Span(NamedTuple):
    source: str
    first_line: int
    lines: int


@dataclass(frozen=True)
class Lines:
    """Lines from one file or several. Line i is `data[offsets[i]:offsets[i + 1]]`, and ends in a line feed."""

    data: NDArray[np.uint8]
    offsets: NDArray[np.int64]
    spans: list[Span]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def line(self, index: int) -> bytes:
        return self.data[self.offsets[index] : self.offsets[index + 1]].tobytes()

    def ends(self) -> NDArray[np.int64]:
        """Where each line stops, before its LF or CRLF."""
        ends = self.offsets[1:] - 1
        ends -= self.data[ends - 1] == CR
        return ends

    def origin(self, index: int) -> tuple[str, int]:
        for span in self.spans:
            if index < span.lines:
                break
            index -= span.lines
        return span.source, span.first_line + index

    def label(self, batch: pa.RecordBatch, indices: NDArray[np.int64]) -> pa.RecordBatch:
        """Add origins to the rows that were made of these lines."""
        sources, first_lines, counts = zip(*self.spans, strict=True)
        starts = offsets_of(np.array(counts))
        spans = np.searchsorted(starts, indices, "right") - 1
        numbers = indices + (np.array(first_lines, np.int64) - starts[:-1])[spans]
        return with_origin(batch, to_arrow(list(sources)).take(to_arrow(spans)), to_arrow(numbers))


def read_lines(pieces: Iterable[Piece], rejects: Rejects) -> Iterator[Lines]:
    """Small files are joined before they are parsed, which costs much less than joining their batches."""
    everything = chain.from_iterable(blocks_of(piece, rejects) for piece in pieces)
    for blocks in grouped(everything, lambda block: len(block.data), BLOCK_BYTES):
        if len(blocks) == 1:
            yield blocks[0]
        else:
            data = np.concatenate([block.data for block in blocks])
            yield Lines(data, _line_offsets(data), [span for block in blocks for span in block.spans])


def blocks_of(piece: Piece, rejects: Rejects) -> Iterator[Lines]:
    name, line = piece.file.name, piece.first_line
    for data, offsets in _whole_lines(piece):
        if offsets is not None:
            yield Lines(data, offsets, [Span(name, line, len(offsets) - 1)])
            line += len(offsets) - 1
        elif len(data):
            rejects.oversize(name, line, data.tobytes())
            line += 1
        else:
            raise bad_line(name, line - 1, f"{too_long()} It is too long even to skip.")


def _whole_lines(piece: Piece) -> Iterator[tuple[NDArray[np.uint8], NDArray[np.int64] | None]]:
    """Bytes with their line offsets. With no offsets, the start of a line over the limit; or nothing, if it goes on."""
    left = None if piece.stop is None else piece.stop - piece.start
    step = min(BLOCK_BYTES, piece.size // (piece.size // BLOCK_BYTES + 1) + 4096)
    rest = np.empty(0, np.uint8)
    long_line: list[NDArray[np.uint8]] = []  # The blocks in which no line ended.
    length, is_first = 0, not piece.start
    with open_bytes(piece.file, piece.start) as stream:
        if left is not None:
            left -= stream.tell() - piece.start
        done = False
        while not done:
            wanted = step if left is None else min(step, left)
            data = np.empty(len(rest) + wanted + 1, np.uint8)
            data[: len(rest)] = rest
            count = stream.readinto(data.data[len(rest) : -1])
            data = data[: len(rest) + count + 1]
            left = None if left is None else left - count
            done = count < wanted or left == 0
            data = _end_last_line(data, bool(length)) if done else data[:-1]
            offsets = _line_offsets(data)
            step = min(BLOCK_BYTES, 2 * step)  # The size was a guess, unless the file is plain.

            was_over = over_limit(length)
            length += int(offsets[1]) - 1 if len(offsets) > 1 else len(data)
            if over_limit(length):
                if not was_over:
                    yield (long_line or [data])[0][:4096], None
                    long_line = []
                if over_limit(length, _SKIPPABLE):
                    yield data[:0], None
                if len(offsets) > 1:
                    data, offsets, length = data[offsets[1] :], offsets[1:] - offsets[1], 0
            if len(offsets) == 1 and length:
                long_line += [] if over_limit(length) else [data]
                rest = data[:0]
                continue
            data, rest = data[: offsets[-1]], data[offsets[-1] :]
            if long_line:
                offsets[1:] += sum(map(len, long_line))
                data, long_line = np.concatenate([*long_line, data]), []
            if is_first and done and len(offsets) == 2 and piece.file.format in ("jsonl", "text"):
                offsets = _split_at_returns(data)
            length, is_first = 0, False
            if len(offsets) > 1:
                yield data, offsets


def _end_last_line(data: NDArray[np.uint8], is_open: bool) -> NDArray[np.uint8]:
    """The data's last byte is spare."""
    if data[-2] == LF if len(data) > 1 else not is_open:
        return data[:-1]
    data[-1] = LF
    return data


def _split_at_returns(data: NDArray[np.uint8]) -> NDArray[np.int64]:
    """A file of one line may be an old Mac file, whose lines end in CR alone."""
    body = data[:-2]
    body[body == CR] = LF
    return _line_offsets(data)


def _line_offsets(data: NDArray[np.uint8]) -> NDArray[np.int64]:
    found = [(data[at : at + _SCAN_BYTES] == LF).nonzero()[0] + (at + 1) for at in range(0, len(data), _SCAN_BYTES)]
    return np.concatenate([np.zeros(1, np.int64), *found])


def ranges_to_count(file: File, count: int) -> list[Piece]:
    """All but the last of `count` even ranges of a plain file."""
    bounds = [file.size * part // count for part in range(count)]
    return [Piece(file, stop - start, start, stop) for start, stop in pairwise(bounds)]


def count_lines(piece: Piece) -> list[int]:
    """How many lines end in the range, and where the last of them does."""
    buffer = np.empty(BLOCK_BYTES if is_url(piece.file.path) else _SCAN_BYTES, np.uint8)
    total = end = 0
    with open_bytes(piece.file, piece.start) as stream:
        stream.seek(piece.start)
        for at in range(piece.start, piece.start + piece.size, len(buffer)):
            ends = buffer[: stream.readinto(buffer.data[: piece.start + piece.size - at])] == LF
            if found := int(np.count_nonzero(ends)):
                tail = ends[-4096:] if ends[-4096:].any() else ends
                total, end = total + found, at + len(ends) - int(tail[::-1].argmax())
    return [total, end]


def cut_at_lines(file: File, counts: Sequence[Sequence[int]]) -> list[Piece]:
    """Cut after the last whole line of each range that was counted."""
    pieces, start, line = [], 0, 1
    for lines, end in [*counts, (1, file.size)]:
        if lines and end > start:
            pieces.append(Piece(file, end - start, start, end, line))
            start, line = end, line + lines
    return pieces
