"""Data that is already in memory, as a source; and a result in the form that the data came in."""

import hashlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from curate.buffers import constant, to_arrow
from curate.errors import InputError
from curate.io.source import Shard, Source, Spread
from curate.ledger import Ledger
from curate.schema import LINE, ORIGIN, SOURCE, is_list
from curate.values import to_batch, to_rows

NAME = "<memory>"
SHARD_BYTES = 4 << 20


@dataclass(frozen=True)
class MemoryShard:
    rows: pa.RecordBatch
    runs_python = False

    @property
    def size(self) -> int:
        return int(self.rows.nbytes)

    def identity(self) -> str:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self.rows.schema) as writer:
            writer.write_batch(self.rows)
        return hashlib.sha256(sink.getvalue()).hexdigest()

    def batches(self, ledger: Ledger | None = None) -> Iterator[pa.RecordBatch]:
        yield self.rows

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryShard, (pa.concat_batches([self.rows]),)  # A slice would pickle all that it was cut from.


def _is(data: object, module: str, name: str) -> bool:
    """`isinstance`, without importing a library that the caller is not using."""
    return module in sys.modules and isinstance(data, getattr(sys.modules[module], name))


def _as_table(data: Any) -> pa.Table:
    if isinstance(data, pa.Table | pa.RecordBatch):
        return pa.table(data)
    if _is(data, "polars", "DataFrame"):
        return data.to_arrow()
    if _is(data, "datasets", "Dataset"):
        return data.with_format("arrow")[:]
    if _is(data, "pandas", "DataFrame"):
        return _from_pandas(data)
    if isinstance(data, str | Path):
        raise InputError(f"To read files, pass read({str(data)[:80]!r}). To work on one text, put it in a list.")
    if not isinstance(data, list | tuple):
        raise InputError(
            f"Cannot take rows from a {type(data).__name__}. Pass read(...), a list of strings or of dicts, "
            "an Arrow table, a polars or pandas frame, or a datasets.Dataset."
        )
    for line, item in enumerate(data, 1):
        if not isinstance(item, Mapping if isinstance(data[0], Mapping) else str):
            raise InputError(f"{NAME}, line {line}: found a {type(item).__name__}. Pass only strings, or only dicts.")
    rows = data if data and isinstance(data[0], Mapping) else [{"text": item} for item in data]
    try:
        return pa.table(to_batch(rows))
    except UnicodeEncodeError as error:
        line = next(line for line, row in enumerate(rows, 1) if ascii(error.object)[1:-1] in ascii(row))
        raise InputError(
            f"{NAME}, line {line}: the text holds half of a surrogate pair, which is not Unicode."
        ) from None
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{NAME}: a key or value cannot be stored: {error}. Use strings, numbers, lists and dicts."
        ) from error


def _index_names(frame: Any) -> list[str]:
    return [name for name in frame.index.names if name is not None]


def _from_pandas(frame: Any) -> pa.Table:
    """Named levels of the index are data, so they become columns."""
    table = pa.Table.from_pandas(frame, preserve_index=False)
    for name in _index_names(frame):
        level = pa.array(frame.index.get_level_values(name), from_pandas=True)
        if str(name) not in table.schema.names:
            table = table.append_column(str(name), level) if table.num_columns else pa.table({str(name): level})
        elif not table.column(str(name)).equals(pa.chunked_array([level])):
            raise InputError(f"The frame's index and one of its columns are both named {name!r}. Rename one.")
    return table


def _as_pandas(table: pa.Table, original: Any) -> Any:
    frame, names = table.to_pandas(), _index_names(original)
    if not names or not all(str(name) in frame.columns for name in names):
        return frame
    frame = frame.set_index(list(map(str, names)), drop=False)
    frame.index.names = names
    return frame.drop(columns=[str(name) for name in names if name not in original.columns])


def _origins(table: pa.Table) -> list[pa.ChunkedArray]:
    """The origins that the rows came with, in the types that stages expect."""
    with suppress(KeyError, pa.ArrowException):
        packed = is_list(table.column(LINE).type)
        kinds = [pa.list_(kind) if packed else kind for kind in (pa.string(), pa.int64())]
        columns = [table.column(name).cast(kind) for name, kind in zip(ORIGIN, kinds, strict=True)]
        if not any(column.null_count for column in columns):
            return columns
    raise InputError(f"The column names {SOURCE} and {LINE} are reserved for each row's origin. Rename yours.")


class MemorySource(Source):
    """Rows that carry `_source` and `_line`, as those of `stream` do, keep them. Others are numbered from 1."""

    def __init__(self, data: Any) -> None:
        self._data = data
        table = _as_table(data).replace_schema_metadata()
        views = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}  # Arrow cannot filter these.
        for place, field in enumerate(table.schema):
            if field.type in views:
                table = table.set_column(
                    place, field.with_type(views[field.type]), table[place].cast(views[field.type])
                )
        self._table = table
        self._has_origins = not set(ORIGIN).isdisjoint(table.schema.names)
        if self._has_origins:
            sources, lines = _origins(self._table)
            self._table = (
                self._table.drop_columns(list(ORIGIN)).append_column(SOURCE, sources).append_column(LINE, lines)
            )

    def shards(self, exclude: str | None = None, spread: Spread | None = None) -> list[Shard]:
        table = self._table
        step = max(1, len(table) * SHARD_BYTES // max(1, table.nbytes))
        shards: list[Shard] = []
        for start in range(0, len(table), step):
            parts = table.slice(start, step).to_batches()
            rows = parts[0] if len(parts) == 1 else pa.concat_batches(parts)
            if not self._has_origins:
                rows = rows.append_column(SOURCE, constant(NAME, len(rows)))
                rows = rows.append_column(LINE, to_arrow(np.arange(len(rows)) + start + 1))
            shards.append(MemoryShard(rows))
        return shards

    def describe(self, exclude: str | None = None) -> list[dict[str, Any]]:
        return [{"path": NAME, "rows": len(self._table)}]

    def same_form(self, table: pa.Table | None) -> Any:
        """Rows, or None for no rows, as the kind of object that the data was. Origins stay only on packs."""
        data = self._data
        if table is None:
            table = self._table.slice(0, 0)
        elif not self._has_origins and not is_list(table.schema.field(LINE).type):
            table = table.drop_columns(list(ORIGIN))
        if isinstance(data, pa.Table):
            return table
        if isinstance(data, pa.RecordBatch):
            return pa.concat_batches(table.to_batches() or [data[:0]])
        if _is(data, "polars", "DataFrame"):
            return sys.modules["polars"].from_arrow(table)
        if _is(data, "pandas", "DataFrame"):
            return _as_pandas(table, data)
        if _is(data, "datasets", "Dataset"):
            return _as_dataset(table, data)
        if table.schema.names == ["text"] and not isinstance(data[0], Mapping):
            return table.column("text").to_pylist()
        return [row for batch in table.to_batches() for row in to_rows(batch)]


def _as_dataset(table: pa.Table, original: Any) -> Any:
    """Columns that came through unchanged keep their features, such as class names."""
    datasets = sys.modules["datasets"]
    features = datasets.Features.from_arrow_schema(table.schema)
    for field in original.features.arrow_schema:
        if field.name in features and table.schema.field(field.name).type == field.type:
            features[field.name] = original.features[field.name]
    return datasets.Dataset(table, info=datasets.DatasetInfo(features=features))
