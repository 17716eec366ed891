"""Data sets on the Hugging Face Hub, or in a folder laid out like one, streamed through `datasets`."""

import functools
import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from curate.errors import CurateError, InputError, SettingError, install_hint
from curate.io.earlier import chosen_splits
from curate.io.names import Renames, relabelled, renames_of
from curate.io.options import HUB, ReadOptions
from curate.io.patterns import expand_local
from curate.io.rejects import Rejects
from curate.io.source import Shard, Source, Spread
from curate.io.storage import stamp_of
from curate.io.typed import joined, numbered
from curate.ledger import Ledger

HUB_PREFIX = "hf://datasets/"
_BATCH_ROWS = 256


@dataclass(frozen=True)
class _Version:
    """A data set as it is now: at one commit, or with one set of local files."""

    name: str
    path: str
    config: str | None
    revision: str
    is_local: bool


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """`datasets` raises whatever its parsers and its HTTP client do."""
    try:
        yield
    except CurateError:
        raise
    except ImportError as error:
        raise InputError(f"{name}: reading it needs `datasets` ({error}). {install_hint('datasets')}") from error
    except Exception as error:
        advice = " Pass one as config=." if "Config name is missing" in str(error) else ""
        raise InputError(f"{name}: `datasets` cannot read it ({type(error).__name__}: {error}).{advice}") from error


@functools.lru_cache(8)
def _streams(version: _Version) -> Any:
    """By split. Finding a data set's files takes many requests, so each process does it once."""
    import datasets

    revision = None if version.is_local else version.revision
    return datasets.load_dataset(version.path, version.config, revision=revision, streaming=True)


@dataclass(frozen=True)
class HubShard:
    version: _Version
    split: str
    index: int
    count: int
    renames: Renames
    keeps_split: bool
    size = 32 << 20  # The Hub's listing does not say.
    runs_python = True

    def identity(self) -> Any:
        return asdict(self)

    def batches(self, ledger: Ledger | None = None) -> Iterator[pa.RecordBatch]:
        name = f"{self.version.name}/{self.split}/{self.index}"
        with _explained(name):
            stream = _streams(self.version)[self.split].shard(self.count, self.index).with_format("arrow")
            parts = (batch for table in stream.iter(_BATCH_ROWS) for batch in table.to_batches())
            for batch in joined(numbered(name, 1, parts, Rejects())):
                yield relabelled(batch, self.renames, self.split if self.keeps_split else None)


class HubSource(Source):
    """A data set on the Hub is held to the commit that was current when it was first looked at."""

    def __init__(self, name: str, options: ReadOptions) -> None:
        options.check_used([HUB])
        if options.on_error != "raise":
            raise SettingError("read: on_error='skip' is for files. `datasets` cannot go on after a bad line.")
        self.name, self.options = name.rstrip("/"), options
        self._folder = Path(name).absolute()
        self._commit: str | None = None
        self._reported: set[Renames] = set()

    def __repr__(self) -> str:
        return f"read({self.name!r})"

    def shards(self, exclude: str | None = None, spread: Spread | None = None) -> list[Shard]:
        return [*self._shards()]

    def describe(self, exclude: str | None = None) -> list[dict[str, Any]]:
        return [
            {"path": self.name, "format": HUB, "config": self.options.config, "revision": shard.version.revision}
            | {"split": shard.split, "shards": shard.count}
            | ({"guesses": {"match_columns": dict(shard.renames)}} if shard.renames else {})
            for shard in self._shards()
            if not shard.index
        ]

    def _shards(self) -> Iterator[HubShard]:
        with _explained(self.name):
            version = self._version()
            streams = _streams(version)
            splits = chosen_splits(self.name, [str(split) for split in streams], self.options.split)
            for split in splits:
                stream = streams[split]
                present = stream.column_names or list(next(iter(stream), ()))
                renames = renames_of(self.name, present, self.options.match_columns)
                if renames and renames not in self._reported:
                    self._reported.add(renames)
                    logging.getLogger("curate").warning("%s: taking the columns as %s.", self.name, dict(renames))
                for index in range(stream.num_shards):
                    yield HubShard(version, split, index, stream.num_shards, renames, list(splits) != ["train"])

    def _version(self) -> _Version:
        config = self.options.config
        if not self.name.startswith(HUB_PREFIX) and self._folder.is_dir():
            stamps = [(name, stamp_of(name, path)) for name, path in expand_local(".", self._folder)]
            digest = hashlib.sha256(repr(stamps).encode()).hexdigest()
            return _Version(self.name, str(self._folder), config, digest, is_local=True)
        from huggingface_hub import HfApi

        repository, _, revision = self.name.removeprefix(HUB_PREFIX).partition("@")
        self._commit = self._commit or str(HfApi().dataset_info(repository, revision=revision or None).sha)
        return _Version(self.name, repository, config, self._commit, is_local=False)
