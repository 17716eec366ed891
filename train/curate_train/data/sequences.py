"""The sequences in tokenised rows: their ids, targets, lengths and origins.

In a mix of sources, a column that only some have is null in the others' rows, so each rule holds row by row.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from curate.buffers import constant, list_parts, offsets_of, to_arrow, to_numpy
from curate.errors import SchemaError, SettingError
from curate.io.memory import NAME
from curate.schema import LINE, SOURCE, is_list, user_columns

Numbers = NDArray[np.int64]
IDS, SEQ_LENS = "input_ids", "seq_lens"
# The label of a token that is no target.
IGNORED = -100
# Beside our own names, those that data prepared for TRL has.
_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
_LENGTHS = (SEQ_LENS, "seq_lengths")


class Sequences(NamedTuple):
    ids: Numbers
    targets: NDArray[np.bool_]
    lengths: Numbers
    origins: tuple[str, ...]


class Lists(NamedTuple):
    values: NDArray[Any]
    lengths: Numbers
    present: NDArray[np.bool_]


def sequences_of(rows: pa.RecordBatch, max_length: int | None) -> Sequences:
    if not len(rows):
        return Sequences(np.zeros(0, np.int64), np.zeros(0, bool), np.zeros(0, np.int64), ())
    ids = ids_of(rows)
    lengths, counts = _cut(rows, ids.lengths)
    origins = origins_of(rows, counts)
    tokens, real = ids.values.astype(np.int64), _per_token(rows, "attention_mask", ids)
    targets = _labelled(rows, ids, real)
    for name in _MASKS:
        targets &= _per_token(rows, name, ids)
    if not real.all():
        lengths = np.diff(offsets_of(real)[offsets_of(lengths)])
        tokens, targets = tokens[real], targets[real]
    if not lengths.all():
        lengths, origins = lengths[lengths > 0], origins.filter(to_arrow(lengths > 0))
    starts = offsets_of(lengths)[:-1]
    targets[starts] = False
    if (tokens < 0).any():
        place = int(np.searchsorted(starts, (tokens < 0).argmax(), "right")) - 1
        raise SchemaError(f"{origins[place]}: {IDS} holds a negative id. Mark what is no target in loss_mask.")
    if max_length is not None and (long := lengths > max_length).any():
        place = int(long.argmax())
        raise SettingError(
            f"{origins[place]}: this sequence has {lengths[place]:,} tokens, and the limit is {max_length:,}. "
            f"Curate with Tokenize(max_length={max_length}), or raise max_seq_length."
        )
    return Sequences(tokens, targets, lengths, tuple(origins.to_pylist()))


def wrong_row(rows: pa.RecordBatch, flags: NDArray[np.bool_], cause: str) -> SchemaError:
    row = int(flags.argmax())
    source, line = NAME, row + 1
    if {SOURCE, LINE} <= set(rows.schema.names):
        source, line = (rows.column(name)[row].as_py() for name in (SOURCE, LINE))
    if isinstance(line, list) and line:
        source, line = source[0], line[0]
    return SchemaError(f"{source}:{line}: {cause}")


def _holds_numbers(kind: pa.DataType) -> bool:
    tests = (pa.types.is_integer, pa.types.is_boolean, pa.types.is_null)
    return is_list(kind) and any(test(kind.value_type) for test in tests)


def lists_of(rows: pa.RecordBatch, name: str) -> Lists | None:
    if name not in rows.schema.names or (column := rows.column(name)).null_count == len(rows):
        return None
    present = to_numpy(column.is_valid())
    if not _holds_numbers(column.type):
        raise wrong_row(rows, present, f"{name} must hold lists of whole numbers or booleans, not {column.type}.")
    values, offsets = list_parts(column if pa.types.is_list(column.type) else column.cast(pa.large_list(pa.int64())))
    if values.null_count:
        raise wrong_row(rows, np.diff(offsets_of(to_numpy(values.is_null()))[offsets]) > 0, f"{name} holds a null.")
    return Lists(to_numpy(values) if len(values) else np.zeros(0, np.int64), np.diff(offsets), present)


def ids_of(rows: pa.RecordBatch) -> Lists:
    ids = lists_of(rows, IDS)
    if ids is not None and ids.present.all():
        return ids
    advice = "Put Tokenize in the pipeline."
    if "prompt_ids" in rows.schema.names:
        advice = "Preference rows and prompts need a preference or RL trainer."
    raise wrong_row(
        rows,
        np.ones(1, bool) if ids is None else ~ids.present,
        f"this row has no {IDS}. The columns are: {', '.join(user_columns(rows.schema)) or 'none'}. {advice}",
    )


def _per_token(rows: pa.RecordBatch, name: str, ids: Lists) -> NDArray[np.bool_]:
    """True throughout the rows that lack the column."""
    flags = np.ones(len(ids.values), bool)
    if (mask := lists_of(rows, name)) is not None:
        if (uneven := mask.present & (mask.lengths != ids.lengths)).any():
            raise wrong_row(rows, uneven, f"{name} and {IDS} differ in length. It needs one value for each token.")
        flags[np.repeat(mask.present, ids.lengths)] = mask.values
    return flags


def _labelled(rows: pa.RecordBatch, ids: Lists, real: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """False where `labels` has -100. The name is also a common one for a user's classes or tags."""
    flags = np.ones(len(ids.values), bool)
    if "labels" not in rows.schema.names or not _holds_numbers(rows.column("labels").type):
        return flags
    if (labels := lists_of(rows, "labels")) is None:
        return flags
    fits = labels.present & (labels.lengths == ids.lengths)
    places, values = np.repeat(fits, ids.lengths), labels.values[np.repeat(fits, labels.lengths)]
    flags[places] = values != IGNORED
    differs = np.zeros_like(flags)
    differs[places] = values != ids.values[places]
    unfit = labels.present & (~fits | (np.diff(offsets_of(differs & flags & real)[offsets_of(ids.lengths)]) > 0))
    if "loss_mask" in rows.schema.names:
        unfit &= to_numpy(rows.column("loss_mask").is_null())
    if unfit.any():
        raise wrong_row(rows, unfit, f"labels must equal {IDS}, not shifted, with -100 where a token is no target.")
    return flags


def _cut(rows: pa.RecordBatch, row_lengths: Numbers) -> tuple[Numbers, Numbers]:
    """The length of each sequence, and how many each row has."""
    name = next((name for name in _LENGTHS if name in rows.schema.names), SEQ_LENS)
    if (packs := lists_of(rows, name)) is None:
        return row_lengths, np.ones(len(rows), np.int64)
    bounds = offsets_of(packs.lengths)
    sums, negatives = (np.diff(offsets_of(values)[bounds]) for values in (packs.values, packs.values < 0))
    if (uneven := packs.present & ((sums != row_lengths) | (negatives > 0))).any():
        raise wrong_row(rows, uneven, f"{name} must hold lengths that add up to that of {IDS}.")
    counts = np.where(packs.present, packs.lengths, 1)
    lengths = np.repeat(row_lengths, counts)
    lengths[np.repeat(packs.present, counts)] = packs.values
    return lengths, counts


def origins_of(rows: pa.RecordBatch, counts: Numbers) -> pa.Array:
    sources, lines = constant(NAME, len(rows)), to_arrow(np.arange(len(rows)) + 1)
    if {SOURCE, LINE} <= set(rows.schema.names):
        sources, lines = rows.column(SOURCE), rows.column(LINE)
    places = np.arange(len(rows))
    given = np.ones(len(rows), np.int64)
    if is_list(lines.type):
        lines, offsets = list_parts(lines)
        sources, places, given = sources.flatten(), offsets[:-1], np.diff(offsets)
    if (uneven := (given != counts) & (given != 1)).any():
        raise wrong_row(rows, uneven, f"a pack needs one origin in {SOURCE} and {LINE} for each length in {SEQ_LENS}.")
    names = pc.binary_join_element_wise(sources.cast(pa.string()), lines.cast(pa.string()), constant(":", len(lines)))
    # The sequences of a row with a single origin share it.
    within = np.arange(counts.sum()) - np.repeat(offsets_of(counts)[:-1], counts)
    return names.take(to_arrow(np.repeat(places, counts) + within * np.repeat(given > 1, counts)))
