"""Tokenised rows into packs of one length.

The corpus is cut into windows of rows, split by split, and each window is packed on its own. That bounds memory and
spreads the work, at the price of about one part-filled pack for each window.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from curate.buffers import constant, list_parts, lists, offsets_of, runs, to_arrow, to_numpy
from curate.deciders.windows import LENGTH, windows
from curate.engine.corpus import Corpus, Verdicts
from curate.errors import CurateError, SchemaError
from curate.io.parts import split_names
from curate.ledger import Ledger, origin_of
from curate.schema import (
    LINE,
    LOSS_MASK,
    ORIGIN,
    SPLIT,
    TEACHER_TARGETS,
    TOKEN_IDS,
    is_list,
    require_columns,
    with_column,
)
from curate.settings import check_choice, check_number
from curate.stage import CorpusStage
from curate_kernels.cpu.packing import fill_packs

Numbers = NDArray[np.int64]

WINDOW_TOKENS, WINDOW_PACKS = 1 << 23, 256
_TAUGHT_WEIGHT = 16
_IDS, _MASK = "input_ids", "loss_mask"
_PER_TOKEN = (_IDS, _MASK, TEACHER_TARGETS)
_NOT_FOR_PROMPTS = (
    "SequencePacker packs documents and conversations, not preference rows or prompts (rows with prompt_ids), "
    "whose parts a trainer needs apart. Leave it out, or use LengthBucketer."
)


@dataclass(frozen=True)
class SequencePacker(CorpusStage):
    """Pack tokenised rows into rows of at most `max_length` tokens, never across splits.

    A longer document is continued in later packs. A conversation (a row with `messages`) stays whole; if it is too
    long, `overflow` says whether to "drop" it, "truncate" it, or stop with an "error". Packs have `input_ids`,
    `loss_mask`, `seq_lens` and each sequence's origin, and no padding. No sequence's first token is a target.
    """

    max_length: int = 2048
    _: KW_ONLY
    overflow: Literal["drop", "truncate", "error"] = "drop"

    def __post_init__(self) -> None:
        check_number(self, "max_length", low=2, high=1 << 24, whole=True)
        check_choice(self, "overflow", ("drop", "truncate", "error"))

    @property
    def runs_python(self) -> bool:
        return False

    def __call__(self, data: Any) -> Any:
        """As any stage. A list of bare sequences of ids gives a list of dicts."""
        if isinstance(data, list | tuple) and data and all(map(_is_bare, data)):
            data = [{_IDS: ids.tolist() if hasattr(ids, "tolist") else list(ids)} for ids in data]
        return super().__call__(data)

    def check(self, schema: pa.Schema) -> None:
        if "seq_lens" in schema.names or is_list(schema.field(LINE).type):
            raise SchemaError("SequencePacker was given rows that are already packed. Pack the tokenised rows once.")
        if "prompt_ids" in schema.names and _IDS not in schema.names:
            raise SchemaError(_NOT_FOR_PROMPTS)
        require_columns(self, schema, [_IDS], "Put Tokenize before it.")

    def process(self, batch: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        is_conversation, batch = _has(batch, "messages"), _tokens_only(batch)
        mask, offsets = list_parts(batch.column(_MASK))
        lengths = np.diff(offsets)
        too_long = is_conversation & (lengths > self.max_length)
        if self.overflow == "error" and too_long.any():
            row = int(too_long.argmax())
            raise CurateError(
                f"{origin_of(batch, row)}: the conversation has {lengths[row]:,} tokens, and a pack holds "
                f"{self.max_length:,}. Raise SequencePacker's max_length, or pass overflow='drop' or 'truncate'."
            )
        limit = self.max_length if self.overflow == "drop" and is_conversation.any() else None
        ledger.measure("token_count", lengths, high=limit, reason="too_long" if limit else None)
        dropped = too_long & (self.overflow == "drop")
        kept = np.where(too_long, self.max_length, lengths)
        targets = np.flatnonzero(to_numpy(mask))
        has_target = np.searchsorted(targets, offsets[:-1] + kept) > np.searchsorted(targets, offsets[:-1] + 1)
        useless = ~dropped & ((lengths == 0) | (is_conversation & ~has_target))
        for where, reason in ((dropped, "too_long"), (useless, "no_targets")):
            ledger.record(batch, np.flatnonzero(where), reason, tokens=lengths[where])
        keep = ~(dropped | useless)
        if (too_long & keep).any():
            ledger.count("truncated", int((too_long & keep).sum()))
            for field in (field for field in batch.schema if field.name in _PER_TOKEN):
                column = lists(runs(batch.column(field.name).flatten(), offsets[:-1], kept), offsets_of(kept))
                batch = with_column(batch, field.with_type(column.type), column)
        return batch if keep.all() else batch.filter(to_arrow(keep))

    def keys(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        splits = split_names(batch).dictionary_encode()
        return pa.RecordBatch.from_arrays([_weights(batch), splits], names=[LENGTH, SPLIT])

    def decide(self, corpus: Corpus) -> Verdicts:
        return windows(corpus, max(WINDOW_TOKENS, WINDOW_PACKS * self.max_length))

    def apply(self, batch: pa.RecordBatch, verdicts: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        ids, offsets = list_parts(batch.column(_IDS))
        rows, lengths, last_pieces = _sequences(np.diff(offsets), self.max_length)
        starts = offsets_of(lengths)[:-1]
        # A piece that is continued has its pack to itself, which keeps a document's pieces in order.
        sizes = np.where(last_pieces == np.arange(len(rows)), lengths, self.max_length)
        order, bounds = _in_packs(fill_packs(sizes, self.max_length), last_pieces)
        rows, starts, lengths = rows[order], starts[order], lengths[order]
        places = offsets_of(lengths)
        mask = to_numpy(runs(batch.column(_MASK).flatten(), starts, lengths))
        mask[places[:-1]] = False  # Else the sequence before would be trained to predict it.
        packs = {
            _IDS: lists(runs(ids, starts, lengths), places[bounds]),
            _MASK: lists(mask, places[bounds]),
            "seq_lens": lists(lengths.astype(np.int32), bounds),
            **{name: lists(batch.column(name).take(to_arrow(rows)), bounds) for name in ORIGIN},
        }
        if TEACHER_TARGETS in batch.schema.names:
            _check_teacher_targets(batch, np.diff(offsets))
            packs[TEACHER_TARGETS] = lists(runs(batch[TEACHER_TARGETS].flatten(), starts, lengths), places[bounds])
        if SPLIT in batch.schema.names:
            packs[SPLIT] = constant(split_names(batch[:1])[0].as_py(), len(bounds) - 1)
        ledger.count("continued", int((np.diff(offsets) > self.max_length).sum()))
        ledger.count("tokens", len(ids))
        ledger.measure("pack_fill", np.diff(places[bounds]) / self.max_length)
        ledger.count("slots", (len(bounds) - 1) * self.max_length)
        return _like(batch, packs)


def _is_bare(row: object) -> bool:
    """A list, or one of NumPy's or torch's vectors."""
    return isinstance(row, list | tuple) or getattr(row, "ndim", None) == 1


def _like(batch: pa.RecordBatch, columns: dict[str, pa.Array]) -> pa.RecordBatch:
    """The ids keep the note of their vocabulary."""
    result = pa.RecordBatch.from_pydict(columns)
    return with_column(result, batch.schema.field(_IDS).with_type(columns[_IDS].type), columns[_IDS])


def _weights(batch: pa.RecordBatch) -> pa.Array:
    """What each row counts for in a window. A teacher's targets take far more memory than the tokens do."""
    lengths = batch.column(_IDS).value_lengths()
    return (
        to_arrow(to_numpy(lengths).astype(np.int64) * _TAUGHT_WEIGHT)
        if TEACHER_TARGETS in batch.schema.names
        else lengths
    )


def _check_teacher_targets(batch: pa.RecordBatch, lengths: Numbers) -> None:
    column = batch.column(TEACHER_TARGETS)
    wrong = np.diff(list_parts(column)[1]) != lengths if is_list(column.type) else np.ones(1, bool)
    if wrong.any():
        raise SchemaError(
            f"{origin_of(batch, int(wrong.argmax()))}: {TEACHER_TARGETS} must have an item for each token, in every "
            "row or in none. Put TeacherTargets after whatever changes the tokens."
        )


def _has(batch: pa.RecordBatch, name: str) -> NDArray[np.bool_]:
    return to_numpy(batch.column(name).is_valid()) if name in batch.schema.names else np.zeros(len(batch), bool)


def _tokens_only(batch: pa.RecordBatch) -> pa.RecordBatch:
    """The columns that packs are made of, checked. With no mask, every token is a target."""
    if (lacking := ~_has(batch, _IDS)).any():
        row = int(lacking.argmax())
        problem = _NOT_FOR_PROMPTS if _has(batch, "prompt_ids")[row] else f"SequencePacker found no {_IDS} here."
        raise SchemaError(f"{origin_of(batch, row)}: {problem}")
    ids = _typed(batch, _IDS, TOKEN_IDS)
    lengths = to_numpy(ids.value_lengths())
    has_mask = _has(batch, _MASK)
    if has_mask.any():
        given, offsets = list_parts(mask := _typed(batch, _MASK, LOSS_MASK))
        if (wrong := has_mask & (np.diff(offsets) != lengths)).any():
            raise SchemaError(f"{origin_of(batch, int(wrong.argmax()))}: {_MASK} and {_IDS} differ in length.")
    if not has_mask.all():
        flags = np.ones(lengths.sum(), bool)
        if has_mask.any():
            flags[np.repeat(has_mask, lengths)] = to_numpy(given)
        mask = lists(flags, offsets_of(lengths))
    if TEACHER_TARGETS in batch.schema.names:
        _check_teacher_targets(batch, lengths)
    others = {name: batch.column(name) for name in (TEACHER_TARGETS, *ORIGIN, SPLIT) if name in batch.schema.names}
    return _like(batch, {_IDS: ids, _MASK: mask, **others})


def _typed(batch: pa.RecordBatch, name: str, kind: pa.DataType) -> pa.Array:
    try:
        column = batch.column(name).cast(kind)
        if not column.flatten().null_count:
            return column
    except pa.ArrowException:
        pass
    raise SchemaError(
        f"{origin_of(batch, 0)}, or soon after: SequencePacker needs {name} to hold lists of {kind.value_type} "
        f"without nulls. Its type is {batch.column(name).type}."
    )


def _sequences(lengths: Numbers, limit: int) -> tuple[Numbers, Numbers, Numbers]:
    """Rows cut into pieces that fit: for each, its row, its length, and the number of its row's last piece."""
    counts = -(-lengths // limit)
    lasts = np.cumsum(counts) - 1
    pieces = np.full(lasts[-1] + 1, limit, np.int64)
    pieces[lasts] = lengths - (counts - 1) * limit
    # A last piece of one token would have no target, so it takes a token from the piece before.
    lone = lasts[(pieces[lasts] == 1) & (counts > 1) & (limit > 2)]
    pieces[lone] += 1
    pieces[lone - 1] -= 1
    rows = np.repeat(np.arange(len(lengths)), counts)
    return rows, pieces, lasts[rows]


def _in_packs(packs: Numbers, last_pieces: Numbers) -> tuple[Numbers, Numbers]:
    """The sequences pack by pack, and offsets into them.

    Packs are filled longest first, which is no order to train in. Steps of the golden ratio spread them evenly, and
    the earlier pieces of a document come just before the pack with its last.
    """
    lasts = np.zeros(packs.max() + 1, np.int64)
    np.maximum.at(lasts, packs, np.arange(len(packs)))
    places = packs[last_pieces].astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    order = np.lexsort((lasts[packs], places))
    return order, np.append(np.flatnonzero(np.diff(packs[order], prepend=-1)), len(packs))
