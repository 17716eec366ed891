"""The splits behind one feed, and their rows by number.

Orders deal in references: a source's number in the high bits, and the row's number in the low ones.
"""

import hashlib
import tempfile
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from curate.buffers import lists, offsets_of, take, to_arrow
from curate.errors import SchemaError, SettingError
from curate.schema import ORIGIN, is_list, unify, with_column
from curate.values import InexactCast, conform
from curate_train.data.measures import Measure
from curate_train.data.splits import Split

Refs = NDArray[np.int64]
ROW_BITS = 40
# Rows are shuffled in windows of about this size. A window is made of pieces, each every nth row of a block, so it
# draws on n times as many blocks as it could hold, and each block is read up to n times in an epoch.
WINDOW_BYTES, PIECES_IN_WINDOW, MOST_PIECES_IN_BLOCK = 128 << 20, 32, 4


def groups(keys: Refs) -> Iterator[tuple[int, Refs]]:
    """Each key, with the places where it stands."""
    order = np.argsort(keys, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else ():
        yield int(keys[places[0]]), places


class Shelf:
    """One split, cut into pieces."""

    def __init__(self, split: Split, number: int) -> None:
        self.split, self.first_ref = split, number << ROW_BITS
        sizes = np.array([block.size for block in split.blocks])
        self.starts = offsets_of(np.array([block.rows for block in split.blocks]))
        self.rows, self.size = int(self.starts[-1]), int(sizes.sum())
        self.windows = -(-self.size // WINDOW_BYTES) or 1
        most = np.minimum(np.diff(self.starts), min(self.windows, MOST_PIECES_IN_BLOCK))
        self.strides = np.clip(-(-sizes * PIECES_IN_WINDOW // WINDOW_BYTES), 1, most)
        self.first_pieces = offsets_of(self.strides)
        self.block_of = np.repeat(np.arange(len(sizes)), self.strides)
        self.piece_sizes = (sizes // self.strides)[self.block_of]
        self.measured: dict[Measure, NDArray[np.float64]] = {}

    def rows_of(self, piece: int) -> Refs:
        block = self.block_of[piece]
        first = self.starts[block] + piece - self.first_pieces[block]
        return np.arange(first, self.starts[block + 1], self.strides[block], dtype=np.int64)

    def locate(self, rows: Refs) -> tuple[Refs, Refs]:
        """Each row's piece, and its place there."""
        blocks = np.searchsorted(self.starts, rows, "right") - 1
        places, pieces = np.divmod(rows - self.starts[blocks], self.strides[blocks])
        return self.first_pieces[blocks] + pieces, places

    def values(self, measure: Measure) -> NDArray[np.float64]:
        """One number for each row: found in one pass, and kept in a mapped file."""
        if measure not in self.measured:
            columns = measure.columns(self.split.schema, self.split.name)
            with tempfile.TemporaryFile() as file:
                for block in self.split.blocks:
                    file.write(measure.of(block.read(columns)).astype(np.float64).tobytes())
                file.flush()
                self.measured[measure] = np.asarray(np.memmap(file, np.float64, "r"))
        return self.measured[measure]


class Catalog:
    def __init__(self) -> None:
        self.shelves: list[Shelf] = []
        self.token_facts: list[tuple[str, dict[str, Any]]] = []

    def add(self, split: Split, name: str) -> Shelf:
        if split.token_facts is not None:
            for other, facts in self.token_facts:
                if facts["vocabulary_sha256"] != split.token_facts["vocabulary_sha256"]:
                    raise SettingError(
                        f"Cannot mix {other} and {name}: they were tokenised with different vocabularies, so the same "
                        "id means different tokens. Curate both with the model's tokenizer."
                    )
            self.token_facts.append((name, split.token_facts))
        self.shelves.append(Shelf(split, len(self.shelves)))
        return self.shelves[-1]

    def values(self, measure: Measure, refs: Refs) -> NDArray[np.float64]:
        values = np.empty(len(refs))
        for number, places in groups(refs >> ROW_BITS):
            shelf = self.shelves[number]
            values[places] = shelf.values(measure)[refs[places] - shelf.first_ref]
        return values

    def columns(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Of every row, with its origin. A source gives those that it has."""
        for split in (shelf.split for shelf in self.shelves):
            for block in split.blocks:
                yield block.read([name for name in (*names, *ORIGIN) if name in split.schema.names])

    def digest(self, measure: Measure) -> str:
        """Of the values that have been asked for."""
        digest = hashlib.sha256()
        for shelf in self.shelves:
            if measure in shelf.measured:
                digest.update(shelf.measured[measure].data)
        return digest.hexdigest()

    def schema(self) -> pa.Schema:
        schemas = [shelf.split.schema for shelf in self.shelves]
        if any(map(_is_packed, schemas)):
            schemas = [_as_packs(pa.RecordBatch.from_pylist([], schema)).schema for schema in schemas]
        return unify(schemas)


class Reader:
    """Reads rows by reference, and keeps the pieces that were used last. Any order works; a local one reads less."""

    def __init__(self, catalog: Catalog, schema: pa.Schema) -> None:
        self._shelves, self._schema = catalog.shelves, schema
        self._held: list[OrderedDict[int, pa.RecordBatch]] = [OrderedDict() for _ in catalog.shelves]

    def rows(self, refs: Refs) -> pa.RecordBatch:
        if not len(refs):
            return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in self._schema], schema=self._schema)
        parts, order = [], []
        for number, places in groups(refs >> ROW_BITS):
            shelf = self._shelves[number]
            pieces, within = shelf.locate(refs[places] - shelf.first_ref)
            wanted = dict(groups(pieces))
            for piece, rows in self._pieces(shelf, self._held[number], list(wanted)):
                parts.append(self._conformed(take(rows, within[wanted[piece]]), shelf))
                order.append(places[wanted[piece]])
        return parts[0] if len(parts) == 1 else take(pa.concat_batches(parts), np.argsort(np.concatenate(order)))

    def _pieces(
        self, shelf: Shelf, held: OrderedDict[int, pa.RecordBatch], wanted: list[int]
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Those at hand come first, so that none is let go just before its use."""
        missing = np.array([piece for piece in wanted if piece not in held], np.int64)
        for piece in filter(held.__contains__, wanted):
            held.move_to_end(piece)
            yield piece, held[piece]
        room = WINDOW_BYTES * 5 // 4 + int(shelf.piece_sizes.max()) if len(missing) else 0
        for block, places in groups(shelf.block_of[missing]):
            rows = shelf.split.blocks[block].read(None)
            for piece in missing[places].tolist():
                whole = shelf.strides[block] == 1
                held[piece] = rows if whole else take(rows, shelf.rows_of(piece) - shelf.starts[block])
                yield piece, held[piece]
                while shelf.piece_sizes[list(held)].sum() > room:
                    held.popitem(last=False)

    def _conformed(self, rows: pa.RecordBatch, shelf: Shelf) -> pa.RecordBatch:
        try:
            return conform(_as_packs(rows) if _is_packed(self._schema) else rows, self._schema)
        except InexactCast as error:
            raise SchemaError(
                f"{shelf.split.name}: the column {error.args[0]!r} does not fit the type that it has in the other "
                "sources. Give it one type in all, or remove it."
            ) from None


def _is_packed(schema: pa.Schema) -> bool:
    return is_list(schema.field(ORIGIN[1]).type)


def _as_packs(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Beside packs, a plain row is a pack of one."""
    for name in () if _is_packed(rows.schema) else ORIGIN:
        rows = with_column(rows, name, lists(to_arrow(rows.column(name)), np.arange(len(rows) + 1)))
    return rows
