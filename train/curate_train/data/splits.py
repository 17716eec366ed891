"""One split of some data, as blocks of rows that can be read in any order."""

import hashlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from curate.buffers import constant, to_arrow
from curate.errors import InputError
from curate.explain.output import Output, split_of
from curate.io.memory import NAME, SHARD_BYTES, MemoryShard, MemorySource
from curate.io.parts import DEFAULT_SPLIT, by_split, split_order
from curate.io.source import Source
from curate.io.storage import open_native
from curate.pipeline import Pipeline
from curate.schema import LINE, ORIGIN, SOURCE, SPLIT, unify, vocabulary_of, with_column
from curate.values import concat
from curate_train.data.live import TemporaryOutput, output_of

# Parquet gives the encoded size, which for values from a dictionary is far below that in memory.
_LEAST_BYTES = {"BOOLEAN": 0, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 32, "FIXED_LEN_BYTE_ARRAY": 2}


@dataclass(frozen=True)
class Block:
    rows: int
    size: int
    # Takes the names of the columns that are needed, or None for all. It may give more.
    read: Callable[[Sequence[str] | None], pa.RecordBatch]


@dataclass(frozen=True)
class Split:
    name: str
    schema: pa.Schema
    blocks: list[Block]
    digest: str
    token_facts: dict[str, Any] | None = None  # What Tokenize recorded.
    folder: TemporaryOutput | None = None  # Held so that it stays.


def split_names(data: Any) -> list[str]:
    """Those that have rows."""
    if _is_live(data):
        data = output_of(data).path
    if isinstance(data, str | os.PathLike):
        return [name for name, rows in Output(data).manifest["counts"]["splits"].items() if rows]
    if _is_datasets(data, "DatasetDict"):
        return [str(name) for name, rows in data.items() if len(rows)]
    if _is_datasets(data, "Dataset") and SPLIT not in data.column_names:
        return [DEFAULT_SPLIT] if len(data) else []
    return sorted({name for read in slices_of(data) for name, _ in by_split(pa.table(read()))}, key=split_order)


def open_split(data: Any, split: str) -> Split:
    if _is_live(data):
        folder = output_of(data)
        found = _in_folder(folder.path, split, "the pipeline", folder)
    elif isinstance(data, str | os.PathLike):
        found = _in_folder(os.fspath(data), split, os.fspath(data))
    elif _is_datasets(data, "DatasetDict"):
        found = _in_memory(data[split], None) if split in data else None
    else:
        found = _in_memory(data, split)
    if found is None:
        name = os.fspath(data) if isinstance(data, str | os.PathLike) else f"The {type(data).__name__}"
        others = ", ".join(map(repr, split_names(data)))
        advice = f"The splits with rows are: {others}." if others else "It has no rows at all."
        raise InputError(f"{name} has no rows in the split {split!r}. {advice}")
    return found


def _is_live(data: Any) -> bool:
    return isinstance(data, Pipeline | Source)


def _is_datasets(data: Any, name: str) -> bool:
    return "datasets" in sys.modules and isinstance(data, getattr(sys.modules["datasets"], name))


def _in_folder(path: str, split: str, name: str, folder: TemporaryOutput | None = None) -> Split | None:
    output = Output(path)
    if output.format != "parquet":
        raise InputError(
            f"{path} holds {output.format}, and loaders read Parquet. Run the pipeline again with format='parquet': "
            "only the conversion is redone."
        )
    wanted = {part for part in output.parts if split_of(part) == split}
    entries = [entry for entry in output.manifest["files"] if entry["path"] in wanted]
    if not entries:
        return None
    files = [(f"{output.location}/{entry['path']}", entry["bytes"]) for entry in entries]
    with ThreadPoolExecutor(8) as pool:  # In a store, each footer is a round trip.
        schemas, groups = zip(*pool.map(_row_groups, *zip(*files, strict=True)), strict=True)
    schema, blocks = unify(schemas).remove_metadata(), [block for part in groups for block in part]
    digest = hashlib.sha256("".join(entry["sha256"] for entry in entries).encode()).hexdigest()
    facts = [stage["facts"] for stage in output.manifest["stages"] if "vocabulary_sha256" in stage["facts"]]
    return Split(name, schema, blocks, digest, facts[-1] if facts else vocabulary_of(schema, name), folder)


@contextmanager
def _opened(path: str, size: int) -> Iterator[pq.ParquetFile]:
    advice = "Was the folder replaced or damaged? `curate verify` checks it."
    try:
        with open_native(path) as file:
            if file.size() != size:
                raise InputError(f"{path}: has {file.size():,} bytes, and the manifest said {size:,}. {advice}")
            yield pq.ParquetFile(file)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path}: cannot be read ({str(error).strip()}). {advice}") from None


def _row_groups(path: str, size: int) -> tuple[pa.Schema, list[Block]]:
    blocks = []
    with _opened(path, size) as file:
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            columns = map(group.column, range(group.num_columns))
            sizes = (
                max(c.total_uncompressed_size, c.num_values * _LEAST_BYTES.get(c.physical_type, 8)) for c in columns
            )
            blocks.append(Block(group.num_rows, sum(sizes), partial(_read_group, path, size, number)))
        return file.schema_arrow, [block for block in blocks if block.rows]


def _read_group(path: str, size: int, number: int, columns: Sequence[str] | None) -> pa.RecordBatch:
    with _opened(path, size) as file:
        table = file.read_row_group(number, columns, use_threads=False)
    return concat(table.replace_schema_metadata().to_batches())


def _in_memory(data: Any, split: str | None) -> Split | None:
    digest, blocks = hashlib.sha256(), []
    for read in slices_of(data):
        if len(rows := _read_slice(read, split, None)):
            digest.update(MemoryShard(rows).identity().encode())
            blocks.append(Block(len(rows), rows.nbytes, partial(_read_slice, read, split)))
    return Split(NAME, blocks[0].read(None).schema, blocks, digest.hexdigest()) if blocks else None


def _read_slice(read: Callable[[], pa.RecordBatch], split: str | None, columns: object) -> pa.RecordBatch:
    rows = read()
    if split is None:
        return rows
    chosen = dict(by_split(pa.table(rows))).get(split)
    return rows[:0] if chosen is None else concat(chosen.to_batches())


def slices_of(data: Any) -> list[Callable[[], pa.RecordBatch]]:
    """All the rows, with origins."""
    if _is_datasets(data, "Dataset"):  # It may be larger than memory, so it is never joined.
        if data.format["type"] == "custom":
            raise InputError("Loaders read a Dataset's stored columns, not its transform. Apply that with map().")
        step = max(1, data.data.num_rows * SHARD_BYTES // max(1, data.data.nbytes))
        view = data.with_format("arrow")
        return [partial(_dataset_rows, view, start, start + step) for start in range(0, len(data), step)]
    if isinstance(data, Mapping) or not hasattr(data, "__len__"):
        raise InputError(
            f"Cannot load rows from a {type(data).__name__}. Pass an output folder, a Pipeline, a datasets.Dataset, "
            "an Arrow table, a list of dicts or a loader."
        )
    return [partial(_shard_rows, shard) for shard in MemorySource(data).shards()]


def _shard_rows(shard: Any) -> pa.RecordBatch:
    return shard.rows


def _dataset_rows(view: Any, start: int, stop: int) -> pa.RecordBatch:
    rows = concat(view[start:stop].replace_schema_metadata().combine_chunks().to_batches())
    if set(ORIGIN).isdisjoint(rows.schema.names):
        rows = rows.append_column(SOURCE, constant(NAME, len(rows)))
        return rows.append_column(LINE, to_arrow(np.arange(len(rows)) + start + 1))
    given = [name for name in ORIGIN if name in rows.schema.names]
    checked = concat([_shard_rows(shard) for shard in MemorySource(rows.select(given)).shards()])
    for name in ORIGIN:
        rows = with_column(rows, name, checked.column(name))
    return rows
