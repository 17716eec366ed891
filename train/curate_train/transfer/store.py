"""Tensors by row on disk, without padding. Any rows can be read back as a batch, and memory holds only those.

A folder has `store.json`, a raw little-endian file for each column, and `rows.bin`: two int64 for each stored row, its
number and its length. `store.json` is written last. Nothing is pickled.
"""

import hashlib
import json
import math
import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from curate.buffers import offsets_of
from curate.errors import CurateError
from curate_train.loop.storage import Damaged
from curate_train.precision.policy import name_of

FORMAT_VERSION = 1
INDEX, _ROWS = "store.json", "rows.bin"
Numbers = NDArray[np.int64]
# The rows' numbers, their lengths, and each column. A ragged one has the rows' tokens end to end on its first axis.
Chunk = tuple[Numbers, Numbers, Mapping[str, Tensor]]


def write_store(folder: Path, chunks: Iterable[Chunk], ragged: Collection[str]) -> None:
    """The rows may come in any order."""
    columns: dict[str, dict[str, Any]] = {}
    files: dict[str, tuple[BinaryIO, Any]] = {}

    def append(name: str, data: NDArray[Any]) -> None:
        if name not in files:
            files[name] = stack.enter_context((folder / name).open("wb", buffering=0)), hashlib.sha256()
        file, digest = files[name]
        digest.update(rest := data.view(np.uint8).reshape(-1).data)
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError as error:
            raise CurateError(f"{folder} cannot be written to ({error}). Free some space, or use another.") from error

    with ExitStack() as stack:
        for numbers, lengths, tensors in chunks:
            append(_ROWS, np.stack([numbers, lengths], 1).astype("<i8"))
            for name, tensor in tensors.items():
                form = {"dtype": name_of(tensor.dtype), "shape": tensor.shape[1:]}
                column = columns.setdefault(name, {"file": f"{len(columns)}.bin", **form, "ragged": name in ragged})
                append(column["file"], tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
        for file, _ in files.values():
            os.fsync(file.fileno())
    hashes = {name: digest.hexdigest() for name, (_, digest) in files.items()}
    index = {"format_version": FORMAT_VERSION, "columns": columns, "files": hashes}
    (folder / INDEX).write_text(json.dumps({**index, "sha256": _digest(index)}, indent=2) + "\n")


def _digest(index: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()


class Store:
    """Opening checks every byte. The files are then mapped, so they may be removed while this is in use."""

    def __init__(self, folder: Path) -> None:
        try:
            index = json.loads((folder / INDEX).read_text())
            self.digest: str = index.pop("sha256")
            if index["format_version"] != FORMAT_VERSION or self.digest != _digest(index):
                raise Damaged(f"{folder / INDEX} is of another version, or is not as it was written")
            for name, expected in index["files"].items():
                with (folder / name).open("rb") as file:
                    if hashlib.file_digest(file, "sha256").hexdigest() != expected:
                        raise Damaged(f"{folder / name} is not as it was written")
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise Damaged(f"{folder} cannot be read ({error})") from error
        self.columns: dict[str, dict[str, Any]] = index["columns"]
        self._data = {name: np.memmap(folder / each["file"], np.uint8, "r") for name, each in self.columns.items()}
        numbers, lengths = np.fromfile(folder / _ROWS, "<i8").reshape(-1, 2).T
        self._places = np.argsort(numbers)
        self._starts = offsets_of(lengths)[self._places]
        self.lengths: Numbers = lengths[self._places]

    def read(self, numbers: Numbers, padding: Mapping[str, int] | None = None) -> dict[str, Tensor]:
        """Ragged columns are padded at the end, with 0 or their value in `padding`."""
        lengths, batch = self.lengths[numbers, None], {}
        positions = np.arange(lengths.max())
        tokens = self._starts[numbers, None] + np.minimum(positions, lengths - 1)
        for name, column in self.columns.items():
            dtype, wanted = getattr(torch, column["dtype"]), tokens if column["ragged"] else self._places[numbers]
            items = np.asarray(self._data[name]).reshape(-1, math.prod(column["shape"]) * dtype.itemsize)
            batch[name] = torch.from_numpy(items[wanted]).view(dtype).reshape(*wanted.shape, *column["shape"])
            if column["ragged"]:
                batch[name][torch.from_numpy(positions >= lengths)] = (padding or {}).get(name, 0)
        return batch
