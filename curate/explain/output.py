"""A finished output folder, on a disk or in a store, read a batch at a time."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from curate.buffers import list_parts, to_numpy
from curate.errors import InputError
from curate.io.destination import location_of
from curate.io.earlier import manifest_in, unfinished, was_begun
from curate.io.examine import examine
from curate.io.files import File, Piece
from curate.io.manifest import FORMAT_VERSION, MANIFEST
from curate.io.options import ReadOptions
from curate.io.shards import FileShard
from curate.io.storage import names_in, open_native, stamp_of
from curate.schema import LINE, ORIGIN, SOURCE, is_list
from curate.values import to_rows

Origin = tuple[str, int]
_BATCH_ROWS, _BATCH_BYTES = 1 << 16, 8 << 20
_NEEDED = {"inputs", "reading", "stages", "counts"}


class Output:
    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        self.location = location_of(self.name)
        names = names_in(self.location)
        manifest = manifest_in(self.location, names)
        if ".curate-unfinished" in names or (MANIFEST not in names and was_begun(names)):
            raise unfinished(self.name)
        if manifest is not None and manifest["format_version"] != FORMAT_VERSION:
            raise InputError(f"{self.name}: was written by a newer version of curate. Upgrade to read it.")
        if manifest is None or not manifest.keys() >= _NEEDED:
            raise InputError(f"{self.name}: is not the output folder of a run: it has no readable {MANIFEST} of ours.")
        self.manifest: dict[str, Any] = manifest
        self.format: str = manifest.get("format", "parquet")
        self.stages: dict[str, dict[str, Any]] = {stage["name"]: stage for stage in manifest["stages"]}
        self.has_origins = self.format != "megatron"
        self._files = {entry["path"]: entry for entry in manifest["files"] if entry.get("rows")}
        self.parts = [path for path in self._files if path.startswith("data/") and self.has_origins]
        self.dropped = [path for path in self._files if path.startswith("dropped/")]

    def rows_in(self, paths: Sequence[str]) -> int:
        return sum(self._files[path]["rows"] for path in paths)

    def batches(self, path: str, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        """Of `columns`, those that the file has."""
        file = self._file(path)
        if file.format == "parquet":
            yield from self._parquet(file, columns)
            return
        file = replace(examine(file, ReadOptions(format="jsonl")).file, renames=())
        for batch in FileShard((Piece(file, file.expanded_size),), ReadOptions()).batches():
            batch = batch.drop_columns(list(ORIGIN))  # The reader adds its own origins, and moves the run's aside.
            names = [name.removeprefix("_input") if _was_moved(name) else name for name in batch.schema.names]
            batch = batch.rename_columns(names)
            yield batch if columns is None else batch.select([name for name in columns if name in names])

    def row(self, path: str, number: int) -> dict[str, Any]:
        """Counted from 1."""
        for batch in self.batches(path):
            if number <= len(batch):
                return to_rows(batch[number - 1 : number])[0]
            number -= len(batch)
        raise self._damaged(f"{self.name}/{path}", "has fewer rows than before")

    def _file(self, path: str) -> File:
        name, real = f"{self.name.rstrip('/')}/{path}", f"{self.location}/{path}"
        file = File(name, real, "parquet" if path.endswith(".parquet") else "jsonl", stamp_of(name, real))
        if file.size != (size := self._files[path]["bytes"]):
            raise self._damaged(name, f"has {file.size:,} bytes, and the manifest says {size:,}")
        return file

    def _parquet(self, file: File, columns: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
        with self._explained(file.name), open_native(file.path) as source:
            parquet = pq.ParquetFile(source, pre_buffer=False, buffer_size=1 << 20)
            names = [name for name in parquet.schema_arrow.names if columns is None or name in columns]
            for number in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(number)
                rows = min(_BATCH_ROWS, _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size) + 1)
                yield from parquet.iter_batches(rows, [number], names, use_threads=False)

    @contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            raise self._damaged(name, f"cannot be read ({str(error).strip()})") from None

    def _damaged(self, name: str, cause: str) -> InputError:
        return InputError(f"{name}: {cause}. `curate verify` checks the whole folder.")


def _was_moved(name: str) -> bool:
    return name.startswith("_input") and name.replace("_input", "") in (*ORIGIN, "_split")


def split_of(part: str) -> str:
    return part.split("/")[1]


def is_packed(batch: pa.RecordBatch) -> bool:
    return is_list(batch.schema.field(LINE).type)


def origins_of(batch: pa.RecordBatch) -> tuple[pa.Array, NDArray[np.int64], NDArray[np.int64]]:
    """The source, the line and the batch's row, for each row or each sequence of a pack."""
    sources, lines, rows = batch.column(SOURCE), batch.column(LINE), np.arange(len(batch))
    if is_packed(batch):
        lines, offsets = list_parts(lines)
        sources, rows = sources.flatten(), np.repeat(rows, np.diff(offsets))
    return sources.cast(pa.string()), to_numpy(lines.cast(pa.int64())), rows
