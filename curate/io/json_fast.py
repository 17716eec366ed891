"""JSON lines through Arrow's parser, wherever that provably gives what `json_exact` does.

Arrow ignores line ends, reads dates as timestamps, rounds large integers and fills missing keys with nulls. Each is
undone or detected here, and a block in any doubt is declined.
"""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from numpy.typing import NDArray

from curate.buffers import to_numpy
from curate.io.json_exact import DECODER, MAX_NESTING, WHITESPACE, Brackets
from curate.io.lines import BLOCK_BYTES, Lines
from curate.schema import is_message, message_field_order
from curate.values import MAX_DEPTH, VERBATIM_KEYS, conform, exact_type

_SAMPLE_ROWS = 8
# Older versions have no limit on nesting, and crash the process when their stack is used up.
_ARROW_RECURSES = int(pa.__version__.partition(".")[0]) < 27
_SAFE_BRACKETS = 1000


def parse_fast(lines: Lines) -> tuple[pa.RecordBatch, NDArray[np.int64]] | None:
    """The rows and the indices of their lines, or None."""
    indices = _object_lines(lines)
    if indices is None or not len(indices) or (_ARROW_RECURSES and _may_be_deep(lines)):
        return None
    try:
        sample = [DECODER.decode(lines.line(index).decode()) for index in indices[:_SAMPLE_ROWS]]
        if _needs_json_type(sample):
            return None
        batch = _parse(lines, sample[0])
        if len(batch) != len(indices):
            return None
        kinds = [_checked_type(column, name) for name, column in zip(batch.schema.names, batch.columns, strict=True)]
        if any(kind is None for kind in kinds) or not _keys_agree(lines, batch.schema):
            return None
    except (ValueError, RecursionError, pa.ArrowException):
        return None
    return conform(batch, pa.schema(zip(batch.schema.names, kinds, strict=True))), indices


def _object_lines(lines: Lines) -> NDArray[np.int64] | None:
    """The lines that are not blank, if each starts with { and ends with }.

    No value can hold `}` and `{` with only a line end between them. So no value then spans two lines, and as many
    rows as lines means one on each.
    """
    starts, ends = lines.offsets[:-1], lines.ends()
    kept = (lines.data[starts] == ord("{")) & (lines.data[ends - 1] == ord("}"))
    for index in np.flatnonzero(~kept & (ends > starts)).tolist():
        if line := lines.line(index).strip(WHITESPACE.encode()):
            if not (line.startswith(b"{") and line.endswith(b"}")):
                return None
            kept[index] = True
    return np.flatnonzero(kept)


def _may_be_deep(lines: Lines) -> bool:
    if len(lines.data) > 3 * BLOCK_BYTES:  # One long row, whose brackets would take much room to list.
        return True
    opening = np.flatnonzero(lines.data | 0x20 == ord("{"))  # Square brackets too.
    for index in np.flatnonzero(np.diff(np.searchsorted(opening, lines.offsets)) > _SAFE_BRACKETS).tolist():
        line, brackets = lines.line(index).strip(), Brackets()
        if brackets.end_in(line) != len(line) or brackets.deepest > MAX_NESTING:
            return True
    return False


def _needs_json_type(sample: list[dict[str, Any]]) -> bool:
    """Besides saving a parse, this spares Arrow objects used as maps, for whose every key it would make a column."""
    return any(exact_type([row.get(name) for row in sample], name) is None for name in set().union(*sample))


def _parse(lines: Lines, first: dict[str, Any]) -> pa.RecordBatch:
    # Naming the first row's strings beforehand spares most files with dates the second parse.
    table = _read(lines, pa.schema([(name, pa.string()) for name, value in first.items() if isinstance(value, str)]))
    table = table.select([*first, *(name for name in table.schema.names if name not in first)])
    schema = pa.schema([(field.name, _without_timestamps(field.type)) for field in table.schema])
    if schema != table.schema:
        table = _read(lines, schema)
    table.validate(full=True)  # Older versions of Arrow let invalid UTF-8 through, and miscount nulls in lists.
    (batch,) = table.combine_chunks().to_batches()
    return batch


def _read(lines: Lines, schema: pa.Schema) -> pa.Table:
    return pyarrow.json.read_json(
        pa.BufferReader(pa.py_buffer(lines.data)),
        pyarrow.json.ReadOptions(use_threads=False, block_size=min(len(lines.data) + 1, 2**31 - 1)),
        pyarrow.json.ParseOptions(explicit_schema=schema),
    )


def _without_timestamps(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_list(kind):
        return pa.list_(_without_timestamps(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _without_timestamps(field.type)) for field in kind])
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _checked_type(column: pa.Array, name: str, depth: int = 0) -> pa.DataType | None:
    """The type that `exact_type` would give the column, or None if its values may not be the file's."""
    kind = column.type
    if depth > MAX_DEPTH:
        return None
    if pa.types.is_floating(kind):  # From 2**53 on, it may be a rounded integer.
        return kind if (np.abs(to_numpy(column.drop_null())) < 2**53).all() else None
    if pa.types.is_list(kind):
        item = _checked_type(column.flatten(), name, depth + 1)
        return None if item is None else pa.list_(item)
    if not pa.types.is_struct(kind):
        return kind
    fields = dict(zip(kind.names, column.flatten(), strict=True))
    if name in VERBATIM_KEYS or not fields:
        return None
    names = kind.names
    if is_message(kind):
        in_all = {key for key, field in fields.items() if field.null_count == column.null_count}
        if not is_message(pa.struct([kind.field(key) for key in in_all])):
            return None
        names = message_field_order(names)
    kinds = [_checked_type(fields[key], key, depth + 1) for key in names]
    return None if any(kind is None for kind in kinds) else pa.struct(zip(names, kinds, strict=True))


def _keys_agree(lines: Lines, schema: pa.Schema) -> bool:
    """Whether every nested object but a message spells out all its struct's keys, in order.

    The parsed rows cannot tell. But JSON of a known type is a regular language, so one pass of RE2 can.
    """
    if not any(_has_plain_struct(field.type) for field in schema):
        return True
    buffers = [None, pa.py_buffer(lines.offsets), pa.py_buffer(lines.data)]
    texts = pa.Array.from_buffers(pa.large_binary(), len(lines), buffers)
    pattern = rf"^\s*(?:{_object_pattern(pa.struct(list(schema)), any_keys=True)}\s*)?$"
    return bool(to_numpy(pc.match_substring_regex(texts, pattern)).all())


def _has_plain_struct(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return not is_message(kind) or any(_has_plain_struct(field.type) for field in kind)
    return pa.types.is_list(kind) and _has_plain_struct(kind.value_type)


def _value_pattern(kind: pa.DataType) -> str:
    """Loose about commas and numbers, which the parser has checked."""
    if pa.types.is_struct(kind):
        return f"(?:null|{_object_pattern(kind, any_keys=is_message(kind))})"
    if pa.types.is_list(kind):
        return rf"(?:null|\[\s*(?:{_value_pattern(kind.value_type)}[\s,]*)*\])"
    return r'(?:null|"(?:[^"\\]|\\.)*")' if pa.types.is_string(kind) else r"[-+.\w]+"


def _object_pattern(kind: pa.StructType, any_keys: bool) -> str:
    members = [rf"{_key_pattern(field.name)}\s*:\s*{_value_pattern(field.type)}[\s,]*" for field in kind]
    return r"\{\s*" + (f"(?:{'|'.join(members)})*" if any_keys else "".join(members)) + r"\}"


def _key_pattern(name: str) -> str:
    spellings = {json.dumps(name, ensure_ascii=escaped).encode() for escaped in (True, False)}
    return "(?:" + "|".join("".join(rf"\x{byte:02x}" for byte in spelling) for spelling in spellings) + ")"
